//! What a device offers, and how the kernels are shaped for it.

use std::env;
use std::path::PathBuf;

use ninfer_gpu::Tuning;

use crate::devices::{Found, version};
use crate::error::Result;

/// The groups that keep a compute unit busy.
const GROUPS_PER_UNIT: usize = 8;
/// The multiplications that any GPU makes well before a desktop's watchdog would reset it.
const LAUNCH_WORK: u64 = 1 << 36;
/// The same for each compute unit of a card. Cutting a large card's GEMMs finer would leave units idle.
const UNIT_LAUNCH_WORK: u64 = 1 << 31;

/// Ways to depart from what a device would get.
#[derive(Clone, Debug)]
pub struct Options {
    /// Where compiled programs are kept: by default `ninfer/opencl` in the user's cache folder.
    pub cache: Option<PathBuf>,
    /// A limit on one allocation, in bytes, below the device's own.
    pub max_allocation: u64,
    /// Whether a processor runs the kernels as they are shaped for GPUs, and swaps as a card does.
    /// That is slow, but tests them.
    pub as_gpu: bool,
    /// Whether sub-groups and half precision are used where they are offered. They are unless
    /// `NINFER_OPENCL_EXTENSIONS` is `0`.
    pub extensions: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            cache: ninfer_gpu::cache_folder("opencl"),
            max_allocation: u64::MAX,
            as_gpu: false,
            extensions: env::var_os("NINFER_OPENCL_EXTENSIONS").is_none_or(|value| value != "0"),
        }
    }
}

/// What the kernels are compiled with.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Abilities {
    /// A GPU gets kernels that are compiled for each format. On a processor, where compiling is slow
    /// and the cpu back end is the fast one, a single kernel reads every format.
    pub(crate) gpu: bool,
    pub(crate) sub_groups: bool,
    pub(crate) half: bool,
    /// The OpenCL C version to compile as.
    pub(crate) language: &'static str,
}

impl Abilities {
    pub(crate) fn new(found: &Found, options: &Options) -> Result<Self> {
        let device = &found.handle;
        let extensions = device.extensions()?;
        let offers =
            |name| options.extensions && extensions.split_whitespace().any(|other| other == name);
        let gpu = found.info.is_gpu || options.as_gpu;
        // Intel's sub-groups exist in OpenCL C 1.2, and Khronos's only in later versions.
        let (sub_groups, language) = match version(&device.version()?) {
            _ if offers("cl_intel_subgroups") => (true, "CL1.2"),
            Some((2, _)) if offers("cl_khr_subgroups") => (true, "CL2.0"),
            Some((3.., _)) if offers("cl_khr_subgroups") => (true, "CL3.0"),
            _ => (false, "CL1.2"),
        };
        Ok(Self { gpu, sub_groups, half: gpu && offers("cl_khr_fp16"), language })
    }
}

/// What plans need to know of a device.
pub(crate) fn figures(found: &Found, abilities: &Abilities, options: &Options) -> Result<Tuning> {
    let device = &found.handle;
    let units = device.max_compute_units()?;
    let card_work = if found.shares_memory { 0 } else { u64::from(units) * UNIT_LAUNCH_WORK };
    let limit = device.max_mem_alloc_size()?.min(options.max_allocation);
    Ok(Tuning {
        group: if abilities.gpu { 1 << device.max_work_group_size()?.min(256).ilog2() } else { 64 },
        busy_groups: GROUPS_PER_UNIT * units as usize,
        max_allocation: limit.min(Tuning::LARGEST_ALLOCATION),
        launch_work: LAUNCH_WORK.max(card_work),
        swaps: !found.shares_memory || options.as_gpu,
    })
}

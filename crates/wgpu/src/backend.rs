//! The back end.

use std::env;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ninfer_gpu::{Allocation, Device, GemmShape, HeadShape, Kernel, Queue, Tile, Tuning};
use ninfer_host::free_host_memory;
use ninfer_program::{Backend, Capacity, Error, Executor, Program, Support};
use ninfer_weights::Format;

use crate::device::OpenDevice;
use crate::queue::WgpuQueue;
use crate::{Api, DeviceInfo, WgpuError, native, shapes};

/// Left of what a card says is free, for the driver's own needs and the desktop's next window.
const RESERVED_BYTES: u64 = 256 << 20;
/// Where a card does not say what others hold of its memory, this share is left.
const RESERVED_SHARE: u64 = 8;

/// Ways to depart from what a device would get.
#[derive(Clone, Debug)]
pub struct Options {
    /// Where compiled pipelines are kept: by default `ninfer/vulkan` in the user's cache folder.
    pub cache: Option<PathBuf>,
    /// A limit on one allocation, in bytes, below the device's own.
    pub max_allocation: u64,
    /// A limit on a dispatch's groups along each axis, below the device's own.
    pub max_groups: u32,
    /// Whether sub-groups, integer dot products and matrix units are used where they are offered. They
    /// are unless `NINFER_GPU_EXTENSIONS` is `0`.
    pub extensions: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            cache: ninfer_gpu::cache_folder("vulkan"),
            max_allocation: u64::MAX,
            max_groups: u32::MAX,
            extensions: env::var_os("NINFER_GPU_EXTENSIONS").is_none_or(|value| value != "0"),
        }
    }
}

/// One device of one [`Api`].
#[derive(Clone)]
pub struct Wgpu {
    open: Arc<OpenDevice>,
    memory_cap: u64,
}

impl Wgpu {
    /// Opens a device by its place in [`devices`](crate::devices).
    pub fn open(api: Api, number: usize) -> Result<Self, WgpuError> {
        Self::open_with(api, number, Options::default())
    }

    /// [`open`](Self::open), with other than the default options.
    pub fn open_with(api: Api, number: usize, options: Options) -> Result<Self, WgpuError> {
        Ok(Self { open: Arc::new(OpenDevice::open(api, number, &options)?), memory_cap: u64::MAX })
    }

    /// Counts no memory as free once its programs have this much.
    #[must_use]
    pub fn with_memory_cap(self, bytes: u64) -> Self {
        Self { memory_cap: bytes, ..self }
    }

    /// The device that was opened.
    pub fn device(&self) -> &DeviceInfo {
        &self.open.info
    }
}

impl Backend for Wgpu {
    fn description(&self) -> String {
        let OpenDevice { api, info, abilities, .. } = &*self.open;
        let extensions: String = abilities.names().map(|name| format!(", {name}")).collect();
        format!("{} ({}{extensions})", api.name(), info.name)
    }

    fn support(&self) -> Support {
        self.open.api.support()
    }

    fn free_memory(&self) -> Result<u64, Error> {
        let open = &*self.open;
        let allocated = open.allocated.load(Relaxed);
        let _turn = open.api.turn();
        let memory = native::memory(&open.handles.adapter);
        let on_device = match (memory.free, memory.total) {
            (Some(free), _) => free.saturating_sub(RESERVED_BYTES),
            (None, Some(total)) => (total - total / RESERVED_SHARE).saturating_sub(allocated),
            (None, None) => u64::MAX,
        };
        let on_host = if open.shares_memory { free_host_memory() } else { u64::MAX };
        Ok(on_device.min(on_host).min(self.memory_cap.saturating_sub(allocated)))
    }

    fn pins_host_memory(&self) -> bool {
        self.open.shares_memory
    }

    fn footprint(&self, program: &Program, capacity: &Capacity) -> u64 {
        ninfer_gpu::footprint(self, &self.support().widen(program), capacity)
    }

    fn preferred_step_tokens(&self) -> usize {
        match (self.open.shares_memory, self.open.abilities.matrices) {
            (true, None) => 256,
            (true, Some(_)) | (false, None) => 512,
            (false, Some(_)) => 2048,
        }
    }

    fn load(
        &self,
        program: &Program,
        capacity: &Capacity,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Box<dyn Executor>, Error> {
        self.support().check(program, &[])?;
        ninfer_gpu::load(self, &self.support().widen(program), capacity, progress)
    }
}

impl Device for Wgpu {
    fn name(&self) -> &str {
        &self.open.info.name
    }

    fn tuning(&self) -> Tuning {
        self.open.tuning
    }

    fn tiles(&self, formats: &[Format]) -> &'static [Tile] {
        shapes::tiles(&self.open.abilities, formats)
    }

    fn gemm_shape(&self, tile: Tile, format: Format, chunks: usize) -> GemmShape {
        shapes::gemm_shape(&self.open.abilities, self.open.shares_memory, tile, format, chunks)
    }

    fn long_query_tile(&self, heads: HeadShape) -> Option<usize> {
        self.open.abilities.matrices.map(|units| shapes::long_query_tile(&units, heads))
    }

    fn footprint(&self, allocations: &[Allocation]) -> u64 {
        WgpuQueue::footprint(&self.open, allocations)
    }

    fn open_queue(
        &self,
        kernels: &[Kernel],
        allocations: &[Allocation],
    ) -> Result<Box<dyn Queue>, Error> {
        Ok(Box::new(WgpuQueue::new(&self.open, kernels, allocations)?))
    }
}

//! Finds the devices of every platform, and chooses one.

use std::cmp::Reverse;
use std::sync::Mutex;

use opencl3::device::{CL_DEVICE_TYPE_ALL, CL_DEVICE_TYPE_GPU, Device};
use opencl3::platform::{Platform, get_platforms};

use crate::error::{OpenClError, Result};

/// The fewest work-items in a group, and bytes of local memory, that the kernels can do with.
const LEAST_GROUP: usize = 64;
const LEAST_LOCAL_MEMORY: u64 = 32 << 10;

/// One OpenCL device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The product's name.
    pub name: String,
    /// The name of its platform.
    pub platform: String,
    /// Its driver's version.
    pub driver: String,
    /// Whether it is a GPU rather than a processor.
    pub is_gpu: bool,
    /// All the memory that it may use, in bytes.
    pub memory: u64,
}

/// Every device, in the order that [`OpenCl::open`](crate::OpenCl::open) numbers them. The list is
/// never empty: without a device, the error says what to install.
pub fn devices() -> Result<Vec<DeviceInfo>, OpenClError> {
    Ok(find()?.into_iter().map(|found| found.info).collect())
}

pub(crate) struct Found {
    pub(crate) handle: Device,
    pub(crate) info: DeviceInfo,
    pub(crate) shares_memory: bool,
    /// The first thing that the kernels need and it does not have.
    lacks: Option<&'static str>,
}

impl Found {
    fn new(platform: &Platform, handle: Device) -> Result<Self> {
        let info = DeviceInfo {
            name: handle.name()?.trim().to_owned(),
            platform: platform.name()?.trim().to_owned(),
            driver: handle.driver_version()?.trim().to_owned(),
            is_gpu: handle.dev_type()? & CL_DEVICE_TYPE_GPU != 0,
            memory: handle.global_mem_size()?,
        };
        let needs = [
            (version(&handle.version()?) >= Some((1, 2)), "OpenCL 1.2"),
            (handle.compiler_available()?, "a compiler"),
            (handle.endian_little()?, "little-endian memory"),
            (handle.max_work_group_size()? >= LEAST_GROUP, "work-groups of 64"),
            (handle.local_mem_size()? >= LEAST_LOCAL_MEMORY, "32 KiB of local memory"),
        ];
        let lacks = needs.into_iter().find(|(has, _)| !has).map(|(_, need)| need);
        // OpenCL 2.0 deprecated this question, so a driver may refuse it.
        let shares_memory = handle.host_unified_memory().unwrap_or(!info.is_gpu);
        Ok(Self { handle, info, shares_memory, lacks })
    }
}

fn find() -> Result<Vec<Found>> {
    // Some drivers start up inside the first of these calls, and are not ready for a second one.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _guard = ONE_AT_A_TIME.lock();
    if !cl3::is_opencl_runtime_available() {
        return Err(OpenClError::NoLoader);
    }
    // A loader without drivers reports an error, and one broken driver must not hide the others.
    let mut all = Vec::new();
    for platform in get_platforms().unwrap_or_default() {
        for id in platform.get_devices(CL_DEVICE_TYPE_ALL).unwrap_or_default() {
            match Found::new(&platform, Device::new(id)) {
                Ok(found) => all.push(found),
                Err(error) => tracing::warn!("an OpenCL device is left out: {error}"),
            }
        }
    }
    if all.is_empty() { Err(OpenClError::NoDevice) } else { Ok(all) }
}

/// The device of that number, or else the best GPU, or else the first device.
pub(crate) fn choose(index: Option<usize>) -> Result<Found> {
    let mut all = find()?;
    let index = index.unwrap_or_else(|| best(&all));
    if index >= all.len() {
        let names = all.into_iter().map(|found| found.info.name).collect();
        return Err(OpenClError::NoSuchDevice { index, names });
    }
    let found = all.swap_remove(index);
    match found.lacks {
        Some(lacks) => Err(OpenClError::Unsuitable { device: found.info.name, lacks }),
        None => Ok(found),
    }
}

/// A GPU with memory of its own is faster than one that shares the processor's.
fn best(all: &[Found]) -> usize {
    let merit = |found: &Found| {
        let gpu = found.info.is_gpu.then_some((!found.shares_memory, found.info.memory));
        (found.lacks.is_none(), gpu)
    };
    (0..all.len()).min_by_key(|&index| Reverse(merit(&all[index]))).unwrap_or(0)
}

/// The numbers in `OpenCL 1.2 anything`.
pub(crate) fn version(text: &str) -> Option<(u32, u32)> {
    let (major, minor) = text.split_whitespace().nth(1)?.split_once('.')?;
    Some((major.parse().ok()?, minor.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(is_gpu: bool, shares_memory: bool, memory: u64) -> Found {
        let [name, platform, driver] = Default::default();
        let info = DeviceInfo { name, platform, driver, is_gpu, memory };
        Found { handle: Device::new(std::ptr::null_mut()), info, shares_memory, lacks: None }
    }

    #[test]
    fn a_card_beats_an_integrated_gpu_which_beats_a_processor() {
        let cpu = |memory| found(false, true, memory);
        let integrated = || found(true, true, 32);
        let card = |memory| found(true, false, memory);
        assert_eq!(best(&[cpu(1), cpu(2)]), 0);
        assert_eq!(best(&[cpu(64), integrated()]), 1);
        assert_eq!(best(&[integrated(), card(4), card(8), card(8)]), 2);
        assert_eq!(best(&[Found { lacks: Some("OpenCL 1.2"), ..card(8) }, integrated()]), 1);
    }

    #[test]
    fn versions_are_read_from_drivers_text() {
        assert_eq!(version("OpenCL 3.0 CUDA"), Some((3, 0)));
        assert_eq!(version("OpenCL 1.1 Mesa 22.3.6"), Some((1, 1)));
        assert_eq!(version("OpenCL"), None);
    }
}

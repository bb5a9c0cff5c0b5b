//! What the driver says about itself and its cards.

use std::ffi::CStr;
use std::path::PathBuf;

use cudarc::driver::sys::{CUdevice, CUdevice_attribute as Attribute};
use ninfer_plan::{ComputeCapability, CudaVersion, DriverRequirement};

use crate::driver::{Api, Driver};
use crate::{CardInfo, CudaError};

/// A working driver.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Probe {
    /// Its library.
    pub library: PathBuf,
    /// The newest CUDA version that it supports.
    pub version: CudaVersion,
    /// Its cards, in the order that [`Cuda::open`](crate::Cuda::open) numbers them.
    pub cards: Vec<CardInfo>,
}

/// Finds the driver and lists its cards. It takes none of their memory.
pub fn probe() -> Result<Probe, CudaError> {
    Probe::of(&Driver::find()?)
}

impl Probe {
    pub(crate) fn of(driver: &Driver) -> Result<Self, CudaError> {
        driver.check_started(DriverRequirement::CUDA_12)?;
        let mut cards = Vec::new();
        for device in 0..CardHandle::count(&driver.api)? {
            cards.push(CardHandle::new(&driver.api, device)?.info(driver.version)?);
        }
        Ok(Self { library: driver.library.clone(), version: driver.version, cards })
    }
}

/// A card that can be asked about without a context.
pub(crate) struct CardHandle<'a> {
    api: &'a Api,
    pub(crate) handle: CUdevice,
}

impl<'a> CardHandle<'a> {
    fn count(api: &Api) -> Result<usize, CudaError> {
        let mut count = 0;
        // SAFETY: `count` outlives the call.
        unsafe { api.cuDeviceGetCount(&mut count) }?;
        Ok(count as usize)
    }

    pub(crate) fn new(api: &'a Api, device: usize) -> Result<Self, CudaError> {
        let count = Self::count(api)?;
        if device >= count {
            return Err(CudaError::NoSuchCard { device, count });
        }
        let mut handle = 0;
        // SAFETY: `handle` outlives the call.
        unsafe { api.cuDeviceGet(&mut handle, device as i32) }?;
        Ok(Self { api, handle })
    }

    pub(crate) fn attribute(&self, attribute: Attribute) -> Result<u32, CudaError> {
        let mut value = 0;
        // SAFETY: `value` outlives the call.
        unsafe { self.api.cuDeviceGetAttribute(&mut value, attribute, self.handle) }?;
        Ok(value as u32)
    }

    pub(crate) fn info(&self, driver: CudaVersion) -> Result<CardInfo, CudaError> {
        let mut name = [0u8; 256];
        let mut memory = 0;
        // SAFETY: both outlive their calls, and `name` is longer than the driver is told.
        unsafe {
            self.api.cuDeviceGetName(name.as_mut_ptr().cast(), 255, self.handle)?;
            self.api.cuDeviceTotalMem_v2(&mut memory, self.handle)?;
        }
        Ok(CardInfo {
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
            capability: ComputeCapability::new(
                self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            ),
            memory: memory as u64,
            driver,
        })
    }
}

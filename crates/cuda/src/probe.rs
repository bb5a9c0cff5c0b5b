//! What the driver says about itself and its cards.

use std::ffi::{CStr, CString};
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

    pub(crate) fn memory(&self) -> Result<u64, CudaError> {
        let mut bytes = 0;
        // SAFETY: `bytes` outlives the call.
        unsafe { self.api.cuDeviceTotalMem_v2(&mut bytes, self.handle) }?;
        Ok(bytes as u64)
    }

    /// The peak of its memory in bytes a second, or zero if the driver does not say.
    pub(crate) fn bandwidth(&self) -> f64 {
        let [kilohertz, bits] = [
            Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE,
            Attribute::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH,
        ]
        .map(|attribute| f64::from(self.attribute(attribute).unwrap_or(0)));
        // Data moves on both edges of the clock.
        2.0 * 1e3 * kilohertz * bits / 8.0
    }

    /// How many threads it runs at once.
    pub(crate) fn resident_threads(&self) -> Result<u32, CudaError> {
        Ok(self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?
            * self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR)?)
    }

    /// Its place on the PCI bus, by which NVML finds it.
    pub(crate) fn bus_id(&self) -> Result<CString, CudaError> {
        let mut id = [0u8; 32];
        // SAFETY: `id` outlives the call, and is longer than the driver is told.
        unsafe { self.api.cuDeviceGetPCIBusId(id.as_mut_ptr().cast(), 31, self.handle) }?;
        Ok(CStr::from_bytes_until_nul(&id).unwrap_or_default().into())
    }

    /// The id by which Windows knows it.
    pub(crate) fn luid(&self) -> Result<[u32; 2], CudaError> {
        let mut luid = [0u32; 2];
        let mut node_mask = 0;
        // SAFETY: both outlive the call, and a LUID has eight bytes.
        unsafe { self.api.cuDeviceGetLuid(luid.as_mut_ptr().cast(), &mut node_mask, self.handle) }?;
        Ok(luid)
    }

    pub(crate) fn info(&self, driver: CudaVersion) -> Result<CardInfo, CudaError> {
        let mut name = [0u8; 256];
        // SAFETY: `name` outlives the call, and is longer than the driver is told.
        unsafe { self.api.cuDeviceGetName(name.as_mut_ptr().cast(), 255, self.handle) }?;
        Ok(CardInfo {
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
            capability: ComputeCapability::new(
                self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            ),
            memory: self.memory()?,
            driver,
        })
    }
}

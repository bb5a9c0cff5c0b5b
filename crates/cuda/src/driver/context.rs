//! One card's context, and the modules that are loaded into it.

use std::collections::HashMap;
use std::ptr;
use std::sync::{Arc, Mutex, PoisonError};

use cudarc::driver::sys::{CUcontext, CUdevice, CUmodule};

use super::{Api, Driver};
use crate::budget::{CardAccount, PinGrant};
use crate::probe::CardHandle;
use crate::{CudaError, Kernels};

/// How a kernel asks a multiprocessor to divide its L1 between cache and shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Carveout {
    DriversChoice,
    AllShared,
}

/// A card's primary context.
pub(crate) struct CudaContext {
    api: Api,
    device: CUdevice,
    handle: CUcontext,
    kernels: Kernels,
    /// The carve-out is an attribute of a loaded function, and the launch attribute that overrides
    /// it needs driver 555. So a unit is loaded once for each carve-out, and loading one program
    /// never changes the kernels of another.
    modules: Mutex<HashMap<(&'static str, Carveout), CUmodule>>,
    pub(crate) account: Arc<CardAccount>,
}

// SAFETY: the driver's handles may be used from any thread that has entered the context.
unsafe impl Send for CudaContext {}
// SAFETY: as above.
unsafe impl Sync for CudaContext {}

impl CudaContext {
    /// Of the driver's card with that number.
    pub(crate) fn new(driver: Driver, number: usize, kernels: Kernels) -> Result<Self, CudaError> {
        let card = CardHandle::new(&driver.api, number)?;
        let device = card.handle;
        let mut handle = ptr::null_mut();
        // SAFETY: `device` came from this driver.
        let retain = || unsafe { driver.api.cuDevicePrimaryCtxRetain(&mut handle, device) };
        let account = CardAccount::open(&driver, &card, retain)?;
        Ok(Self { api: driver.api, device, handle, kernels, modules: Mutex::default(), account })
    }

    /// Makes the context current on this thread, and returns the functions that need that.
    pub(super) fn enter(&self) -> Result<&Api, CudaError> {
        // SAFETY: the handle is retained until `self` is dropped.
        unsafe { self.api.cuCtxSetCurrent(self.handle) }?;
        Ok(&self.api)
    }

    /// Makes a call from a destructor, where a failure means that the context is already lost.
    pub(super) fn release(&self, call: impl FnOnce(&Api) -> Result<(), CudaError>) {
        self.enter().and_then(call).ok();
    }

    /// How much more the process can take of the card.
    pub(crate) fn free_memory(&self) -> Result<u64, CudaError> {
        let mut free = 0;
        let mut total = 0;
        // SAFETY: both outlive the call.
        unsafe { self.enter()?.cuMemGetInfo_v2(&mut free, &mut total) }?;
        Ok(self.account.room(free as u64))
    }

    /// Leave to pin `bytes` more of host memory, if the system can spare them. Ask before each large
    /// pin, since one that fails may spoil later ones, and keep the grant while the pin lasts.
    pub(crate) fn may_pin(&self, bytes: usize) -> Option<PinGrant> {
        self.account.may_pin(bytes as u64)
    }

    /// The most shared memory that a block may have. It is the same for every program.
    pub(super) fn shared_bytes(&self) -> i32 {
        i32::from(self.kernels.arch().capabilities.shared_kib) << 10
    }

    /// The manifest's `unit`, which stays loaded as long as the context lives.
    pub(super) fn module(
        &self,
        unit: &'static str,
        carveout: Carveout,
    ) -> Result<CUmodule, CudaError> {
        let mut modules = self.modules.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&module) = modules.get(&(unit, carveout)) {
            return Ok(module);
        }
        let missing = || CudaError::Kernels(format!("{unit} is missing"));
        let image = self.kernels.image(unit).ok_or_else(missing)?;
        // The driver wants a cubin aligned and PTX ended by a zero; embedded bytes are neither.
        let mut copy = vec![0u64; image.len() / 8 + 1];
        bytemuck::cast_slice_mut(&mut copy)[..image.len()].copy_from_slice(image);
        let mut module = ptr::null_mut();
        // SAFETY: `Kernels::new` was promised a whole image from nvcc, and the driver copies it.
        unsafe { self.enter()?.cuModuleLoadData(&mut module, copy.as_ptr().cast()) }?;
        modules.insert((unit, carveout), module);
        Ok(module)
    }
}

impl Drop for CudaContext {
    fn drop(&mut self) {
        let modules = self.modules.lock().unwrap_or_else(PoisonError::into_inner);
        for &module in modules.values() {
            // SAFETY: every stream, kernel and graph holds the context, so none is left to use it.
            self.release(|api| unsafe { api.cuModuleUnload(module) });
        }
        // SAFETY: it was retained once, in `new`.
        unsafe { self.api.cuDevicePrimaryCtxRelease_v2(self.device) }.ok();
    }
}

//! One card's context, and the kernels that are loaded into it.

use std::collections::HashMap;
use std::ffi::CString;
use std::ptr;
use std::sync::{Mutex, PoisonError};

use cudarc::driver::sys::{CUcontext, CUdevice, CUfunction, CUfunction_attribute, CUmodule};

use super::Api;
use crate::{CudaError, Kernels};

/// A loaded entry point, which is valid while its [`Context`] lives.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Kernel {
    pub(super) function: CUfunction,
    /// The size of its one parameter.
    pub(super) parameter_bytes: usize,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Kernel {}
// SAFETY: as above.
unsafe impl Sync for Kernel {}

impl Kernel {
    /// Stands in for a kernel while a program is only measured.
    pub(crate) const NONE: Self = Self { function: ptr::null_mut(), parameter_bytes: 0 };
}

#[derive(Default)]
struct Loaded {
    modules: HashMap<&'static str, CUmodule>,
    names: HashMap<CUfunction, String>,
}

/// A card's primary context.
pub(crate) struct Context {
    api: Api,
    device: CUdevice,
    handle: CUcontext,
    kernels: Kernels,
    loaded: Mutex<Loaded>,
}

// SAFETY: the driver's handles may be used from any thread that has entered the context.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub(crate) fn new(api: Api, device: CUdevice, kernels: Kernels) -> Result<Self, CudaError> {
        let mut handle = ptr::null_mut();
        // SAFETY: `device` came from this driver.
        unsafe { api.cuDevicePrimaryCtxRetain(&mut handle, device) }?;
        Ok(Self { api, device, handle, kernels, loaded: Mutex::default() })
    }

    /// Makes the context current on this thread, and returns the functions that need that.
    pub(crate) fn enter(&self) -> Result<&Api, CudaError> {
        // SAFETY: the handle is retained until `self` is dropped.
        unsafe { self.api.cuCtxSetCurrent(self.handle) }?;
        Ok(&self.api)
    }

    pub(crate) fn free_memory(&self) -> Result<u64, CudaError> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: both outlive the call.
        unsafe { self.enter()?.cuMemGetInfo_v2(&mut free, &mut total) }?;
        Ok(free as u64)
    }

    /// Finds a kernel, and lets its blocks have up to `shared_bytes` of shared memory.
    pub(crate) fn kernel(
        &self,
        module: &str,
        name: &str,
        shared_bytes: u32,
        most_shared: bool,
    ) -> Result<Kernel, CudaError> {
        use CUfunction_attribute::{
            CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES as DYNAMIC,
            CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT as CARVEOUT,
            CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES as FIXED,
        };
        let api = self.enter()?;
        let mut loaded = self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        let handle = self.module(&mut loaded, module)?;
        let missing = || CudaError::Kernels(format!("{module} has no kernel {name}"));
        let symbol = CString::new(name).map_err(|_| missing())?;
        let mut kernel = Kernel::NONE;
        let (mut fixed, mut offset) = (0, 0);
        // SAFETY: the module is loaded, and every pointer outlives its call.
        unsafe {
            match api.cuModuleGetFunction(&mut kernel.function, handle, symbol.as_ptr()) {
                Err(CudaError::Call { .. }) => return Err(missing()),
                outcome => outcome?,
            }
            api.cuFuncGetAttribute(&mut fixed, FIXED, kernel.function)?;
            api.cuFuncSetAttribute(kernel.function, DYNAMIC, shared_bytes as i32 - fixed)?;
            // A percentage, or -1 for the driver's own choice.
            api.cuFuncSetAttribute(kernel.function, CARVEOUT, if most_shared { 100 } else { -1 })?;
            api.cuFuncGetParamInfo(kernel.function, 0, &mut offset, &mut kernel.parameter_bytes)?;
        }
        loaded.names.insert(kernel.function, name.into());
        Ok(kernel)
    }

    pub(crate) fn name_of(&self, kernel: Kernel) -> String {
        let loaded = self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        loaded.names.get(&kernel.function).cloned().unwrap_or_default()
    }

    fn module(&self, loaded: &mut Loaded, name: &str) -> Result<CUmodule, CudaError> {
        if let Some(&module) = loaded.modules.get(name) {
            return Ok(module);
        }
        let found = self.kernels.modules().iter().find(|module| module.0 == name);
        let &(name, image) = found.ok_or(CudaError::Kernels(format!("{name} is missing")))?;
        // The driver wants a cubin aligned and PTX ended by a zero; embedded bytes are neither.
        let mut copy = vec![0u64; image.len() / 8 + 1];
        bytemuck::cast_slice_mut(&mut copy)[..image.len()].copy_from_slice(image);
        let mut module = ptr::null_mut();
        // SAFETY: `Kernels::new` was promised a whole image from nvcc, and the driver copies it.
        unsafe { self.api.cuModuleLoadData(&mut module, copy.as_ptr().cast()) }?;
        loaded.modules.insert(name, module);
        Ok(module)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let loaded = self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: every stream holds the context, so no kernel is still running. Failures here and
        // in the other destructors mean that the context is already lost.
        unsafe {
            for &module in loaded.modules.values() {
                _ = self.enter().and_then(|api| api.cuModuleUnload(module));
            }
            _ = self.api.cuDevicePrimaryCtxRelease_v2(self.device);
        }
    }
}

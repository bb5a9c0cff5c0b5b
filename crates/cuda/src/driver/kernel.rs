//! A loaded entry point, and how it is launched.

use std::ffi::CString;
use std::marker::PhantomData;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{
    CUfunction, CUfunction_attribute, CUlaunchAttribute, CUlaunchAttributeID,
    CUlaunchAttributeValue, CUlaunchConfig,
};

use super::{Carveout, CudaContext, CudaStream};
use crate::CudaError;

/// The one parameter of a kernel. Its size is checked when the kernel is loaded.
///
/// # Safety
///
/// The type must be `#[repr(C)]`, with the fields of the kernel's struct in the same order. Whoever
/// fills it in must keep the kernel's accesses within memory from the loader. The card and the host
/// share one address space, so a stray address can reach pinned host memory.
pub(crate) unsafe trait KernelParameters: Copy {}

/// A grid of one-dimensional blocks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LaunchConfig {
    pub(crate) grid: [u32; 3],
    pub(crate) threads: u32,
    pub(crate) shared_bytes: u32,
}

impl LaunchConfig {
    pub(crate) fn new(grid: [u32; 3], threads: u32) -> Self {
        Self { grid, threads, shared_bytes: 0 }
    }

    /// Gives each block dynamic shared memory.
    pub(crate) fn shared(self, shared_bytes: u32) -> Self {
        Self { shared_bytes, ..self }
    }
}

struct LoadedFunction {
    /// Keeps the function's module loaded.
    context: Arc<CudaContext>,
    handle: CUfunction,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for LoadedFunction {}

/// An entry point that takes a `P`.
pub(crate) struct Kernel<P> {
    name: String,
    function: Option<LoadedFunction>,
    parameters: PhantomData<fn(&P)>,
}

impl<P: KernelParameters> Kernel<P> {
    /// Stands in for a kernel while a program is only measured. It cannot be launched.
    pub(crate) fn placeholder() -> Self {
        Self { name: String::new(), function: None, parameters: PhantomData }
    }

    /// The entry point `name` of the manifest's `unit`.
    pub(crate) fn load(
        context: &Arc<CudaContext>,
        unit: &'static str,
        name: &str,
        carveout: Carveout,
    ) -> Result<Self, CudaError> {
        use CUfunction_attribute::{
            CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES as MAX_DYNAMIC_BYTES,
            CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT as CARVEOUT,
            CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES as STATIC_BYTES,
        };
        let module = context.module(unit, carveout)?;
        let api = context.enter()?;
        let missing = || CudaError::Kernels(format!("{unit} has no kernel {name}"));
        let symbol = CString::new(name).map_err(|_| missing())?;
        let mut handle = ptr::null_mut();
        // SAFETY: the module is loaded, and both pointers outlive the call.
        match unsafe { api.cuModuleGetFunction(&mut handle, module, symbol.as_ptr()) } {
            Err(CudaError::Call { .. }) => return Err(missing()),
            outcome => outcome?,
        }

        // Programs share this function, so its attributes may depend only on the context and on
        // which instance of the module it is in.
        let percent = match carveout {
            Carveout::DriversChoice => -1,
            Carveout::AllShared => 100,
        };
        let mut static_bytes = 0;
        let mut offset = 0;
        let mut bytes = 0;
        // SAFETY: the function is loaded, and every pointer outlives its call.
        unsafe {
            api.cuFuncGetAttribute(&mut static_bytes, STATIC_BYTES, handle)?;
            let dynamic_bytes = context.shared_bytes() - static_bytes;
            api.cuFuncSetAttribute(handle, MAX_DYNAMIC_BYTES, dynamic_bytes)?;
            api.cuFuncSetAttribute(handle, CARVEOUT, percent)?;
            api.cuFuncGetParamInfo(handle, 0, &mut offset, &mut bytes)?;
        }
        let expected = size_of::<P>();
        if bytes != expected {
            return Err(CudaError::Kernels(format!("{name} takes {bytes} bytes, not {expected}")));
        }
        let function = LoadedFunction { context: context.clone(), handle };
        Ok(Self { name: name.into(), function: Some(function), parameters: PhantomData })
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// With `overlap`, it may start before the kernel ahead of it ends.
    pub(crate) fn launch(
        &self,
        stream: &CudaStream,
        launch: LaunchConfig,
        overlap: bool,
        parameters: &P,
    ) -> Result<(), CudaError> {
        let function = self.function.as_ref().expect("a program that was only measured never runs");
        let mut value = CUlaunchAttributeValue { pad: [0; 64] };
        value.programmaticStreamSerializationAllowed = 1;
        let id = CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        let mut attribute = CUlaunchAttribute { id, pad: [0; 4], value };
        let config = CUlaunchConfig {
            gridDimX: launch.grid[0],
            gridDimY: launch.grid[1],
            gridDimZ: launch.grid[2],
            blockDimX: launch.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: launch.shared_bytes,
            hStream: stream.handle,
            attrs: &mut attribute,
            numAttrs: overlap.into(),
        };
        let mut parameter = ptr::from_ref(parameters).cast_mut().cast();
        let api = function.context.enter()?;
        // SAFETY: the driver reads the parameter only during the call, and `load` checked its size.
        // `KernelParameters` vouches for its contents.
        let outcome = unsafe {
            api.cuLaunchKernelEx(&config, function.handle, &mut parameter, ptr::null_mut())
        };
        outcome.map_err(|error| match error {
            CudaError::Call { call, code, reason } => {
                let reason = format!("{reason}, at {} {launch:?}", self.name);
                CudaError::Call { call, code, reason }
            }
            other => other,
        })
    }
}

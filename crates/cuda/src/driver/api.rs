//! The driver's functions, looked up in a library of our choosing.
//!
//! The types are cudarc's. Its own loader is not used, because it cannot be given a path, prefers
//! the name that the toolkit's stub goes by, and panics when a symbol is missing.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr;

use cudarc::driver::sys::{
    CUDA_MEMCPY2D, CUcontext, CUdevice, CUdevice_attribute, CUevent, CUfunction,
    CUfunction_attribute, CUgraph, CUgraphExec, CUlaunchConfig, CUmodule, CUresult, CUstream,
    CUstreamCaptureMode,
};
use libloading::Library;

use super::Ptr;
use crate::CudaError;

macro_rules! functions {
    ($(fn $name:ident($($argument:ident: $type:ty),*);)*) => {
        /// One loaded driver library. A function that it lacks fails when it is called.
        #[allow(non_snake_case)]
        pub(crate) struct Api {
            // Results are integers, since a newer driver may return codes that no enum lists.
            $($name: Option<unsafe extern "system" fn($($type),*) -> u32>,)*
            describe: Option<unsafe extern "system" fn(u32, *mut *const c_char) -> u32>,
        }

        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl Api {
            /// # Safety
            /// Whichever of these symbols `library` has must have the signatures of `cuda.h`.
            pub(super) unsafe fn new(library: &'static Library) -> Self {
                // SAFETY: the caller vouches for the signatures, and the library stays loaded.
                unsafe {
                    Self {
                        $($name: library.get(stringify!($name)).ok().map(|symbol| *symbol),)*
                        describe: library.get("cuGetErrorString").ok().map(|symbol| *symbol),
                    }
                }
            }

            $(
                /// # Safety
                /// As the driver's documentation of this function says.
                pub(crate) unsafe fn $name(&self, $($argument: $type),*) -> Result<(), CudaError> {
                    // SAFETY: passed on to the caller.
                    let code = self.$name.map(|function| unsafe { function($($argument),*) });
                    self.check(stringify!($name), code)
                }
            )*
        }
    };
}

functions! {
    fn cuInit(flags: c_uint);
    fn cuDriverGetVersion(version: *mut c_int);
    fn cuDeviceGetCount(count: *mut c_int);
    fn cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
    fn cuDeviceGetName(name: *mut c_char, length: c_int, device: CUdevice);
    fn cuDeviceGetAttribute(value: *mut c_int, attribute: CUdevice_attribute, device: CUdevice);
    fn cuDeviceTotalMem_v2(bytes: *mut usize, device: CUdevice);
    fn cuDeviceGetPCIBusId(id: *mut c_char, length: c_int, device: CUdevice);
    fn cuDeviceGetLuid(luid: *mut c_char, node_mask: *mut c_uint, device: CUdevice);
    fn cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    fn cuDevicePrimaryCtxRelease_v2(device: CUdevice);
    fn cuCtxSetCurrent(context: CUcontext);
    fn cuModuleLoadData(module: *mut CUmodule, image: *const c_void);
    fn cuModuleUnload(module: CUmodule);
    fn cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    fn cuFuncGetAttribute(value: *mut c_int, attribute: CUfunction_attribute, function: CUfunction);
    fn cuFuncSetAttribute(function: CUfunction, attribute: CUfunction_attribute, value: c_int);
    fn cuFuncGetParamInfo(function: CUfunction, index: usize, offset: *mut usize, size: *mut usize);
    fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    fn cuMemAlloc_v2(pointer: *mut Ptr, bytes: usize);
    fn cuMemFree_v2(pointer: Ptr);
    fn cuMemHostAlloc(pointer: *mut *mut c_void, bytes: usize, flags: c_uint);
    fn cuMemFreeHost(pointer: *mut c_void);
    fn cuMemHostRegister_v2(pointer: *mut c_void, bytes: usize, flags: c_uint);
    fn cuMemHostUnregister(pointer: *mut c_void);
    fn cuMemHostGetDevicePointer_v2(address: *mut Ptr, pointer: *mut c_void, flags: c_uint);
    fn cuMemsetD8Async(to: Ptr, value: u8, bytes: usize, stream: CUstream);
    fn cuMemcpyHtoDAsync_v2(to: Ptr, from: *const c_void, bytes: usize, stream: CUstream);
    fn cuMemcpyDtoHAsync_v2(to: *mut c_void, from: Ptr, bytes: usize, stream: CUstream);
    fn cuMemcpyDtoDAsync_v2(to: Ptr, from: Ptr, bytes: usize, stream: CUstream);
    fn cuMemcpy2DAsync_v2(copy: *const CUDA_MEMCPY2D, stream: CUstream);
    fn cuStreamCreate(stream: *mut CUstream, flags: c_uint);
    fn cuStreamDestroy_v2(stream: CUstream);
    fn cuStreamSynchronize(stream: CUstream);
    fn cuStreamQuery(stream: CUstream);
    fn cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint);
    fn cuStreamBeginCapture_v2(stream: CUstream, mode: CUstreamCaptureMode);
    fn cuStreamEndCapture(stream: CUstream, graph: *mut CUgraph);
    fn cuGraphInstantiateWithFlags(executable: *mut CUgraphExec, graph: CUgraph, flags: u64);
    fn cuGraphUpload(executable: CUgraphExec, stream: CUstream);
    fn cuGraphLaunch(executable: CUgraphExec, stream: CUstream);
    fn cuGraphDestroy(graph: CUgraph);
    fn cuGraphExecDestroy(executable: CUgraphExec);
    fn cuEventCreate(event: *mut CUevent, flags: c_uint);
    fn cuEventRecord(event: CUevent, stream: CUstream);
    fn cuEventElapsedTime(milliseconds: *mut f32, start: CUevent, end: CUevent);
    fn cuEventDestroy_v2(event: CUevent);
    fn cuLaunchKernelEx(
        config: *const CUlaunchConfig,
        function: CUfunction,
        parameters: *mut *mut c_void,
        extra: *mut *mut c_void
    );
}

impl Api {
    fn check(&self, call: &'static str, code: Option<u32>) -> Result<(), CudaError> {
        const OUT_OF_MEMORY: u32 = CUresult::CUDA_ERROR_OUT_OF_MEMORY as u32;
        match code {
            Some(0) => Ok(()),
            Some(OUT_OF_MEMORY) => Err(CudaError::OutOfMemory { call }),
            Some(code) => Err(CudaError::Call { call, code, reason: self.reason(code) }),
            None => Err(CudaError::Call {
                call,
                code: CUresult::CUDA_ERROR_NOT_FOUND as u32,
                reason: format!("its library has no {call}"),
            }),
        }
    }

    fn reason(&self, code: u32) -> String {
        let mut text = ptr::null();
        // SAFETY: the driver leaves `text` null or points it at a static string.
        unsafe {
            if self.describe.is_some_and(|describe| describe(code, &mut text) == 0)
                && !text.is_null()
            {
                return format!("{} (error {code})", CStr::from_ptr(text).to_string_lossy());
            }
        }
        format!("error {code}")
    }
}

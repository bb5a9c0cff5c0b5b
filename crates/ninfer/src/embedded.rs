//! The kernels that the build script put into this program.

use ninfer_cuda::Kernels;

/// The CUDA kernels of this build, or `None` in a build without CUDA.
#[cfg(not(feature = "cuda"))]
pub fn embedded() -> Option<Kernels> {
    None
}

/// The CUDA kernels of this build, or `None` in a build without CUDA.
#[cfg(feature = "cuda")]
pub fn embedded() -> Option<Kernels> {
    use ninfer_cuda::{Capabilities, CudaArch, CudaVersion, Sm};

    /// The driver reads a cubin's ELF structures in place.
    #[repr(align(64))]
    struct Aligned<Bytes: ?Sized>(Bytes);

    macro_rules! cubin {
        ($name:literal) => {{
            static CUBIN: &Aligned<[u8]> =
                &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/", $name, ".cubin")));
            &CUBIN.0
        }};
    }
    // SAFETY: the file calls `Kernels::new` on the cubins that the build script had nvcc make from
    // this checkout, or was given as prebuilt, and on what their folder says they were made for.
    Some(unsafe { include!(concat!(env!("OUT_DIR"), "/kernels.rs")) })
}

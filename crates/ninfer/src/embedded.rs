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
    Some(const { include!(concat!(env!("OUT_DIR"), "/kernels.rs")) })
}

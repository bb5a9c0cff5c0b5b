//! The kernels that the build script put into this program.

/// One SM's cubins.
#[derive(Debug, Clone, Copy)]
pub struct Kernels {
    /// The architecture, such as `90a`.
    pub sm: &'static str,
    /// The CUDA release that compiled them, such as `13.1`.
    pub toolkit: &'static str,
    /// Each module's name and cubin.
    pub modules: &'static [(&'static str, &'static [u8])],
}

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

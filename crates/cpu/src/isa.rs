//! The instruction sets that kernels are compiled for.

use crate::simd;

/// A set of vector instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Isa {
    /// AVX-512 with VNNI, and with BF16 where the processor has it.
    Avx512,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// 64-bit Arm with the dot-product extension.
    Neon,
    /// Plain Rust, for any processor.
    Portable,
}

impl Isa {
    /// Every instruction set, the fastest first.
    pub const ALL: [Self; 4] = [Self::Avx512, Self::Avx2, Self::Neon, Self::Portable];

    /// The spelling on the command line.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Avx512 => "avx512",
            Self::Avx2 => "avx2",
            Self::Neon => "neon",
            Self::Portable => "portable",
        }
    }

    /// Whether this processor can run it.
    pub fn is_available(self) -> bool {
        with_simd!(self, _simd => ()).is_some()
    }
}

/// Evaluates `$body` with `$simd` bound to the instruction set's token, if the processor has it.
macro_rules! with_simd {
    ($isa:expr, $simd:ident => $body:expr) => {
        match $isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => simd::Avx512::detect().map(|$simd| $body),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => simd::Avx2::detect().map(|$simd| $body),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon => simd::Neon::detect().map(|$simd| $body),
            Isa::Portable => Some(simd::Portable).map(|$simd| $body),
            _ => None,
        }
    };
}
pub(crate) use with_simd;

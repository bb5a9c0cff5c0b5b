//! The FP8 and FP4 kernels, which only some packages have. The portable kernels can replace each.

use std::fmt;

use ninfer_plan::Capabilities;

use crate::Kernels;

/// A group of kernels that is self-checked, and used or not, as one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum KernelFeature {
    Fp8Linear,
    Fp4Linear,
    Fp4Attention,
}

impl KernelFeature {
    pub(crate) const ALL: [Self; 3] = [Self::Fp8Linear, Self::Fp4Linear, Self::Fp4Attention];

    /// One of its translation units.
    fn unit(self) -> &'static str {
        match self {
            Self::Fp8Linear => "linear_gemm_fp8_128",
            Self::Fp4Linear => "linear_gemm_fp4_128",
            Self::Fp4Attention => "attention-prefill-fp4",
        }
    }
}

impl fmt::Display for KernelFeature {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Fp8Linear => "FP8 Linear",
            Self::Fp4Linear => "FP4 Linear",
            Self::Fp4Attention => "FP4 attention",
        })
    }
}

/// A set of features.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct KernelFeatures([bool; KernelFeature::ALL.len()]);

impl KernelFeatures {
    /// Those that were compiled, which kernels/manifest.toml decides.
    pub(crate) fn among(kernels: &Kernels) -> Self {
        Self(KernelFeature::ALL.map(|feature| kernels.image(feature.unit()).is_some()))
    }

    /// Those that a package with these capabilities has.
    pub(crate) fn built_with(capabilities: Capabilities) -> Self {
        Self(KernelFeature::ALL.map(|feature| match feature {
            KernelFeature::Fp8Linear => capabilities.fp8,
            KernelFeature::Fp4Linear | KernelFeature::Fp4Attention => capabilities.fp4,
        }))
    }

    pub(crate) fn has(self, feature: KernelFeature) -> bool {
        self.0[feature as usize]
    }

    pub(crate) fn remove(&mut self, feature: KernelFeature) {
        self.0[feature as usize] = false;
    }
}

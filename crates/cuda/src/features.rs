//! The kernels with narrow inputs, which not every package has. The portable kernels can replace each.

use std::fmt;

use ninfer_plan::Capabilities;

use crate::Kernels;

/// Which kernels may round their inputs to fewer bits than bf16 has, in steps of many tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum NarrowInputs {
    /// Those that raise perplexity by under 0.3%: INT8 and FP4.
    #[default]
    Auto,
    /// Those, and E4M3 for FP8 weights whose file allows it.
    Fp8,
    /// None.
    Off,
}

impl NarrowInputs {
    /// Every choice.
    pub const ALL: [Self; 3] = [Self::Auto, Self::Fp8, Self::Off];

    /// As the command line spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Fp8 => "fp8",
            Self::Off => "off",
        }
    }
}

/// A group of kernels that is self-checked, and used or not, as one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum KernelFeature {
    Fp8Linear,
    Fp4Linear,
    Fp4Attention,
    Int8Linear,
    Int8Experts,
}

impl KernelFeature {
    /// INT8 comes last, since it takes over from any before it that fail their self-checks.
    pub(crate) const ALL: [Self; 5] =
        [Self::Fp8Linear, Self::Fp4Linear, Self::Fp4Attention, Self::Int8Linear, Self::Int8Experts];

    /// One of its translation units.
    fn unit(self) -> &'static str {
        match self {
            Self::Fp8Linear => "linear_gemm_fp8_long",
            Self::Fp4Linear => "linear_gemm_fp4_128",
            Self::Fp4Attention => "attention-prefill-fp4",
            Self::Int8Linear => "linear_gemm_int8",
            Self::Int8Experts => "experts-grouped-int8",
        }
    }

    /// With wgmma, experts are bound by decoding their weights, to which INT8 would add.
    fn gains_with(self, capabilities: Capabilities) -> bool {
        self != Self::Int8Experts || !capabilities.wgmma
    }
}

impl fmt::Display for KernelFeature {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Fp8Linear => "FP8 Linear",
            Self::Fp4Linear => "FP4 Linear",
            Self::Fp4Attention => "FP4 attention",
            Self::Int8Linear => "INT8 Linear",
            Self::Int8Experts => "INT8 experts",
        })
    }
}

/// A set of features.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct KernelFeatures([bool; KernelFeature::ALL.len()]);

impl KernelFeatures {
    /// Those that were compiled, which kernels/manifest.toml decides.
    pub(crate) fn among(kernels: &Kernels) -> Self {
        Self(KernelFeature::ALL.map(|feature| {
            kernels.image(feature.unit()).is_some()
                && feature.gains_with(kernels.arch().capabilities)
        }))
    }

    /// Those that a package with these capabilities has.
    pub(crate) fn built_with(capabilities: Capabilities) -> Self {
        Self(KernelFeature::ALL.map(|feature| match feature {
            KernelFeature::Fp8Linear => capabilities.fp8,
            KernelFeature::Fp4Linear | KernelFeature::Fp4Attention => capabilities.fp4,
            KernelFeature::Int8Linear | KernelFeature::Int8Experts => {
                feature.gains_with(capabilities)
            }
        }))
    }

    /// Those of them that `choice` allows.
    pub(crate) fn under(mut self, choice: NarrowInputs) -> Self {
        match choice {
            NarrowInputs::Auto => self.remove(KernelFeature::Fp8Linear),
            NarrowInputs::Fp8 => {}
            NarrowInputs::Off => self = Self::default(),
        }
        self
    }

    pub(crate) fn has(self, feature: KernelFeature) -> bool {
        self.0[feature as usize]
    }

    pub(crate) fn remove(&mut self, feature: KernelFeature) {
        self.0[feature as usize] = false;
    }
}

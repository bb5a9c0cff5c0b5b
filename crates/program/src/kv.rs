//! How cached keys and values are stored.

use std::fmt;

/// The storage of one head's key or value. Groups lie inside the head, and its last may be short.
///
/// Each quantised format stores `round(x / scale)`, with single-precision division, ties to even
/// and saturation. A scale of zero stores zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum KvFormat {
    /// Brain floating point.
    Bf16,
    /// -127 to 127 in groups of 64, with the scale `f16(max |x| / 127)`.
    Int8,
    /// E4M3 over the whole head, with the scale `f16(max |x| / 448)`.
    Fp8,
    /// E2M1 in groups of 16, with the scale `e4m3(max |x| / 6)`.
    Nvfp4,
}

impl KvFormat {
    /// Values that share a scale.
    pub const fn group(self) -> usize {
        match self {
            Self::Bf16 | Self::Fp8 => crate::limits::HEAD_DIM,
            Self::Int8 => 64,
            Self::Nvfp4 => 16,
        }
    }

    /// Bytes in one tightly packed head, scales included.
    pub const fn head_bytes(self, head_dim: usize) -> usize {
        let groups = head_dim.div_ceil(self.group());
        match self {
            Self::Bf16 => 2 * head_dim,
            Self::Int8 | Self::Fp8 => head_dim + 2 * groups,
            Self::Nvfp4 => head_dim.div_ceil(2) + groups,
        }
    }
}

/// A user's choice of formats for keys and values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum KvDtype {
    /// Both [`KvFormat::Bf16`].
    #[default]
    Bf16,
    /// Both [`KvFormat::Int8`].
    Int8,
    /// Both [`KvFormat::Fp8`].
    Fp8,
    /// Both [`KvFormat::Nvfp4`].
    Nvfp4,
    /// FP8 keys and NVFP4 values.
    K8v4,
}

impl KvDtype {
    /// Every choice.
    pub const ALL: [Self; 5] = [Self::Bf16, Self::Int8, Self::Fp8, Self::Nvfp4, Self::K8v4];

    /// The spelling on the command line.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Bf16 => "bf16",
            Self::Int8 => "int8",
            Self::Fp8 => "fp8",
            Self::Nvfp4 => "nvfp4",
            Self::K8v4 => "k8v4",
        }
    }

    /// The format of keys.
    pub const fn keys(self) -> KvFormat {
        match self {
            Self::Bf16 => KvFormat::Bf16,
            Self::Int8 => KvFormat::Int8,
            Self::Fp8 | Self::K8v4 => KvFormat::Fp8,
            Self::Nvfp4 => KvFormat::Nvfp4,
        }
    }

    /// The format of values.
    pub const fn values(self) -> KvFormat {
        match self {
            Self::K8v4 => KvFormat::Nvfp4,
            _ => self.keys(),
        }
    }
}

impl fmt::Display for KvDtype {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

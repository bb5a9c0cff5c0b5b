//! What the kernels may use on a card. nix/targets.nix has the same names and rules.

use serde::{Deserialize, Serialize};

use crate::sm::{Sm, SmSuffix};

/// An architecture, with what its kernels may use.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CudaArch {
    /// What nvcc compiles for.
    pub sm: Sm,
    /// What the kernels use there, and so what the host may launch.
    pub capabilities: Capabilities,
}

/// The `capabilities` of a row of nix/targets.toml. The default suits every supported card.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Capabilities {
    /// Hopper's warpgroup MMA, in GEMM, attention and experts.
    pub wgmma: bool,
    /// GEMM on FP8 tensor cores.
    pub fp8: bool,
    /// GEMM and attention on the block-scaled FP4 `mma`.
    pub fp4: bool,
    /// Decode kernels stream weights and pages with bulk copies (TMA).
    pub tma_decode: bool,
    /// Programmatic dependent launch: a kernel starts before the one ahead of it ends.
    pub dependent_launch: bool,
    /// Decode kernels are sized so that the next one's blocks fit beside them.
    pub coresident_decode: bool,
    /// The most shared memory that a block may have, in KiB.
    pub shared_kib: u16,
    /// The tokens in a step that saturate the card.
    pub step_tokens: usize,
}

/// What GeForce cards have, and the least that the kernels are written for.
const LEAST_SHARED_KIB: u16 = 99;

impl Default for Capabilities {
    fn default() -> Self {
        Self {
            wgmma: false,
            fp8: false,
            fp4: false,
            tma_decode: false,
            dependent_launch: false,
            coresident_decode: false,
            shared_kib: LEAST_SHARED_KIB,
            step_tokens: 2048,
        }
    }
}

impl Capabilities {
    /// Reads the text that [`to_toml`](Self::to_toml) or nix/kernels.nix put beside some cubins.
    pub fn from_toml(text: &str) -> Option<Self> {
        toml::from_str(text).ok()
    }

    /// One `NAME = VALUE` on each line.
    pub fn to_toml(&self) -> String {
        toml::to_string(self).expect("TOML has booleans and numbers")
    }

    /// Those that are on or off, by name. A unit of the manifest may need one, and the kernels see
    /// each as the macro `HAS_NAME`.
    pub fn switches(&self) -> Vec<(&'static str, bool)> {
        vec![
            ("coresident_decode", self.coresident_decode),
            ("dependent_launch", self.dependent_launch),
            ("fp4", self.fp4),
            ("fp8", self.fp8),
            ("tma_decode", self.tma_decode),
            ("wgmma", self.wgmma),
        ]
    }

    /// Whether the switch `name` is on, if there is such a switch.
    pub(crate) fn switch(&self, name: &str) -> Option<bool> {
        self.switches().into_iter().find(|(known, _)| *known == name).map(|(_, on)| on)
    }
}

impl CudaArch {
    /// Why no kernels can be built like this, as the rest of a sentence about a row.
    pub(crate) fn problem(&self) -> Option<&'static str> {
        let Capabilities { wgmma, fp4, shared_kib, step_tokens, .. } = self.capabilities;
        if (wgmma || fp4) && self.sm.suffix == SmSuffix::None {
            Some("can have `wgmma` or `fp4` only with an `sm` that ends in a letter, like \"90a\"")
        } else if shared_kib < LEAST_SHARED_KIB {
            Some("needs a `shared_kib` of 99 or more")
        } else if step_tokens == 0 {
            Some("needs a `step_tokens` of 1 or more")
        } else {
            None
        }
    }
}

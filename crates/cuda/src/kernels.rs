//! The compiled kernels, and which cards and drivers can run them.

use crate::driver::Requirement;
use crate::{CudaError, Version};

/// Every kernel, compiled for one architecture.
#[derive(Clone, Copy)]
pub struct Kernels {
    /// The architecture: `86`, `89`, `90a` or `120a`.
    pub sm: &'static str,
    /// The CUDA version that compiled them, such as `13.1`.
    pub toolkit: &'static str,
    /// Each translation unit's name in the manifest, and its cubin or PTX.
    pub modules: &'static [(&'static str, &'static [u8])],
}

/// CUDA 12.4 brought `cuFuncGetParamInfo`.
pub(crate) const CUDA_12: Requirement =
    Requirement { cuda: Version { major: 12, minor: 4 }, release: 550 };
const CUDA_13: Requirement = Requirement { cuda: Version { major: 13, minor: 0 }, release: 580 };

impl Requirement {
    /// A cubin loads on any driver of its toolkit's major version.
    pub(crate) fn of(toolkit: &str) -> Self {
        if toolkit.starts_with("12.") { CUDA_12 } else { CUDA_13 }
    }
}

impl Kernels {
    /// The compute capability in the architecture's name.
    pub(crate) fn capability(&self) -> Result<Version, CudaError> {
        capability(self.sm).ok_or(CudaError::Kernels(format!("sm_{} is unknown", self.sm)))
    }

    pub(crate) fn run_on(&self, card: Version) -> bool {
        let is_ptx = |image: &[u8]| image.starts_with(b"//");
        // The driver compiles PTX for any later card, which is how one card tests older paths.
        let portable = self.modules.iter().any(|module| is_ptx(module.1));
        fits(self.sm, card) || portable && capability(self.sm).is_some_and(|own| own <= card)
    }
}

pub(crate) fn capability(sm: &str) -> Option<Version> {
    let number: u32 = sm.trim_end_matches(['a', 'f']).parse().ok()?;
    Some(Version { major: number / 10, minor: number % 10 })
}

/// A cubin runs on later cards of its major version, unless its suffix ties it to one.
pub(crate) fn fits(sm: &str, card: Version) -> bool {
    capability(sm).is_some_and(|own| {
        own == card || !sm.ends_with('a') && own.major == card.major && own < card
    })
}

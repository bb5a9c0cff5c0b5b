//! Which CUDA compilers are sound.

use std::ops::RangeInclusive;

use crate::{Error, Version};

/// The builds of nvcc in CUDA 13.2.0 and 13.2.1.
const MISCOMPILING: RangeInclusive<Version> = Version(13, 2, 0)..=Version(13, 2, 78);

/// A CUDA compiler that can be trusted with the kernels.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Toolkit(Version);

impl Toolkit {
    /// Accepts or refuses a compiler by the output of `nvcc --version`.
    pub fn accept(banner: &str) -> Result<Self, Error> {
        let version = banner.split_once(", V").map_or(banner, |(_, version)| version);
        match Version::parse("nvcc", version)? {
            found if found < Version(12, 8, 0) => {
                Err(Error::ToolkitTooOld { found, oldest: "12.8" })
            }
            found if MISCOMPILING.contains(&found) => Err(Error::ToolkitMiscompiles { found }),
            found => Ok(Self(found)),
        }
    }

    /// Refuses a host compiler whose `__GNUC__` is past the limit in the toolkit's headers.
    pub fn check_gcc(self, found: u32) -> Result<(), Error> {
        let newest = match self.0 {
            Version(12, ..) => 14,
            Version(13, 0..=1, _) => 15,
            // The limit of a later toolkit is not known here, and nvcc enforces it itself.
            _ => return Ok(()),
        };
        if found > newest { Err(Error::GccTooNew { nvcc: self.0, found, newest }) } else { Ok(()) }
    }

    /// The CUDA release, such as `13.1`, which decides the oldest driver that loads its cubins.
    pub fn release(self) -> String {
        format!("{}.{}", self.0.0, self.0.1)
    }
}

//! Which CUDA compilers are sound.

use std::ops::RangeInclusive;

use crate::error::Error;
use crate::version::{CudaVersion, Version};

const OLDEST: Version = Version::new(12, 8, 0);

/// The builds of nvcc in CUDA 13.2.0 and 13.2.1.
const MISCOMPILING: RangeInclusive<Version> = Version::new(13, 2, 0)..=Version::new(13, 2, 78);

/// A CUDA compiler that can be trusted with the kernels.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Toolkit {
    nvcc: Version,
}

impl Toolkit {
    /// Accepts or refuses a compiler by the output of `nvcc --version`.
    pub fn accept(banner: &str) -> Result<Self, Error> {
        let text = banner.split_once(", V").map_or(banner, |(_, version)| version);
        let found = Version::parse(text)
            .ok_or_else(|| Error::UnreadableVersion { program: "nvcc", text: text.to_owned() })?;
        if found < OLDEST {
            return Err(Error::ToolkitTooOld { found, oldest: Self { nvcc: OLDEST }.release() });
        }
        if MISCOMPILING.contains(&found) {
            return Err(Error::ToolkitMiscompiles { found });
        }
        Ok(Self { nvcc: found })
    }

    /// Refuses a host compiler whose `__GNUC__` is past the limit in the toolkit's headers.
    pub fn check_gcc(self, found: u32) -> Result<(), Error> {
        let newest = match self.release() {
            CudaVersion { major: 12, .. } => 14,
            CudaVersion { major: 13, minor: 0..=1 } => 15,
            // The limit of a later toolkit is not known here, and nvcc enforces it itself.
            _ => return Ok(()),
        };
        if found > newest {
            return Err(Error::GccTooNew { nvcc: self.nvcc, found, newest });
        }
        Ok(())
    }

    /// The compiler's full version, such as 13.1.115.
    pub fn nvcc_version(self) -> Version {
        self.nvcc
    }

    /// The CUDA release, such as 13.1, which decides the oldest driver that loads its cubins.
    pub fn release(self) -> CudaVersion {
        CudaVersion { major: self.nvcc.major, minor: self.nvcc.minor }
    }
}

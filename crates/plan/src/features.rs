//! The Cargo features of the `ninfer` crate.

use crate::platform::Os;
use crate::{Error, LinkMode, Platform, Request};

/// A back end that has a feature.
struct Backend {
    name: &'static str,
    needs: &'static str,
    fits: fn(Platform) -> bool,
    written: bool,
}

const BACKENDS: [Backend; 6] = [
    Backend {
        name: "cuda",
        needs: "Linux with glibc, or Windows on x86_64",
        fits: Platform::has_cuda_driver,
        written: true,
    },
    // It is in every build, so asking for it only checks that the target can have a driver.
    Backend {
        name: "opencl",
        needs: "a system other than iOS",
        fits: |platform| platform.os != Os::Ios,
        written: true,
    },
    Backend {
        name: "vulkan",
        needs: "Linux, Windows or Android",
        fits: |platform| !platform.is_apple(),
        written: false,
    },
    Backend {
        name: "opengl",
        needs: "the compute shaders of Linux, Windows or Android",
        fits: |platform| !platform.is_apple(),
        written: false,
    },
    Backend { name: "metal", needs: "macOS or iOS", fits: Platform::is_apple, written: false },
    Backend { name: "coreml", needs: "macOS or iOS", fits: Platform::is_apple, written: false },
];

impl Request<'_> {
    pub(crate) fn has(&self, feature: &str) -> bool {
        self.features.contains(&feature)
    }

    /// Refuses a back end that `platform` cannot have, or that nothing implements.
    pub(crate) fn check_backends(&self, platform: Platform) -> Result<(), Error> {
        for Backend { name: backend, needs, fits, written } in BACKENDS {
            if self.has(backend) && !fits(platform) {
                let triple = self.target.to_owned();
                return Err(Error::BackendUnavailable { backend, needs, triple });
            }
            if self.has(backend) && !written {
                return Err(Error::BackendNotWritten { backend });
            }
        }
        Ok(())
    }

    pub(crate) fn link_mode(&self) -> Result<LinkMode, Error> {
        match (self.has("static-link"), self.has("dynamic-link")) {
            (true, true) => Err(Error::ConflictingLinkModes),
            (true, false) => Ok(LinkMode::Static),
            (false, _) => Ok(LinkMode::Dynamic),
        }
    }
}

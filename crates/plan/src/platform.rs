//! What a Rust target triple means for the build.

use crate::error::Error;

/// The kernels and the file readers are written for these, which are all little-endian.
const PROCESSORS: [&str; 4] = ["x86_64", "aarch64", "i686", "armv7"];

/// What the build must know of its target.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Platform {
    pub(crate) linker: Linker,
    /// Whether NVIDIA ships a driver library that its programs can load.
    pub(crate) has_cuda_driver: bool,
    /// Whether it can have Vulkan and OpenGL drivers that compute. Apple's OpenGL predates that.
    pub(crate) has_vulkan_and_opengl: bool,
    /// Apple's systems have Metal, and a libcurl that `curl-sys` links without looking for it.
    pub(crate) is_apple: bool,
}

/// The kinds of linker that need different flags.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Linker {
    Linux,
    MinGw,
    Msvc,
    /// Left to Rust's own defaults.
    Other,
}

impl Platform {
    /// Reads a triple such as `x86_64-unknown-linux-gnu`.
    pub(crate) fn parse(triple: &str) -> Result<Self, Error> {
        let parts: Vec<&str> = triple.split('-').collect();
        if !PROCESSORS.contains(&parts[0]) {
            return Err(Error::UnknownProcessor { triple: triple.to_owned() });
        }
        let linker = match parts[..] {
            [_, _, "linux", _] => Linker::Linux,
            [_, _, "windows", "msvc"] => Linker::Msvc,
            [_, _, "windows", _] => Linker::MinGw,
            _ => Linker::Other,
        };
        let has_cuda_driver = matches!(
            parts[..],
            ["x86_64" | "aarch64", _, "linux", "gnu"] | ["x86_64", _, "windows", _]
        );
        // Android's triples say `linux` too.
        let has_vulkan_and_opengl = parts.contains(&"linux") || parts.contains(&"windows");
        let is_apple = parts.contains(&"apple");
        Ok(Self { linker, has_cuda_driver, has_vulkan_and_opengl, is_apple })
    }
}

impl Linker {
    /// Flags for linking the programs. Those for Windows give it the 8 MiB main stack of Linux.
    pub(crate) fn args(self) -> &'static [&'static str] {
        match self {
            // `/Brepro` leaves the time stamp out of the header.
            Self::Msvc => &["/Brepro", "/STACK:8388608"],
            // zig refuses `--no-insert-timestamp`, and takes the time from SOURCE_DATE_EPOCH.
            Self::MinGw => &["-Wl,--stack,8388608"],
            Self::Linux | Self::Other => &[],
        }
    }
}

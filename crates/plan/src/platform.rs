//! Operating systems, processors and their linkers.

use crate::Error;

/// What a Rust target triple means for the build.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Platform {
    pub(crate) os: Os,
    name: &'static str,
}

/// An operating system together with the C toolchain that is used for it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Os {
    LinuxGnu,
    LinuxMusl,
    WindowsMsvc,
    WindowsGnu,
    Darwin,
    Ios,
    Android,
}

impl Platform {
    /// Reads a triple such as `x86_64-unknown-linux-gnu`.
    pub fn parse(triple: &str) -> Result<Self, Error> {
        let unknown = || Error::UnknownTarget { triple: triple.to_owned() };
        let parts: Vec<&str> = triple.split('-').collect();
        let os = match parts[1..] {
            [_, "linux", "gnu"] => Os::LinuxGnu,
            [_, "linux", "musl"] => Os::LinuxMusl,
            [_, "windows", "msvc"] => Os::WindowsMsvc,
            [_, "windows", "gnu"] => Os::WindowsGnu,
            [_, "windows", other] => {
                return Err(Error::WindowsEnvironment { environment: other.to_owned() });
            }
            ["apple", "darwin"] => Os::Darwin,
            ["apple", "ios"] | ["apple", "ios", "sim"] => Os::Ios,
            ["linux", "android" | "androideabi"] => Os::Android,
            _ => return Err(unknown()),
        };
        let name = match (os, parts[0]) {
            (Os::LinuxGnu | Os::LinuxMusl, "x86_64") => "linux-x86_64",
            (Os::LinuxGnu | Os::LinuxMusl, "aarch64") => "linux-aarch64",
            (Os::WindowsMsvc | Os::WindowsGnu, "x86_64") => "windows-x86_64",
            (Os::WindowsMsvc | Os::WindowsGnu, "i686") => "windows-i686",
            (Os::WindowsMsvc | Os::WindowsGnu, "aarch64") => "windows-aarch64",
            (Os::Darwin, "x86_64" | "aarch64") => "macos-universal",
            (Os::Ios, "aarch64") if !triple.ends_with("-sim") => "ios-arm64",
            // No iPhone has an x86 processor, so that triple has no `-sim`.
            (Os::Ios, "aarch64" | "x86_64") => "ios-simulator",
            (Os::Android, "aarch64") => "android-arm64",
            (Os::Android, "armv7") => "android-armv7",
            _ => return Err(unknown()),
        };
        Ok(Self { os, name })
    }

    /// The platform as the table of targets and the release assets spell it.
    pub fn name(self) -> &'static str {
        self.name
    }

    pub(crate) fn is_apple(self) -> bool {
        matches!(self.os, Os::Darwin | Os::Ios)
    }

    /// Whether NVIDIA ships a driver library that a program for this platform can load.
    pub(crate) fn has_cuda_driver(self) -> bool {
        self.os == Os::LinuxGnu || self.name == "windows-x86_64"
    }

    pub(crate) fn archive_extension(self) -> &'static str {
        if matches!(self.os, Os::WindowsMsvc | Os::WindowsGnu) { "zip" } else { "tar.xz" }
    }

    /// Linker flags for the programs.
    pub(crate) fn link_args(self) -> &'static [&'static str] {
        match self.os {
            // No time stamp in the header, and a main stack as deep as the 8 MiB of other systems.
            Os::WindowsMsvc => &["/Brepro", "/STACK:8388608"],
            // zig refuses `--no-insert-timestamp`, and takes the time from SOURCE_DATE_EPOCH.
            Os::WindowsGnu => &["-Wl,--stack,8388608"],
            // Devices with 16 KiB pages refuse segments that are aligned to less.
            Os::Android => &["-Wl,-z,max-page-size=16384"],
            Os::LinuxGnu | Os::LinuxMusl | Os::Darwin | Os::Ios => &[],
        }
    }
}

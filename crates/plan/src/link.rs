//! Native libraries and how they are linked.

use crate::platform::Os;
use crate::{Error, Platform, Version};

/// Whether native libraries come from the system at run time, or are part of the program.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LinkMode {
    /// The system's shared libraries.
    Dynamic,
    /// Archives, linked into the program.
    Static,
}

/// What the linker must know about a C or C++ library.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct NativeLibrary {
    /// The name in messages.
    pub name: &'static str,
    /// The pkg-config module whose version is checked.
    pub pkg_config: &'static str,
    /// The oldest version of that module that works.
    pub oldest: Version,
    /// The Debian package with its headers.
    pub package: &'static str,
    /// What its archives need on Unix and their `-sys` crate does not link.
    pub unix_needs: &'static [&'static str],
    /// The same, with MinGW.
    pub mingw_needs: &'static [&'static str],
    /// The same, with MSVC.
    pub msvc_needs: &'static [&'static str],
    /// Archives whose members register themselves, so that no symbol would pull them in.
    pub whole_archives: &'static [&'static str],
    /// Whether its archives hold C++ code.
    pub cxx: bool,
}

impl NativeLibrary {
    /// libcurl, from 7.85, which brought the options that restrict protocols by name.
    pub const CURL: Self = Self {
        name: "curl",
        pkg_config: "libcurl",
        oldest: Version(7, 85, 0),
        package: "libcurl4-openssl-dev",
        unix_needs: &[],
        mingw_needs: &[],
        msvc_needs: &[],
        whole_archives: &[],
        cxx: false,
    };

    /// FFmpeg, from 5.1, whose libavcodec is 59.37.
    pub const FFMPEG: Self = Self {
        name: "FFmpeg's libavcodec",
        pkg_config: "libavcodec",
        oldest: Version(59, 37, 100),
        package: "libavcodec-dev",
        unix_needs: &["z"],
        mingw_needs: &["z", "bcrypt"],
        msvc_needs: &["zlib", "bcrypt"],
        whole_archives: &[],
        cxx: false,
    };

    /// Accepts or refuses the system's shared copy, given its version if one was found.
    pub fn check_shared(&self, version: Option<&str>) -> Result<(), Error> {
        let Self { name: library, oldest, package, .. } = *self;
        let version = version.ok_or(Error::LibraryMissing { library, package })?;
        match Version::parse(library, version)? {
            found if found < oldest => Err(Error::LibraryTooOld { library, found, oldest }),
            _ => Ok(()),
        }
    }

    /// What to link beside the library itself, in the syntax of rustc's `-l`, in link order.
    pub fn link_libs(&self, mode: LinkMode, platform: Platform) -> Vec<String> {
        if mode == LinkMode::Dynamic {
            // A shared library names its own dependencies, and is always loaded whole.
            return Vec::new();
        }
        let needs = match platform.os {
            Os::WindowsGnu => self.mingw_needs,
            Os::WindowsMsvc => self.msvc_needs,
            _ => self.unix_needs,
        };
        let whole = self.whole_archives.iter().map(|name| format!("static:+whole-archive={name}"));
        let runtime = cxx_runtime(platform).filter(|_| self.cxx);
        // Linux promises no library but its libc, and zig takes no archive unless it is asked for one.
        let is_linux = matches!(platform.os, Os::LinuxGnu | Os::LinuxMusl);
        let kind = if is_linux { "static:-bundle=" } else { "" };
        let needs = needs.iter().map(|name| format!("{kind}{name}"));
        whole.chain(needs).chain(runtime.map(str::to_owned)).collect()
    }
}

/// The C++ runtime for a program that should need no library beyond the system's own.
fn cxx_runtime(platform: Platform) -> Option<&'static str> {
    match platform.os {
        // MSVC's objects name their runtime themselves.
        Os::WindowsMsvc => None,
        // `-bundle` leaves the search to the linker, which knows where its runtime is.
        Os::LinuxGnu | Os::LinuxMusl | Os::WindowsGnu => Some("static:-bundle=stdc++"),
        Os::Android => Some("static:-bundle=c++_static"),
        Os::Darwin | Os::Ios => Some("c++"),
    }
}

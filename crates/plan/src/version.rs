//! Version numbers: of compilers and libraries, of CUDA, and of cards.

use std::fmt;

/// The version of a compiler or a library.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version {
    pub(crate) major: u32,
    pub(crate) minor: u32,
    micro: u32,
}

impl Version {
    pub(crate) const fn new(major: u32, minor: u32, micro: u32) -> Self {
        Self { major, minor, micro }
    }

    /// Reads the numbers that `text` starts with, as in `7.88.1` or `8.5.0-DEV`.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let parts = text.split(|c: char| !c.is_ascii_digit());
        let mut numbers = parts.map_while(|part| part.parse().ok());
        Some(Self::new(numbers.next()?, numbers.next()?, numbers.next().unwrap_or(0)))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.major, self.minor, self.micro)
    }
}

/// A release of CUDA, such as 13.1: a toolkit's, or the newest that a driver supports.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct CudaVersion {
    /// The number before the point.
    pub major: u32,
    /// The number after it.
    pub minor: u32,
}

impl CudaVersion {
    /// Reads `13.1`.
    pub fn parse(text: &str) -> Option<Self> {
        major_and_minor(text).map(|(major, minor)| Self { major, minor })
    }
}

impl fmt::Display for CudaVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

/// A card's compute capability, such as 8.6.
///
/// It decides which cubins the card runs. What they may do there is in
/// [`Capabilities`](crate::Capabilities).
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ComputeCapability {
    pub(crate) major: u32,
    pub(crate) minor: u32,
}

impl ComputeCapability {
    /// From the two numbers that the driver reports.
    pub const fn new(major: u32, minor: u32) -> Self {
        Self { major, minor }
    }

    /// Reads `8.6`.
    pub fn parse(text: &str) -> Option<Self> {
        major_and_minor(text).map(|(major, minor)| Self { major, minor })
    }
}

impl fmt::Display for ComputeCapability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

fn major_and_minor(text: &str) -> Option<(u32, u32)> {
    let (major, minor) = text.trim().split_once('.')?;
    Some((major.parse().ok()?, minor.parse().ok()?))
}

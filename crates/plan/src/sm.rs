//! The names of NVIDIA's architectures.

use std::fmt;

use serde::Deserialize;

use crate::error::Error;
use crate::version::ComputeCapability;

/// The kernels use BF16 tensor cores and asynchronous copies, which came with Ampere.
const OLDEST: ComputeCapability = ComputeCapability::new(8, 0);

/// An architecture that nvcc compiles for, such as `86` or `90a`.
///
/// Its number is private: what a card can do is stated in [`Capabilities`](crate::Capabilities),
/// and never inferred.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct Sm {
    pub(crate) compute_capability: ComputeCapability,
    pub(crate) suffix: SmSuffix,
}

/// The letter after an SM's number. A later variant allows more instructions.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum SmSuffix {
    /// Only instructions that all later cards have too.
    None,
    /// `f`: also those that later cards of the same major version have.
    F,
    /// `a`: also those that only this compute capability has.
    A,
}

impl SmSuffix {
    fn letter(self) -> &'static str {
        match self {
            Self::None => "",
            Self::F => "f",
            Self::A => "a",
        }
    }
}

impl Sm {
    /// Reads `90a`, `sm90a` or `sm_90a`.
    pub fn parse(text: &str) -> Result<Self, Error> {
        let malformed = || Error::MalformedSm(text.to_owned());
        let bare = text.strip_prefix("sm_").or(text.strip_prefix("sm")).unwrap_or(text);
        let mut suffixes = [SmSuffix::A, SmSuffix::F].into_iter();
        let suffix = suffixes.find(|it| bare.ends_with(it.letter())).unwrap_or(SmSuffix::None);
        let digits = &bare[..bare.len() - suffix.letter().len()];
        let number: u32 = digits.parse().map_err(|_| malformed())?;
        let compute_capability = ComputeCapability::new(number / 10, number % 10);
        if compute_capability < OLDEST {
            return Err(malformed());
        }
        Ok(Self { compute_capability, suffix })
    }

    /// The name of its row and of its kernels' folder, such as `sm90a`.
    pub fn label(self) -> String {
        format!("sm{self}")
    }
}

impl TryFrom<String> for Sm {
    type Error = Error;

    /// Files take only the bare spelling, because Nix compares what they say as text.
    fn try_from(text: String) -> Result<Self, Error> {
        Self::parse(&text).ok().filter(|sm| sm.to_string() == text).ok_or(Error::MalformedSm(text))
    }
}

impl fmt::Display for Sm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ComputeCapability { major, minor } = self.compute_capability;
        write!(f, "{major}{minor}{}", self.suffix.letter())
    }
}

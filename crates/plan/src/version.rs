//! Versions of compilers and libraries.

use std::fmt;

use crate::Error;

/// A version as major, minor and patch numbers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32, pub u32, pub u32);

impl Version {
    /// Reads the numbers that `text` starts with, as in `7.88.1` or `8.5.0-DEV`.
    pub fn parse(program: &'static str, text: &str) -> Result<Self, Error> {
        let mut numbers = text.split(|c: char| !c.is_ascii_digit()).map_while(|n| n.parse().ok());
        match (numbers.next(), numbers.next()) {
            (Some(major), Some(minor)) => Ok(Self(major, minor, numbers.next().unwrap_or(0))),
            _ => Err(Error::UnreadableVersion { program, text: text.to_owned() }),
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.0, self.1, self.2)
    }
}

//! Names of models and of their files.

use std::fmt;

use crate::Error;

const DEFAULT_REVISION: &str = "main";

/// `hf:OWNER/NAME[/FILE][@REVISION]`. `FILE` may also be a folder of the repository.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModelId {
    /// `OWNER/NAME`.
    pub(crate) repository: String,
    /// Empty for the whole repository.
    pub(crate) path: String,
    pub(crate) revision: String,
}

impl ModelId {
    /// Gives `None` for text that does not start with `hf:`, such as a local path.
    pub fn parse(text: &str) -> Result<Option<Self>, Error> {
        let Some(name) = text.strip_prefix("hf:") else { return Ok(None) };
        let (name, revision) = name.rsplit_once('@').unwrap_or((name, DEFAULT_REVISION));
        let mut parts = name.trim_matches('/').splitn(3, '/');
        let owner = parts.next().unwrap_or_default();
        let name = parts.next().unwrap_or_default();
        let path = parts.next().unwrap_or_default();
        // The cache joins owner and name with "--".
        let valid = [owner, name].iter().all(|part| is_word(part) && !part.contains("--"))
            && (path.is_empty() || stays_inside(path))
            && stays_inside(revision);
        if !valid {
            return Err(Error::Name(text.into()));
        }
        let repository = format!("{owner}/{name}");
        Ok(Some(Self { repository, path: path.into(), revision: revision.into() }))
    }

    pub(crate) fn with_path(&self, path: &str) -> Self {
        Self { path: path.into(), ..self.clone() }
    }
}

impl fmt::Display for ModelId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "hf:{}", self.repository)?;
        if !self.path.is_empty() {
            write!(f, "/{}", self.path)?;
        }
        if self.revision != DEFAULT_REVISION {
            write!(f, "@{}", self.revision)?;
        }
        Ok(())
    }
}

/// Whether `text` is safe both as one file name and as one part of a URL.
pub(crate) fn is_word(text: &str) -> bool {
    text.len() <= 128
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        && stays_inside(text)
}

pub(crate) fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

pub(crate) fn is_commit(text: &str) -> bool {
    is_hex(text, 40)
}

/// Whether `path`, joined to a folder, names something inside it on every system. Windows drops a
/// name's final dots and spaces, and gives a meaning to `\` and `:`.
pub(crate) fn stays_inside(path: &str) -> bool {
    !path.contains(|letter: char| letter.is_control() || "\\:".contains(letter))
        && path.split('/').all(|part| !part.trim_end_matches(['.', ' ']).is_empty())
}

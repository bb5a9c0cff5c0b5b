//! Compiled programs on disk. An entry is named by a hash of all that went into it, and begins with
//! a hash of its content, because drivers may crash on a damaged binary.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::{env, fs, iter};

use sha2::{Digest, Sha256};

/// `ninfer/NAME` in the user's cache folder.
pub fn cache_folder(name: &str) -> Option<PathBuf> {
    let caches = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|it| it.is_absolute());
    Some(caches.or_else(|| Some(env::home_dir()?.join(".cache")))?.join("ninfer").join(name))
}

/// One entry, which need not exist.
pub struct CachedBinary {
    folder: PathBuf,
    name: String,
}

impl CachedBinary {
    /// The entry in `folder` for what these ingredients make. Its name begins with `unit`.
    pub fn new(folder: &Path, unit: &str, ingredients: &[&str]) -> Self {
        let hash = Sha256::digest(ingredients.join("\0"));
        let digits = hash[..16].iter().map(|byte| format!("{byte:02x}"));
        Self { folder: folder.into(), name: iter::once(format!("{unit}-")).chain(digits).collect() }
    }

    /// Its content, if it exists and is whole.
    pub fn read(&self) -> Option<Vec<u8>> {
        let bytes = fs::read(self.folder.join(&self.name)).ok()?;
        let (hash, binary) = bytes.split_at_checked(Sha256::output_size())?;
        (Sha256::digest(binary)[..] == *hash).then(|| binary.to_vec())
    }

    /// Another process sees the whole entry or none of it.
    pub fn write(&self, binary: &[u8]) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
        file.write_all(&Sha256::digest(binary))?;
        file.write_all(binary)?;
        file.persist(self.folder.join(&self.name))?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_intact_entry_of_the_same_ingredients_is_read() {
        let folder = tempfile::tempdir().unwrap();
        let entry =
            |driver| CachedBinary::new(&folder.path().join("new"), "rows", &["gpu", driver]);
        entry("1").write(b"binary").unwrap();
        assert_eq!(entry("1").read().unwrap(), b"binary");
        assert_eq!(entry("2").read(), None);

        let path = entry("1").folder.join(entry("1").name);
        let whole = fs::read(&path).unwrap();
        for length in [0, 10, whole.len() - 1] {
            fs::write(&path, &whole[..length]).unwrap();
            assert_eq!(entry("1").read(), None);
        }
    }
}

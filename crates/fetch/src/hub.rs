//! From a model's name to a path.

use std::ffi::OsString;
use std::path::PathBuf;

use crate::cache::Repository;
use crate::remote::{Listing, Remote};
use crate::select::FileSelection;
use crate::settings::HubSettings;
use crate::{Error, ModelId, Progress, download, select};

/// The Hugging Face hub, or a mirror of it, and the local cache.
pub struct Hub {
    settings: HubSettings,
}

impl Hub {
    /// Reads the environment variables that `huggingface_hub` does.
    pub fn from_env() -> Result<Self, Error> {
        Self::from_variables(|name| std::env::var_os(name))
    }

    /// The same, with the variables given by a function.
    pub fn from_variables(variable: impl Fn(&str) -> Option<OsString>) -> Result<Self, Error> {
        Ok(Self { settings: HubSettings::read(&variable)? })
    }

    /// The model's folder or file, if all of it is in the cache. Never uses the network.
    pub fn cached(&self, id: &ModelId) -> Option<PathBuf> {
        let repository = Repository::new(&self.settings, id);
        let listing = repository.listing(&id.revision)?;
        let selection = select::select(id, &listing.files).ok()?;
        let selection = FileSelection { vision: Vec::new(), ..selection };
        gather(id, &repository, &listing, &selection, &mut |_| Err(self.absent(id))).ok()
    }

    /// The model's folder or file, downloaded unless all of it is in the cache.
    pub fn open(&self, id: &ModelId, progress: &mut dyn FnMut(Progress)) -> Result<PathBuf, Error> {
        self.cached(id).map_or_else(|| self.pull(id, progress), Ok)
    }

    /// Like [`open`](Self::open), but first asks which commit the revision now is.
    pub fn pull(&self, id: &ModelId, progress: &mut dyn FnMut(Progress)) -> Result<PathBuf, Error> {
        if self.settings.offline.is_some() {
            return self.cached(id).ok_or_else(|| self.absent(id));
        }
        let repository = Repository::new(&self.settings, id);
        let mut remote = Remote::new(&self.settings)?;
        let listing = remote.list(id)?;
        let selection = select::select(id, &listing.files)?;
        let path = gather(id, &repository, &listing, &selection, &mut |name| {
            let file = remote.describe(id, &listing.commit, name)?;
            download::fetch(&mut remote, &repository, &listing.commit, &file, progress)?;
            repository.save_listing(&listing)
        })?;
        // Last, so that an update which is cut short leaves the old commit in use.
        repository.save_revision(&id.revision, &listing.commit)?;
        Ok(path)
    }

    fn absent(&self, id: &ModelId) -> Error {
        Error::Offline {
            model: id.to_string(),
            cache: self.settings.cache.clone(),
            variable: self.settings.offline.unwrap_or_default(),
        }
    }
}

/// Has `supply` bring each needed file that the snapshot lacks, and gives the path to open.
fn gather(
    id: &ModelId,
    repository: &Repository,
    listing: &Listing,
    selection: &FileSelection,
    supply: &mut dyn FnMut(&str) -> Result<(), Error>,
) -> Result<PathBuf, Error> {
    let Listing { commit, files } = listing;
    let mut complete = |names: &[String]| -> Result<(), Error> {
        for name in names {
            if !repository.has(commit, name) {
                supply(name)?;
            }
        }
        Ok(())
    };
    complete(&selection.vision)?;
    complete(&selection.files)?;
    if let Some(index) = &selection.index {
        let path = repository.path(commit, index);
        let text = std::fs::read(&path).map_err(Error::at(&path))?;
        complete(&select::shards(id, files, index, &text)?)?;
    }
    Ok(repository.path(commit, &selection.entry))
}

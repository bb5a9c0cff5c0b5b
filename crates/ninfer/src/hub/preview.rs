//! A model on the hub, opened from its headers alone.
//!
//! Its files are made at their full length in a temporary folder, with holes where the weights would
//! be. So the same code judges a model before its download and after.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use ninfer_fetch::{Candidate, Visit};
use ninfer_files::{folder_of, is_checkpoint};
use ninfer_generation::LoadError;
use ninfer_weights::{FileFault, Piece, outline};
use tempfile::TempDir;
use tracing::info;

/// How much of a model to look at.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Extent {
    /// The text model.
    Weights,
    /// Its tower and its MTP head too.
    Everything,
}

/// A model that can be opened, though perhaps not run.
pub(crate) struct ModelView {
    pub(crate) path: PathBuf,
    /// The folder that stands for a repository, and that repository's name.
    stand_in: Option<(PathBuf, String)>,
}

/// Why a model that was looked at cannot run.
#[derive(Debug)]
pub(super) struct Refusal {
    pub(super) kind: RefusalKind,
    message: String,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum RefusalKind {
    /// It needs this many bytes. A smaller quantisation may fit.
    Memory(u64),
    /// Another quantisation may be sound.
    File,
    /// Every quantisation would be refused.
    Model,
}

/// The headers could not be had, which says nothing about the model.
#[derive(Debug)]
pub(super) struct Unavailable(String);

/// What has been fetched of a model's files, by their names in the repository.
#[derive(Default)]
struct Outline(BTreeMap<String, SparseFile>);

#[derive(Default)]
struct SparseFile {
    length: u64,
    /// Pairs of an offset and the bytes there.
    pieces: Vec<(u64, Vec<u8>)>,
}

/// Shows `look` a model of the hub, without fetching any weight.
pub(super) fn examine<T>(
    visit: &mut Visit<'_>,
    model: &Candidate,
    extent: Extent,
    look: impl FnOnce(&ModelView) -> Result<T, LoadError>,
) -> Result<T> {
    info!("reading the headers of {}", model.id);
    let files = &model.files;
    let companions = files.vision.iter().chain(&files.drafting);
    let companions = companions.filter(|_| extent == Extent::Everything);
    let (settings, tensors): (Vec<_>, Vec<_>) = companions.partition(|it| it.ends_with(".json"));

    let mut found = Outline::default();
    for name in files.configs.iter().chain(settings) {
        let bytes = visit.read_small(name)?;
        found.0.insert(
            name.clone(),
            SparseFile { length: bytes.len() as u64, pieces: vec![(0, bytes)] },
        );
    }
    // The config alone refuses most, and there may be a hundred shards.
    if is_checkpoint(&files.entry) {
        let check = |view: &ModelView| Ok(ninfer_models::check_config(&view.path)?);
        found.show(model, folder_of(&files.entry), check)?;
    }
    let tensors: Vec<_> = files.weights.iter().chain(tensors).collect();
    for &name in &tensors {
        let length = visit.size(name)?;
        if length == 0 {
            return Err(Unavailable(format!("the hub gives no size for {name}")).into());
        }
        found.0.insert(name.clone(), SparseFile { length, pieces: Vec::new() });
    }
    for name in tensors {
        found.fetch_header(visit, name)?;
    }
    found.show(model, files.to_open(), look)
}

impl Outline {
    fn fetch_header(&mut self, visit: &mut Visit<'_>, name: &str) -> Result<()> {
        let (folder, file) = name.split_at(folder_of(name).len());
        let pieces = outline(file, &mut |file, range| {
            // A header may name any file, and any range.
            let name = format!("{folder}{file}");
            let length = self.0.get(&name).map_or(0, |file| file.length);
            visit.read(&name, range.start.min(length)..range.end.min(length))
        });
        let pieces = pieces.map_err(|error| match error {
            ninfer_fetch::Error::NoRanges { .. } => Unavailable(error.to_string()).into(),
            error => anyhow::Error::from(error),
        })?;
        for Piece { file, offset, bytes } in pieces {
            if let Some(file) = self.0.get_mut(&format!("{folder}{file}"))
                && offset.saturating_add(bytes.len() as u64) <= file.length
            {
                file.pieces.push((offset, bytes));
            }
        }
        Ok(())
    }

    /// The files are on disk only while `look` runs, and never while the network is waited for.
    fn show<T>(
        &self,
        model: &Candidate,
        to_open: &str,
        look: impl FnOnce(&ModelView) -> Result<T, LoadError>,
    ) -> Result<T> {
        let unavailable = |error: io::Error| {
            let folder = std::env::temp_dir();
            Unavailable(format!("the headers cannot be put in {} ({error})", folder.display()))
        };
        let temporary = TempDir::with_prefix("ninfer-").map_err(unavailable)?;
        // A checkpoint takes its name from folders like the cache's.
        let root = temporary.path().join(model.id.folder_name()).join("snapshots").join("headers");
        let path_of =
            |name: &str| name.split_terminator('/').fold(root.clone(), |it, to| it.join(to));
        for (name, file) in &self.0 {
            file.write(&path_of(name)).map_err(unavailable)?;
        }
        let stand_in = Some((root.clone(), format!("hf:{}", model.id.repository())));
        ModelView { path: path_of(to_open), stand_in }.judge(look)
    }
}

impl SparseFile {
    fn write(&self, path: &Path) -> io::Result<()> {
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        let mut file = File::create(path)?;
        #[cfg(windows)]
        allow_holes(&file);
        file.set_len(self.length)?;
        for (offset, bytes) in &self.pieces {
            file.seek(SeekFrom::Start(*offset))?;
            file.write_all(bytes)?;
        }
        Ok(())
    }
}

/// NTFS gives a file room for its whole length, unless it is marked as sparse.
#[cfg(windows)]
fn allow_holes(file: &File) {
    use std::os::windows::io::AsRawHandle;
    use std::ptr::{null, null_mut};

    use windows_sys::Win32::System::IO::DeviceIoControl;
    use windows_sys::Win32::System::Ioctl::FSCTL_SET_SPARSE;

    let handle = file.as_raw_handle();
    let mut returned = 0;
    // SAFETY: the handle is open, the request takes no buffers, and `returned` outlives the call.
    unsafe {
        DeviceIoControl(
            handle,
            FSCTL_SET_SPARSE,
            null(),
            0,
            null_mut(),
            0,
            &mut returned,
            null_mut(),
        );
    }
}

impl ModelView {
    pub(crate) fn local(path: PathBuf) -> Self {
        Self { path, stand_in: None }
    }

    /// A message about the model, with its files under their names on the hub.
    pub(crate) fn reword(&self, message: &str) -> String {
        match &self.stand_in {
            Some((folder, name)) => message.replace(&*folder.to_string_lossy(), name),
            None => message.into(),
        }
    }

    /// Makes a [`Refusal`] of what `look` finds wrong.
    pub(super) fn judge<T>(&self, look: impl FnOnce(&Self) -> Result<T, LoadError>) -> Result<T> {
        look(self).map_err(|error| {
            let message = self.reword(&error.to_string());
            let kind = match &error {
                LoadError::Model(ninfer_models::Error::File(file))
                    if self.stand_in.is_some() && matches!(file.cause, FileFault::Io(_)) =>
                {
                    return Unavailable(format!("the headers cannot be opened ({message})")).into();
                }
                LoadError::Model(ninfer_models::Error::File(_)) => RefusalKind::File,
                error => error.needed_bytes().map_or(RefusalKind::Model, RefusalKind::Memory),
            };
            Refusal { kind, message }.into()
        })
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl fmt::Display for Unavailable {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for Refusal {}

impl std::error::Error for Unavailable {}

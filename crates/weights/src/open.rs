//! From the path that a user gives to the model behind it.

use std::fs;
use std::path::{Path, PathBuf};

use crate::error::At;
use crate::file_names::{Numbered, folder_of};
use crate::signature::{Kind, identify};
use crate::{Blob, Cause, Checkpoint, Container, Error, Gguf, Tensors, checkpoint, container};

/// An opened model. Its headers have been checked, and its weights are mapped but not yet read.
#[derive(Clone, Debug)]
pub enum ModelFile {
    /// A Hugging Face folder.
    Checkpoint(Checkpoint),
    /// A GGUF file, whole or split.
    Gguf(Gguf),
    /// A `.ninfer` file, whole or split.
    Ninfer(Container),
}

impl ModelFile {
    /// The tensors, under the names that this kind of file gives them.
    pub fn tensors(&self) -> &Tensors {
        match self {
            Self::Checkpoint(checkpoint) => &checkpoint.tensors,
            Self::Gguf(gguf) => &gguf.tensors,
            Self::Ninfer(container) => &container.tensors,
        }
    }
}

/// Opens a model file, known by its content, or the one model in a folder.
pub fn open(path: impl AsRef<Path>) -> Result<ModelFile, Error> {
    let path = path.as_ref();
    if path.is_dir() {
        open_file(&find_model(path).at(path)?)
    } else if path.ends_with("config.json") && path.is_file() {
        open(folder_of(path))
    } else {
        open_file(path)
    }
}

fn open_file(path: &Path) -> Result<ModelFile, Error> {
    let file = Blob::map(path).at(path)?;
    if path.ends_with(checkpoint::INDEX) {
        return Checkpoint::open(path).map(ModelFile::Checkpoint);
    }
    match identify(&file).at(path)? {
        Kind::Safetensors => Checkpoint::open(path).map(ModelFile::Checkpoint),
        Kind::Gguf => Gguf::open(path, &file).map(ModelFile::Gguf),
        Kind::Container => Container::open(path, &file).map(ModelFile::Ninfer),
        Kind::ContainerPart => Err(Cause::Continuation(container::entry_of(path)).at(path)),
    }
}

fn find_model(folder: &Path) -> Result<PathBuf, Cause> {
    let mut standard =
        ["model.safetensors", checkpoint::INDEX].iter().map(|name| folder.join(name));
    if let Some(path) = standard.find(|path| path.exists()) {
        return Ok(path);
    }
    let (mut models, mut pickles) = (Vec::new(), false);
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        // Hidden files are other programs' notes, and a projector only accompanies a model.
        if name.starts_with('.') || name.contains("mmproj") {
            continue;
        }
        match name.rsplit('.').next() {
            Some("safetensors" | "gguf" | "ninfer") => {
                models
                    .push(Numbered::parse(&path).map_or_else(|| path.clone(), |name| name.part(1)));
            }
            Some("bin" | "pt" | "pth") => pickles = true,
            _ => {}
        }
    }
    models.sort();
    models.dedup();
    let problem = match &models[..] {
        [model] if model.exists() => return Ok(model.clone()),
        [model] => format!("the first part of its model, {}, is missing; download it", model.display()),
        [] if pickles => "this folder holds only pickled PyTorch weights, which are never opened; get the model as safetensors or GGUF".into(),
        [] => "this folder holds no .safetensors, .gguf or .ninfer file; give the folder that has the weights".into(),
        _ => {
            let names: Vec<_> = models.iter().take(8).filter_map(|path| path.file_name()).collect();
            format!("this folder holds {} models, such as {names:?}; name one of them", models.len())
        }
    };
    Err(Cause::NotAModel(problem))
}

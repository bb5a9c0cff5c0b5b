//! The kinds of file that a model comes from. Each yields a config and the same named weights.

mod checkpoint;
mod container;
mod gguf;
mod legacy;
mod shaped;
mod tower;

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use ninfer_chat::Resources;
use ninfer_weights::{Cause, Checkpoint, Container, Gguf, Matrix, ModelFile};
use serde_json::{Map, Value};

pub(crate) use self::container::holds_model;
use self::shaped::Shaped;
pub(crate) use self::tower::tower;
use crate::config::Config;
use crate::draft::Proposal;
use crate::families::Family;
use crate::parameter::{Slot, Weights};
use crate::synthetic::Synthetic;
use crate::{Error, Model, synthetic, vocabulary};

/// The files beside the weights that the tokenizer and the template are made from.
const RESOURCES: [&str; 8] = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "generation_config.json",
    "config.json",
];

/// Vectors are copied when a model is opened, and a container may bind one to every layer.
const VECTOR_VALUES: usize = 1 << 24;

/// Where a model's tokenizer and template are to be had.
pub(crate) enum Origin {
    Checkpoint(Checkpoint),
    Gguf(Gguf),
    Container(Container),
    Synthetic(Synthetic),
}

/// What a source makes of its file.
struct Contents {
    name: String,
    family: &'static Family,
    config: Config,
    weights: Weights,
}

pub(crate) fn open(path: &Path, file: ModelFile) -> Result<Model, Error> {
    let (Contents { name, family, config, weights }, origin) = match file {
        ModelFile::Checkpoint(file) => (checkpoint::read(&file)?, Origin::Checkpoint(file)),
        ModelFile::Gguf(file) => (gguf::read(&file)?, Origin::Gguf(file)),
        ModelFile::Ninfer(file) => (container::read(&file)?, Origin::Container(file)),
    };
    Ok(Model {
        name,
        path: path.to_owned(),
        family,
        config,
        weights,
        origin,
        tokens: OnceLock::new(),
    })
}

impl Origin {
    pub(crate) fn resources(&self) -> Result<Resources, Error> {
        match self {
            Self::Checkpoint(file) => checkpoint::resources(&file.folder),
            Self::Gguf(file) => gguf::resources(file),
            Self::Container(file) => Ok(container::resources(file)),
            Self::Synthetic(model) => Ok(model.resources()),
        }
    }

    /// One more than the tokenizer's highest id, if there is a tokenizer.
    pub(crate) fn token_count(&self) -> Result<Option<usize>, Error> {
        match self {
            Self::Checkpoint(file) => vocabulary::count(&file.folder, &self.resources()?),
            Self::Gguf(file) => Ok(gguf::token_count(file)),
            Self::Container(file) => vocabulary::count(file.tensors.path(), &self.resources()?),
            Self::Synthetic(model) => Ok(Some(model.tokens)),
        }
    }

    pub(crate) fn has_draft(&self, config: &Config) -> bool {
        match self {
            Self::Checkpoint(file) => checkpoint::draft_prefix(&file.tensors).is_some(),
            Self::Gguf(file) => gguf::has_draft(file, config),
            Self::Container(file) => container::has_draft(file),
            Self::Synthetic(_) => true,
        }
    }

    /// The drafting head, which the file must have.
    pub(crate) fn draft(&self, family: &Family, config: &Config) -> Result<Weights, Error> {
        match self {
            Self::Checkpoint(file) => checkpoint::draft(&file.tensors, config),
            Self::Gguf(file) => gguf::draft(file, family, config),
            Self::Container(file) => container::weights(file, config, config.draft_slots()),
            Self::Synthetic(_) => Ok(synthetic::weights(config.draft_slots())),
        }
    }

    /// The file's own reduced head, whose ids must be among `tokens`.
    pub(crate) fn proposal(
        &self,
        config: &Config,
        tokens: usize,
    ) -> Result<Option<Proposal>, Error> {
        match self {
            Self::Container(file) => container::proposal(file, config, tokens),
            _ => Ok(None),
        }
    }

    /// The files that weights are read from.
    pub(crate) fn files(&self) -> &[PathBuf] {
        match self {
            Self::Checkpoint(file) => file.tensors.files(),
            Self::Gguf(file) => file.tensors.files(),
            Self::Container(file) => file.tensors.files(),
            Self::Synthetic(_) => &[],
        }
    }
}

/// Asks `find` for the weight of every slot.
fn collect(
    shaped: &Shaped<'_>,
    slots: Vec<Slot>,
    find: impl Fn(Slot) -> Result<Matrix, Error>,
) -> Result<Weights, Error> {
    let (mut weights, mut vector_values) = (Weights::new(), 0);
    for slot in slots {
        match find(slot) {
            Ok(matrix) => drop(weights.insert(slot.parameter, matrix)),
            Err(Error::File(ninfer_weights::Error { cause: Cause::MissingTensor(_), .. }))
                if slot.parameter.is_optional() => {}
            Err(error) => return Err(error),
        }
        vector_values += if slot.parameter.is_packed() { 0 } else { slot.rows * slot.cols };
        if vector_values > VECTOR_VALUES {
            let reason = format!("its norms and biases pass the limit of {VECTOR_VALUES} values");
            return Err(shaped.error(reason));
        }
    }
    Ok(weights)
}

/// A file's name without its extension, and without the number of a first part.
fn stem(path: &Path) -> String {
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    stem.rsplit_once("-00001-of-").map_or(&*stem, |(before, _)| before).to_owned()
}

/// The JSON object in a file that `path` names.
pub(crate) fn json_object(path: &Path, bytes: &[u8]) -> Result<Value, Error> {
    let object = serde_json::from_slice::<Map<String, Value>>(without_bom(bytes));
    object.map(Value::from).map_err(|error| {
        let (line, column) = (error.line(), error.column());
        let reason = format!("it is not a JSON object (line {line}, column {column}); correct it, or get the model again");
        Error::model(path, reason)
    })
}

pub(crate) fn without_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}

//! An opened model.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use ninfer_chat::Resources;
use ninfer_program::Program;
use ninfer_weights::Format;

use crate::config::Config;
use crate::families::Family;
use crate::parameter::{Slot, Weights};
use crate::sources::{self, Origin};
use crate::{Error, Presets, convert, lower, recipe, synthetic};

/// A model whose config has been checked against its tensors. No matrix has been read yet.
pub struct Model {
    pub(crate) name: String,
    /// What to name in messages.
    pub(crate) path: PathBuf,
    pub(crate) family: &'static Family,
    pub(crate) config: Config,
    pub(crate) weights: Weights,
    pub(crate) origin: Origin,
    /// The number of real tokens, once the tokenizer has been asked.
    pub(crate) tokens: OnceLock<usize>,
}

impl Model {
    /// Opens a Hugging Face folder, a GGUF or `.ninfer` file, or a name such as `synthetic:tiny`.
    pub fn open(path: &Path) -> Result<Self, Error> {
        match synthetic::name_in(path) {
            Some(name) => synthetic::open(path, name),
            None => sources::open(path, ninfer_weights::open(path)?),
        }
    }

    /// The id under which the model is served.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// `llama`, `qwen3`, `qwen3-moe`, `qwen3.5` or `qwen3.5-moe`.
    pub fn architecture(&self) -> &str {
        self.family.name
    }

    /// The longest context that the model was made for.
    pub fn max_positions(&self) -> usize {
        self.config.rotation.reach(self.config.max_positions)
    }

    /// The family's recommended sampling settings, if it has any.
    pub fn presets(&self) -> Option<Presets> {
        self.family.presets
    }

    /// The tokenizer, the chat template and their companions.
    pub fn resources(&self) -> Result<Resources, Error> {
        self.origin.resources()
    }

    /// The model as ops. Matrices are read and quantised only when a back end loads them.
    /// `context` matters only to dynamic RoPE scaling, which is set for that many positions.
    pub fn program(
        &self,
        quantize: Option<Format>,
        context: Option<usize>,
    ) -> Result<Program, Error> {
        let mut weights = self.weights.clone();
        for (slot, format) in self.formats(quantize)? {
            let matrix = match self.origin {
                Origin::Synthetic(_) => synthetic::matrix(slot, format),
                _ => weights[&slot.parameter].quantize(format),
            };
            weights.insert(slot.parameter, matrix);
        }
        let program = lower::lower(&self.config, &weights, self.tokens()?, context);
        program.map_err(|error| Error::model(&self.path, error))
    }

    /// Writes the text model as a version 3 `.ninfer` file. `progress` receives the bytes that are
    /// done and their total.
    pub fn convert(
        &self,
        out: &Path,
        quantize: Option<Format>,
        progress: &(dyn Fn(u64, u64) + Sync),
    ) -> Result<(), Error> {
        convert::convert(self, out, quantize, progress)
    }

    /// The matrices that `quantize` changes, with their new formats.
    pub(crate) fn formats(&self, quantize: Option<Format>) -> Result<Vec<(Slot, Format)>, Error> {
        let Some(target) = quantize else { return Ok(Vec::new()) };
        if !Format::TARGETS.contains(&target) {
            return Err(Error::Target(target));
        }
        let choose = |slot: Slot| {
            let stored = self.weights[&slot.parameter].format();
            (slot, recipe::format(&self.config, slot.parameter, slot.cols, stored, target))
        };
        let slots = self.config.slots().into_iter();
        Ok(slots.filter(|slot| slot.parameter.is_packed()).map(choose).collect())
    }

    /// Rows of the head past the tokenizer's last id are padding, and must never be sampled.
    fn tokens(&self) -> Result<usize, Error> {
        if let Some(&tokens) = self.tokens.get() {
            return Ok(tokens);
        }
        let rows = self.config.vocab;
        let tokens = self.origin.token_count()?.map_or(rows, |count| count.min(rows));
        Ok(*self.tokens.get_or_init(|| tokens))
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} ({})", self.name, self.family.name)
    }
}

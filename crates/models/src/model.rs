//! An opened model.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use ninfer_chat::Resources;
use ninfer_program::Program;
use ninfer_weights::Format;

use crate::config::Config;
use crate::draft::Proposal;
use crate::families::Family;
use crate::parameter::{Slot, Weights};
use crate::sources::{self, Origin};
use crate::tower::Parts;
use crate::{DraftHead, Error, Presets, Tower, convert, lower, recipe, synthetic};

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

/// What a text model's program is to have.
#[derive(Clone, Copy, Debug, Default)]
pub struct ProgramOptions {
    /// The format of most matrices, where it is not to be the file's.
    pub quantize: Option<Format>,
    /// Matters only to dynamic RoPE scaling, which is set for this many positions.
    pub context: Option<usize>,
    /// Whether a tower's rows can stand in for tokens.
    pub pictures: bool,
    /// Adds the draft pass.
    pub draft: Option<DraftHead>,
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

    /// The text model alone, as ops. See [`ProgramOptions`] for the arguments.
    pub fn program(
        &self,
        quantize: Option<Format>,
        context: Option<usize>,
    ) -> Result<Program, Error> {
        self.program_with(&ProgramOptions { quantize, context, ..ProgramOptions::default() })
    }

    /// The model as ops. Matrices are read and quantised only when a back end loads them.
    pub fn program_with(&self, options: &ProgramOptions) -> Result<Program, Error> {
        let mut weights = self.weights.clone();
        if options.draft.is_some() {
            let absent =
                "it has no drafting (MTP) head; use `--spec ngram`, or a file that has one";
            weights.extend(self.draft_weights()?.ok_or_else(|| Error::model(&self.path, absent))?);
        }
        for (slot, format) in self.formats(&weights, options.quantize)? {
            let matrix = match self.origin {
                Origin::Synthetic(_) => synthetic::matrix(slot, format),
                _ => weights[&slot.parameter].quantize(format),
            };
            weights.insert(slot.parameter, matrix);
        }
        let is_reduced = options.draft == Some(DraftHead::Reduced);
        let proposal = is_reduced.then(|| self.proposal()).transpose()?;
        let program = lower::lower(&self.config, &weights, proposal, self.tokens()?, options);
        program.map_err(|error| Error::model(&self.path, error))
    }

    /// Whether the file has a head that [`ProgramOptions::draft`] can ask for.
    pub fn has_draft_head(&self) -> bool {
        self.family.drafts && self.origin.has_draft(&self.config)
    }

    /// The vision tower, if there is one. `projector` names a llama.cpp `mmproj` file to take it
    /// from; without it, a GGUF's is looked for beside the model. No matrix is read but the small
    /// ones at the tower's input.
    pub fn tower(&self, projector: Option<&Path>) -> Result<Option<Tower>, Error> {
        self.tower_parts(projector)?.map(Tower::new).transpose()
    }

    /// Writes the model, with any drafting head and tower, as a version 3 `.ninfer` file. `progress` receives the bytes that are
    /// done and their total.
    pub fn convert(
        &self,
        out: &Path,
        quantize: Option<Format>,
        progress: &(dyn Fn(u64, u64) + Sync),
    ) -> Result<(), Error> {
        convert::convert(self, out, quantize, progress)
    }

    /// Those of `weights` that `quantize` changes, with their new formats.
    pub(crate) fn formats(
        &self,
        weights: &Weights,
        quantize: Option<Format>,
    ) -> Result<Vec<(Slot, Format)>, Error> {
        let Some(target) = recipe::target(quantize)? else { return Ok(Vec::new()) };
        let choose = |slot: Slot| {
            let stored = weights.get(&slot.parameter)?.format();
            Some((slot, recipe::format(&self.config, slot.parameter, slot.cols, stored, target)))
        };
        let slots = self.config.slots().into_iter().chain(self.config.draft_slots());
        Ok(slots.filter(|slot| slot.parameter.is_packed()).filter_map(choose).collect())
    }

    /// The head and the tower are checked only when they are wanted, so that a fault in one does
    /// not keep the text model from running.
    pub(crate) fn draft_weights(&self) -> Result<Option<Weights>, Error> {
        self.has_draft_head().then(|| self.origin.draft(self.family, &self.config)).transpose()
    }

    pub(crate) fn tower_parts(&self, projector: Option<&Path>) -> Result<Option<Parts>, Error> {
        sources::tower(self, projector)
    }

    fn proposal(&self) -> Result<Proposal, Error> {
        let tokens = self.tokens()?;
        let stored = self.origin.proposal(&self.config, tokens)?;
        Ok(stored.unwrap_or_else(|| Proposal::derive(&self.weights[&self.config.head()], tokens)))
    }

    /// Rows of the head past the tokenizer's last id are padding, and must never be sampled.
    pub(crate) fn tokens(&self) -> Result<usize, Error> {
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

//! What every source of models provides.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use ninfer_chat::Resources;

use crate::Error;
use crate::decoder::Decoder;
use crate::draft::Proposal;
use crate::towers::{TowerFamily, TowerModel};
use crate::weight::{Weight, WeightSource};

/// The files beside the weights that the tokenizer and the template are made from.
pub(super) const RESOURCES: [&str; 8] = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "generation_config.json",
    "config.json",
];

/// A source, with the model that it says it holds.
pub(crate) struct OpenedSource {
    /// The id under which the model is served.
    pub(crate) name: String,
    pub(crate) decoder: Decoder,
    pub(crate) source: Arc<dyn ModelSource>,
}

/// A model's weights, and all that comes with them.
pub(crate) trait ModelSource: WeightSource {
    /// The files that weights are read from.
    fn files(&self) -> &[PathBuf];

    /// The tokenizer, the chat template and their companions.
    fn resources(&self) -> Result<Resources, Error>;

    /// One more than the tokenizer's highest id, if there is a tokenizer.
    fn token_count(&self) -> Result<Option<usize>, Error>;

    /// Refuses a tensor that is not among the text model's `weights` and would change its results.
    fn check_unused(&self, _weights: &[Weight]) -> Result<(), Error> {
        Ok(())
    }

    /// The file's own reduced head for drafts, whose ids must be below `token_count`.
    fn proposal(&self, _token_count: usize) -> Result<Option<Proposal>, Error> {
        Ok(None)
    }

    /// The vision encoder that goes with `decoder`, if the source has one.
    fn encoder(
        self: Arc<Self>,
        family: &'static TowerFamily,
        decoder: &Decoder,
    ) -> Result<Option<TowerModel>, Error>;
}

/// A file's name without its extension, and without the number of a first part.
pub(super) fn stem(path: &Path) -> String {
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    stem.rsplit_once("-00001-of-").map_or(&*stem, |(before, _)| before).to_owned()
}

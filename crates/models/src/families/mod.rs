//! The families that can be run. Each says how its config differs from a plain decoder's.

mod llama;
mod qwen3;
mod qwen35;

use crate::Error;
use crate::config::{Config, Fields};
use crate::error::quoted;
use crate::tower::Kind;

const FAMILIES: [&Family; 5] =
    [&llama::LLAMA, &qwen3::DENSE, &qwen3::MOE, &qwen35::DENSE, &qwen35::MOE];

#[derive(Debug)]
pub(crate) struct Family {
    /// What users see.
    pub(crate) name: &'static str,
    /// The text-only class in `transformers`.
    pub(crate) class: &'static str,
    /// Every `model_type` that means this family, the text-only one first.
    pub(crate) model_types: &'static [&'static str],
    /// GGUF's `general.architecture`.
    pub(crate) gguf: &'static str,
    /// Whether GGUF stores the two rows of each rotated pair next to each other.
    pub(crate) gguf_pairs_adjacent: bool,
    /// Whether its files may have a drafting (MTP) head.
    pub(crate) drafts: bool,
    /// The vision tower that goes with it.
    pub(crate) tower: Option<Kind>,
    pub(crate) presets: Option<Presets>,
    pub(crate) read: fn(Fields<'_>) -> Result<Config, Error>,
}

/// The sampling settings that a family's authors recommend.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Presets {
    /// For a reply that opens with reasoning.
    pub thinking: Preset,
    /// The same for code, where the authors give another.
    pub thinking_for_code: Option<Preset>,
    /// For any other reply.
    pub direct: Preset,
}

/// One set of sampling settings. It has no penalty, since those harm code, tool calls and quotations,
/// which must repeat themselves.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Preset {
    /// Divides the logits.
    pub temperature: f32,
    /// The share of probability that is kept.
    pub top_p: f32,
    /// The number of candidates that are kept.
    pub top_k: usize,
}

impl Family {
    /// The family and shape of the text model in a Hugging Face config.
    pub(crate) fn read_config(whole: Fields<'_>) -> Result<(&'static Self, Config), Error> {
        let Some(model_type) = whole.text("model_type")? else {
            return Err(whole.wrong("model_type", "the name of an architecture"));
        };
        let family = FAMILIES.into_iter().find(|family| family.model_types.contains(&model_type));
        let family = family.ok_or_else(|| whole.error(unknown(model_type)))?;
        let mut config = (family.read)(whole.object("text_config")?.unwrap_or(whole))?;
        config.tied |= whole.flag_or("tie_word_embeddings", false)?;
        Ok((family, config))
    }

    /// The family of a GGUF file, or why there is none.
    pub(crate) fn of_gguf(architecture: &str) -> Result<&'static Self, String> {
        let family = FAMILIES.into_iter().find(|family| family.gguf == architecture);
        family.ok_or_else(|| unknown(architecture))
    }
}

fn unknown(architecture: &str) -> String {
    let known = FAMILIES.map(|family| family.name).join(", ");
    format!(
        "the architecture {} is not supported; choose a model of one of these: {known}",
        quoted(architecture)
    )
}

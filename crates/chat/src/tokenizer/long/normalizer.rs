//! A tokenizer's normalizer, on plain strings.

use std::borrow::Cow;

use tokenizers::normalizers::NormalizerWrapper;
use tokenizers::{NormalizedString, Normalizer as _, Result};
use unicode_normalization_alignments::{IsNormalized, UnicodeNormalization, is_nfc_quick};

use super::check_whole;

pub(super) struct Normalizer(Vec<Step>);

enum Step {
    Nfc,
    Prepend(String),
    Replace { from: String, to: String },
    Library(NormalizerWrapper),
}

impl Normalizer {
    pub(super) fn new(library: Option<&NormalizerWrapper>) -> Self {
        Self(library.map(steps).unwrap_or_default())
    }

    pub(super) fn apply<'a>(&self, text: &'a str) -> Result<Cow<'a, str>> {
        let mut text = Cow::from(text);
        for step in &self.0 {
            text = Cow::Owned(match step {
                _ if text.is_empty() => break,
                Step::Nfc if is_nfc_quick(text.chars()) == IsNormalized::Yes => continue,
                Step::Nfc => text.nfc().map(|(letter, _)| letter).collect(),
                Step::Prepend(prefix) => format!("{prefix}{text}"),
                Step::Replace { from, to } => text.replace(from, to),
                Step::Library(normalizer) => {
                    check_whole(&text, "normalizer")?;
                    let mut normalized = NormalizedString::from(&*text);
                    normalizer.normalize(&mut normalized)?;
                    normalized.get().into()
                }
            });
        }
        Ok(text)
    }
}

fn steps(library: &NormalizerWrapper) -> Vec<Step> {
    let step = match library {
        NormalizerWrapper::Sequence(all) => return all.as_ref().iter().flat_map(steps).collect(),
        NormalizerWrapper::NFC(_) => Step::Nfc,
        NormalizerWrapper::Prepend(prepend) => Step::Prepend(prepend.prepend.clone()),
        // A replacement shows its pattern only when serialised.
        NormalizerWrapper::Replace(replace) => {
            match serde_json::json!(replace)["pattern"]["String"].as_str() {
                Some(from) => Step::Replace { from: from.into(), to: replace.content.clone() },
                None => Step::Library(library.clone()),
            }
        }
        _ => Step::Library(library.clone()),
    };
    vec![step]
}

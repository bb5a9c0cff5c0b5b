//! A tokenizer's normalizer, on plain strings.

use std::borrow::Cow;

use tokenizers::normalizers::NormalizerWrapper;
use tokenizers::{NormalizedString, Normalizer as _, Result};
use unicode_normalization_alignments::{IsNormalized, UnicodeNormalization, is_nfc_quick};

use super::limit::check_library_input;

pub(super) struct Normalizer(Vec<NormalizerStep>);

enum NormalizerStep {
    Nfc,
    Prepend(String),
    Replace {
        from: String,
        to: String,
    },
    /// Any other step, which the library runs.
    Library(NormalizerWrapper),
}

impl Normalizer {
    pub(super) fn new(library: Option<&NormalizerWrapper>) -> Self {
        Self(library.map(steps).unwrap_or_default())
    }

    pub(super) fn apply<'a>(&self, text: &'a str) -> Result<Cow<'a, str>> {
        let mut text = Cow::from(text);
        for step in &self.0 {
            if text.is_empty() {
                break;
            }
            text = Cow::Owned(match step {
                NormalizerStep::Nfc if is_nfc_quick(text.chars()) == IsNormalized::Yes => continue,
                NormalizerStep::Nfc => text.nfc().map(|(character, _)| character).collect(),
                NormalizerStep::Prepend(prefix) => format!("{prefix}{text}"),
                NormalizerStep::Replace { from, to } => text.replace(from, to),
                NormalizerStep::Library(normalizer) => {
                    check_library_input(&text, "normalizer")?;
                    let mut normalized = NormalizedString::from(&*text);
                    normalizer.normalize(&mut normalized)?;
                    normalized.get().into()
                }
            });
        }
        Ok(text)
    }
}

fn steps(library: &NormalizerWrapper) -> Vec<NormalizerStep> {
    let step = match library {
        NormalizerWrapper::Sequence(all) => return all.as_ref().iter().flat_map(steps).collect(),
        NormalizerWrapper::NFC(_) => NormalizerStep::Nfc,
        NormalizerWrapper::Prepend(prepend) => NormalizerStep::Prepend(prepend.prepend.clone()),
        // A replacement shows its pattern only when serialised.
        NormalizerWrapper::Replace(replace) => {
            match serde_json::json!(replace)["pattern"]["String"].as_str() {
                Some(from) => {
                    NormalizerStep::Replace { from: from.into(), to: replace.content.clone() }
                }
                None => NormalizerStep::Library(library.clone()),
            }
        }
        _ => NormalizerStep::Library(library.clone()),
    };
    vec![step]
}

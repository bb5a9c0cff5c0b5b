//! Counts a tokenizer's ids, in a small share of the time that building it takes.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use ninfer_chat::Resources;
use serde::Deserialize;
use serde::de::{DeserializeOwned, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use crate::Error;
use crate::json::without_bom;

/// One more than the highest id, or `None` if there is no tokenizer. `path` is for messages.
pub(super) fn count(path: &Path, resources: &Resources) -> Result<Option<usize>, Error> {
    let Some(tokenizer) = parse::<TokenizerJson>(path, resources, "tokenizer.json")? else {
        return Ok(None);
    };
    let config = parse::<TokenizerConfigJson>(path, resources, "tokenizer_config.json")?;
    let listed = config.and_then(|config| config.added_tokens_decoder).unwrap_or_default();
    let added = tokenizer.added_tokens.iter().map(|token| token.id).chain(listed.into_keys());
    let count = added.map(|id| id.saturating_add(1)).fold(tokenizer.model.vocab.0, usize::max);
    Ok(Some(count))
}

fn parse<T: DeserializeOwned>(
    path: &Path,
    resources: &Resources,
    file: &str,
) -> Result<Option<T>, Error> {
    let parsed = resources.get(file).map(|bytes| serde_json::from_slice(without_bom(bytes)));
    parsed.transpose().map_err(|error| {
        let error: String = error.to_string().chars().take(200).collect();
        Error::model(path, format!("its {file} is damaged: {error}; get the model again"))
    })
}

#[derive(Deserialize)]
struct TokenizerJson {
    #[serde(default)]
    added_tokens: Vec<AddedTokenJson>,
    model: TokenizerModelJson,
}

#[derive(Deserialize)]
struct AddedTokenJson {
    id: usize,
}

#[derive(Deserialize)]
struct TokenizerModelJson {
    vocab: IdCount,
}

#[derive(Deserialize)]
struct TokenizerConfigJson {
    added_tokens_decoder: Option<BTreeMap<usize, IgnoredAny>>,
}

/// The ids in a vocabulary: a map from token to id or, for Unigram, a list.
struct IdCount(usize);

impl<'de> Deserialize<'de> for IdCount {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self(0))
    }
}

impl<'de> Visitor<'de> for IdCount {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a vocabulary")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some((IgnoredAny, id)) = entries.next_entry::<_, usize>()? {
            self.0 = self.0.max(id.saturating_add(1));
        }
        Ok(self)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while entries.next_element::<IgnoredAny>()?.is_some() {
            self.0 += 1;
        }
        Ok(self)
    }
}

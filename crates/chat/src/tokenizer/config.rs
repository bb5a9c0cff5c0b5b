//! What the files beside `tokenizer.json` add to it.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use tokenizers::AddedToken;

use super::sampling::SamplingDefaults;
use crate::resources::{TOKENIZER_CONFIG, json_object};
use crate::{Error, Resources};

/// The JSON of each file. One that is absent is an empty object.
pub(super) struct ConfigFiles {
    tokenizer: Value,
    special_tokens: Value,
    generation: Value,
    model: Value,
}

impl ConfigFiles {
    pub(super) fn read(resources: &Resources) -> Result<Self, Error> {
        Ok(Self {
            tokenizer: json_object(resources, TOKENIZER_CONFIG)?,
            special_tokens: json_object(resources, "special_tokens_map.json")?,
            generation: json_object(resources, "generation_config.json")?,
            model: json_object(resources, "config.json")?,
        })
    }

    /// `bos_token` and its like. As in transformers, `special_tokens_map.json` has the last word
    /// only in the old layout, which has no `added_tokens_decoder`.
    pub(super) fn named_tokens(&self) -> BTreeMap<String, String> {
        let extra = &self.tokenizer["extra_special_tokens"];
        let mut sources = [&self.special_tokens, extra, &self.tokenizer];
        if self.tokenizer.get("added_tokens_decoder").is_none() {
            sources.reverse();
        }
        // Of two entries for one name, the later wins.
        sources
            .into_iter()
            .filter_map(Value::as_object)
            .flatten()
            .filter(|(name, _)| name.ends_with("_token"))
            .filter_map(|(name, token)| Some((name.clone(), spelling(token)?.to_owned())))
            .collect()
    }

    /// Adds the tokens that `tokenizer.json` lacks, and marks as special those that only the other
    /// files call so.
    pub(super) fn add_tokens(&self, tokenizer: &mut tokenizers::Tokenizer) -> Result<(), Error> {
        let damaged = |reason| Error::resource(TOKENIZER_CONFIG, reason);
        let mut listed = BTreeMap::new();
        for (id, token) in self.tokenizer["added_tokens_decoder"].as_object().into_iter().flatten()
        {
            let (Ok(id), Some(content)) = (id.parse::<u32>(), spelling(token)) else {
                return Err(damaged(format!("added token {id:?} is malformed")));
            };
            // Where the two files disagree, tokenizer.json is the one that the model was run with.
            let known = tokenizer.token_to_id(content);
            if known == Some(id) || (known.is_none() && tokenizer.id_to_token(id).is_none()) {
                listed.insert(id, added_token(content, token));
            }
        }
        tokenizer.add_tokens(listed.values().cloned()).map_err(|e| damaged(e.to_string()))?;
        if let Some((id, _)) = listed.iter().find(|(id, _)| tokenizer.id_to_token(**id).is_none()) {
            return Err(damaged(format!("no token has the id just below added token {id}")));
        }

        let lists = ["additional_special_tokens", "extra_special_tokens"];
        let unnamed = lists.iter().filter_map(|key| self.tokenizer[key].as_array()).flatten();
        let named = self.named_tokens();
        let added = tokenizer.get_added_vocabulary().get_vocab();
        let special: Vec<_> = named
            .values()
            .map(String::as_str)
            .chain(unnamed.filter_map(spelling))
            .filter(|token| !added.contains_key(*token) && tokenizer.token_to_id(token).is_some())
            .map(|token| AddedToken::from(token, true))
            .collect();
        tokenizer.add_tokens(special).map_err(|e| damaged(e.to_string()))?;
        Ok(())
    }

    /// Every end token that any file names: fine-tunes often update only one of the files.
    pub(super) fn stop_ids(
        &self,
        tokenizer: &tokenizers::Tokenizer,
        token_count: usize,
    ) -> Vec<u32> {
        let sections = [&self.generation, &self.model, &self.model["text_config"]];
        let listed = sections
            .into_iter()
            .map(|section| &section["eos_token_id"])
            .flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice))
            .filter_map(|id| u32::try_from(id.as_u64()?).ok());
        let named = self.named_tokens().get("eos_token").and_then(|eos| tokenizer.token_to_id(eos));
        let ids: BTreeSet<_> =
            listed.chain(named).filter(|&id| (id as usize) < token_count).collect();
        ids.into_iter().collect()
    }

    pub(super) fn sampling_defaults(&self) -> SamplingDefaults {
        SamplingDefaults::read(&self.generation)
    }
}

/// A token is saved as its text, or as an object that also has its flags.
fn spelling(token: &Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}

fn added_token(content: &str, flags: &Value) -> AddedToken {
    let special = flags["special"] == true;
    AddedToken::from(content, special)
        .single_word(flags["single_word"] == true)
        .lstrip(flags["lstrip"] == true)
        .rstrip(flags["rstrip"] == true)
        .normalized(flags["normalized"].as_bool().unwrap_or(!special))
}

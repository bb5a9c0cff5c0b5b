//! Members of other servers that would change the output, and that this one lacks.
//!
//! Clients send whole panels of settings, so each passes at the value that turns it off. Members that
//! only tune one of these, such as `dry_base`, need no row.

use serde_json::Value;

use super::field::Field;
use crate::error::Result;

/// The values that turn a member off.
#[derive(Clone, Copy)]
enum Off {
    /// Zero, false, or anything empty.
    Nothing,
    /// One, or true.
    One,
    /// This number or any lower.
    UpTo(f64),
    /// llama.cpp's usual order of stages.
    UsualStages,
    /// Any of these words.
    Words(&'static [&'static str]),
}

const MEMBERS: [(&[&str], &str, Off); 32] = [
    (&["typical_p", "typ_p", "typical"], "typical sampling", Off::One),
    (&["tfs_z", "tfs"], "tail-free sampling", Off::One),
    (&["top_a"], "top-a sampling", Off::Nothing),
    (&["epsilon_cutoff", "eta_cutoff"], "sampling with a cut-off", Off::Nothing),
    (&["encoder_repetition_penalty"], "a bonus for the prompt's tokens", Off::One),
    (&["guidance_scale"], "classifier-free guidance", Off::One),
    (&["generation_prompt"], "another opening of the reply", Off::Nothing),
    (&["parse_tool_calls"], "leaving calls unparsed", Off::One),
    (&["top_n_sigma"], "top-n-sigma sampling", Off::UpTo(0.0)),
    (&["dynatemp_range", "smoothing_factor"], "a dynamic temperature", Off::Nothing),
    (&["mirostat", "mirostat_mode"], "Mirostat", Off::Nothing),
    (&["xtc_probability"], "XTC sampling", Off::Nothing),
    (&["dry_multiplier"], "the DRY penalty", Off::Nothing),
    (&["adaptive_target"], "adaptive sampling", Off::UpTo(-f64::MIN_POSITIVE)),
    (&["min_keep"], "a least number of candidates", Off::UpTo(1.0)),
    (&["samplers"], "another order of sampling stages", Off::UsualStages),
    (&["use_beam_search"], "beam search", Off::Nothing),
    (&["num_beams", "length_penalty"], "beam search", Off::One),
    (&["no_repeat_ngram_size", "repetition_detection"], "a ban on repeated text", Off::Nothing),
    (
        &["bad_words", "banned_tokens", "banned_strings", "allowed_token_ids"],
        "a list of permitted or banned words",
        Off::Nothing,
    ),
    (&["logits_processors", "lora"], "changing the model", Off::Nothing),
    (&["n_indent"], "stopping by indentation", Off::Nothing),
    (&["t_max_predict_ms"], "a time limit", Off::UpTo(0.0)),
    (&["truncate_prompt_tokens"], "truncating the prompt", Off::Nothing),
    (&["chat_template", "documents"], "another form of prompt", Off::Nothing),
    (&["mm_processor_kwargs", "media_io_kwargs"], "a setting for media", Off::Nothing),
    (&["prompt_embeds"], "a prompt of embeddings", Off::Nothing),
    (
        &["n_probs", "post_sampling_probs", "logprob_token_ids"],
        "this form of log-probabilities",
        Off::Nothing,
    ),
    (&["prompt_logprobs"], "scoring a prompt other than by `echo`", Off::Words(&[])),
    (&["return_token_ids", "return_tokens_as_token_ids"], "output as token ids", Off::Nothing),
    (&["reasoning_format"], "reasoning within the content", Off::Words(&["auto", "deepseek"])),
    (&["moderation"], "moderation", Off::Nothing),
];

/// The stages among llama.cpp's that are implemented here. The others are off, or refused above.
const STAGES: [&str; 4] = ["top_k", "top_p", "min_p", "temperature"];

pub(super) fn refuse(body: &Field<'_>) -> Result<()> {
    for (names, feature, off) in MEMBERS {
        for name in names {
            body.get(name).lacks(feature, |value| off.holds(value))?;
        }
    }
    Ok(())
}

impl Off {
    fn holds(self, value: &Value) -> bool {
        match (self, value) {
            (Self::Nothing, Value::Array(items)) => items.is_empty(),
            (Self::Nothing, Value::Object(members)) => members.is_empty(),
            (Self::Nothing, _) => *value == 0.0 || *value == false || value == "",
            (Self::One, _) => *value == 1.0 || *value == true,
            (Self::UpTo(most), _) => value.as_f64().is_some_and(|number| number <= most),
            (Self::UsualStages, Value::Array(names)) => {
                let names = names.iter().filter_map(Value::as_str);
                names.filter(|name| STAGES.contains(name)).eq(STAGES)
            }
            (Self::UsualStages, _) => false,
            (Self::Words(words), _) => words.iter().any(|word| value == word),
        }
    }
}

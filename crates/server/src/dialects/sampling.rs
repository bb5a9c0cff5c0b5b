//! The members that say how tokens are drawn.

use ninfer_generation::random;
use ninfer_sampling::SamplingSettings;

use super::field::{JsonField, limit};
use crate::error::Result;

const MOST_BIASES: usize = 4096;
/// llama.cpp's clients ask for a random seed with -1, or with the same 32 bits unsigned.
const RANDOM_SEEDS: [i128; 2] = [-1, u32::MAX as i128];

pub(super) fn read(body: &JsonField<'_>) -> Result<SamplingSettings> {
    let top_k = limit(&body.get("top_k"))?;
    let seed = body.get("seed").integer(i128::from(i64::MIN)..=i128::from(u64::MAX))?;
    let window = limit(&body.get("repeat_last_n"))?;
    let penalty = body.first_of(&["repetition_penalty", "repeat_penalty"]);
    let temperature = body.get("temperature").number(0.0..=2.0)?;
    let greedy = body.get("do_sample").flag()? == Some(false);
    Ok(SamplingSettings {
        temperature: if greedy { Some(0.0) } else { temperature },
        top_p: body.get("top_p").number(0.0..=1.0)?,
        top_k: top_k.map(|count| if count == usize::MAX { 0 } else { count }),
        min_p: body.get("min_p").number(0.0..=1.0)?,
        repetition_penalty: penalty.number(0.01..=10.0)?,
        repetition_window: window,
        presence_penalty: body.get("presence_penalty").number(-2.0..=2.0)?,
        frequency_penalty: body.get("frequency_penalty").number(-2.0..=2.0)?,
        seed: seed.map(|it| if RANDOM_SEEDS.contains(&it) { random::seed() } else { it as u64 }),
    })
}

/// An object keyed by token ids, or llama.cpp's array of pairs. There `false` rules a token out.
pub(super) fn logit_bias(field: &JsonField<'_>) -> Result<Vec<(u32, f32)>> {
    let malformed = || field.error("must map token ids to amounts");
    let entry = |id: Option<u32>, amount: JsonField<'_>| -> Result<(u32, f32)> {
        let banned = *amount.value == false;
        let amount = if banned { -100.0 } else { amount.number(-100.0..=100.0)?.unwrap_or(0.0) };
        Ok((id.ok_or_else(malformed)?, amount))
    };
    let mut entries = Vec::new();
    if let Some(amounts) = field.value.as_object() {
        for id in amounts.keys() {
            entries.push(entry(id.parse().ok(), field.get(id))?);
        }
    } else {
        for pair in field.items().map_err(|_| malformed())? {
            let mut items = pair.items()?;
            let id = items.next().ok_or_else(malformed)?;
            let amount = items.next().ok_or_else(malformed)?;
            entries.push(entry(id.integer(0..=u32::MAX)?, amount)?);
        }
    }
    if entries.len() > MOST_BIASES {
        return Err(field.error(format!("may name at most {MOST_BIASES} tokens")));
    }
    Ok(entries)
}

//! The sampling flags, and the layers of settings that they are a part of.

use clap::Args;
use ninfer_chat::Tokenizer;
use ninfer_generation::random;
use ninfer_models::Model;
use ninfer_sampling::{SamplingLayers, SamplingSettings};
use tracing::{info, warn};

use super::MOST_TOKENS;
use super::parse::{count_or_off, within};

#[derive(Args, Clone, Copy, Default)]
#[command(next_help_heading = "Sampling (defaults come from the model)")]
pub(crate) struct SamplingOptions {
    /// Take the most likely token, with no penalty unless one is given
    #[arg(long)]
    greedy: bool,
    /// 0 to 2
    #[arg(long, value_name = "F", value_parser = within(0f32..=2.))]
    temperature: Option<f32>,
    /// 0 to 1
    #[arg(long, value_name = "F", value_parser = within(0f32..=1.))]
    top_p: Option<f32>,
    /// 0 to 1
    #[arg(long, value_name = "F", value_parser = within(0f32..=1.))]
    min_p: Option<f32>,
    /// Any number; 0 or -1 keeps every token
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = count_or_off)]
    top_k: Option<usize>,
    /// 0.01 to 10; 1 is no penalty
    #[arg(long, visible_alias = "repeat-penalty", value_name = "F")]
    #[arg(value_parser = within(0.01f32..=10.))]
    repetition_penalty: Option<f32>,
    /// How many of the latest tokens that penalty looks at; -1 for all
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    #[arg(value_parser = within(-1..=MOST_TOKENS as isize))]
    repeat_last_n: Option<isize>,
    /// -2 to 2
    #[arg(long, value_name = "F", allow_negative_numbers = true)]
    #[arg(value_parser = within(-2f32..=2.))]
    presence_penalty: Option<f32>,
    /// -2 to 2
    #[arg(long, value_name = "F", allow_negative_numbers = true)]
    #[arg(value_parser = within(-2f32..=2.))]
    frequency_penalty: Option<f32>,
    /// The same seed gives the same draws [default: a random one]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// A messages file's settings, which the flags override.
    #[arg(skip)]
    saved: SamplingSettings,
}

impl SamplingOptions {
    /// Takes from a saved request each setting that no flag gives.
    pub(crate) fn fill_from(&mut self, saved: SamplingSettings) {
        self.saved = saved;
    }

    /// The flags, over the model's own settings and its family's presets.
    pub(crate) fn layers(&self, model: &Model, tokenizer: &Tokenizer) -> SamplingLayers {
        let flags = SamplingSettings {
            repetition_penalty: self.repetition_penalty,
            repetition_window: self.repeat_last_n.map(|n| n.try_into().unwrap_or(usize::MAX)),
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            top_k: self.top_k,
            temperature: self.temperature,
            min_p: self.min_p,
            top_p: self.top_p,
            seed: self.seed,
        };
        SamplingLayers {
            greedy: self.greedy,
            flags: flags.or(self.saved),
            model_file: tokenizer.sampling_defaults().settings,
            presets: model.presets(),
        }
    }
}

/// A random seed that is short enough to type again.
pub(crate) fn short_seed() -> u64 {
    u32::from_le_bytes(random::bytes()).into()
}

/// Logs the settings in force. `thinking` is `None` where each request chooses.
pub(crate) fn log(layers: &SamplingLayers, tokenizer: &Tokenizer, thinking: Option<bool>) {
    if !layers.greedy {
        for name in &tokenizer.sampling_defaults().unapplied {
            warn!("the model's {name} is not applied: it is not supported, or out of range");
        }
    }
    let describe = |thinking| layers.resolve(SamplingSettings::default(), thinking, 0).to_string();
    let when_thinking = describe(thinking.unwrap_or(true));
    let when_direct = describe(thinking.unwrap_or(false));
    if when_thinking == when_direct {
        info!("sampling: {when_thinking}");
    } else {
        info!("sampling with thinking: {when_thinking}");
        info!("sampling without thinking: {when_direct}");
    }
}

//! How tokens are drawn. Each setting comes from its flag, or else the model's file, or else the
//! family's preset.

use clap::Args;
use ninfer_chat::{SamplingDefaults, Tokenizer};
use ninfer_engine::Sampling;
use ninfer_models::{Model, Preset, Presets};
use ninfer_server::Draws;
use tracing::{info, warn};

use super::MOST_TOKENS;
use super::parse::{count_or_off, within};

/// For a family that has no presets.
const GENERAL: Preset = Preset { temperature: 0.7, top_p: 0.8, top_k: 20 };

#[derive(Args, Clone, Copy, Default)]
#[command(next_help_heading = "Sampling (defaults come from the model)")]
pub(crate) struct SamplingOptions {
    /// Take the most likely token, with no penalty unless one is given
    #[arg(long)]
    pub(crate) greedy: bool,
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
    pub(crate) seed: Option<u64>,
}

impl SamplingOptions {
    /// The settings for a reply that begins with reasoning, or does not. Their seed is zero.
    pub(crate) fn settle(&self, model: &Model, own: &SamplingDefaults, thinking: bool) -> Sampling {
        let base = if self.greedy { Sampling::GREEDY } else { recommended(model, own, thinking) };
        Sampling {
            repetition_penalty: self.repetition_penalty.unwrap_or(base.repetition_penalty),
            repetition_window: match self.repeat_last_n {
                Some(tokens) => usize::try_from(tokens).ok(),
                None => base.repetition_window,
            },
            presence_penalty: self.presence_penalty.unwrap_or(base.presence_penalty),
            frequency_penalty: self.frequency_penalty.unwrap_or(base.frequency_penalty),
            top_k: self.top_k.unwrap_or(base.top_k),
            temperature: self.temperature.filter(|_| !self.greedy).unwrap_or(base.temperature),
            min_p: self.min_p.unwrap_or(base.min_p),
            top_p: self.top_p.unwrap_or(base.top_p),
            ..base
        }
    }

    /// Takes from a saved request each setting that no flag gives.
    pub(crate) fn fill_from(&mut self, saved: &Draws) {
        let window =
            saved.repetition_window.map(|it| it.map_or(-1, |n| n.min(MOST_TOKENS) as isize));
        *self = Self {
            greedy: self.greedy,
            temperature: self.temperature.or(saved.temperature),
            top_p: self.top_p.or(saved.top_p),
            min_p: self.min_p.or(saved.min_p),
            top_k: self.top_k.or(saved.top_k),
            repetition_penalty: self.repetition_penalty.or(saved.repetition_penalty),
            repeat_last_n: self.repeat_last_n.or(window),
            presence_penalty: self.presence_penalty.or(saved.presence_penalty),
            frequency_penalty: self.frequency_penalty.or(saved.frequency_penalty),
            seed: self.seed.or(saved.seed),
        };
    }

    /// The flag's seed, or a fresh one that is short enough to type again.
    pub(crate) fn choose_seed(&self) -> u64 {
        self.seed.unwrap_or_else(|| fastrand::u32(..).into())
    }

    /// Logs the settings in force. `thinking` is `None` where each request chooses.
    pub(crate) fn log(&self, model: &Model, tokenizer: &Tokenizer, thinking: Option<bool>) {
        let own = tokenizer.sampling_defaults();
        if !self.greedy {
            for name in &own.unapplied {
                warn!("the model's {name} is not applied: it is not supported, or out of range");
            }
        }
        let with = describe(&self.settle(model, own, thinking.unwrap_or(true)));
        let without = describe(&self.settle(model, own, thinking.unwrap_or(false)));
        if with == without {
            info!("sampling: {with}");
        } else {
            info!("sampling with thinking: {with}");
            info!("sampling without thinking: {without}");
        }
    }
}

fn recommended(model: &Model, own: &SamplingDefaults, thinking: bool) -> Sampling {
    let neutral = Sampling::GREEDY;
    let Preset { temperature, top_p, top_k } = match model.presets() {
        None => amended(GENERAL, own),
        Some(presets) if thinking => amended(presets.thinking, own),
        // A file has room for one set of values, and the family's own files hold those for thinking.
        Some(presets) if is_for_thinking(&presets, own) => presets.direct,
        Some(presets) => amended(presets.direct, own),
    };
    Sampling {
        repetition_penalty: own.repetition_penalty.unwrap_or(neutral.repetition_penalty),
        repetition_window: own.repetition_window,
        presence_penalty: own.presence_penalty.unwrap_or(neutral.presence_penalty),
        frequency_penalty: own.frequency_penalty.unwrap_or(neutral.frequency_penalty),
        top_k,
        temperature,
        min_p: own.min_p.unwrap_or(neutral.min_p),
        top_p,
        ..neutral
    }
}

fn is_for_thinking(presets: &Presets, own: &SamplingDefaults) -> bool {
    let own = amended(presets.thinking, own);
    own == presets.thinking || Some(own) == presets.thinking_for_code
}

fn amended(preset: Preset, own: &SamplingDefaults) -> Preset {
    Preset {
        temperature: own.temperature.unwrap_or(preset.temperature),
        top_p: own.top_p.unwrap_or(preset.top_p),
        top_k: own.top_k.unwrap_or(preset.top_k),
    }
}

/// The settings that have an effect.
fn describe(sampling: &Sampling) -> String {
    let neutral = Sampling::GREEDY;
    let mut parts = Vec::new();
    if sampling.temperature == 0.0 {
        parts.push("greedy".into());
    } else {
        parts.push(format!("temperature {}", sampling.temperature));
        parts.push(match sampling.top_k {
            0 => "top-k off".into(),
            count => format!("top-k {count}"),
        });
        parts.push(format!("top-p {}", sampling.top_p));
        if sampling.min_p != neutral.min_p {
            parts.push(format!("min-p {}", sampling.min_p));
        }
    }
    if sampling.repetition_penalty != neutral.repetition_penalty {
        let reach = sampling.repetition_window.map(|tokens| format!(" over {tokens} tokens"));
        let penalty = sampling.repetition_penalty;
        parts.push(format!("repetition penalty {penalty}{}", reach.unwrap_or_default()));
    }
    if sampling.presence_penalty != neutral.presence_penalty {
        parts.push(format!("presence penalty {}", sampling.presence_penalty));
    }
    if sampling.frequency_penalty != neutral.frequency_penalty {
        parts.push(format!("frequency penalty {}", sampling.frequency_penalty));
    }
    parts.join(", ")
}

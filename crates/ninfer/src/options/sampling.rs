//! How tokens are drawn: flags first, then the family's preset, then the model's own defaults.

use clap::Args;
use ninfer_chat::SamplingDefaults;
use ninfer_engine::Sampling;
use ninfer_models::Model;

use super::parse::within;

const DEFAULT_TOP_K: usize = 20;

#[derive(Args, Clone, Copy, Default)]
#[command(next_help_heading = "Sampling (defaults come from the model)")]
pub(crate) struct SamplingOptions {
    /// Take the most likely token, with no penalty unless one is given
    #[arg(long)]
    pub(crate) greedy: bool,
    /// 0 to 2
    #[arg(long, value_name = "F", value_parser = within(0f32..=2.))]
    pub(crate) temperature: Option<f32>,
    /// 0 to 1
    #[arg(long, value_name = "F", value_parser = within(0f32..=1.))]
    pub(crate) top_p: Option<f32>,
    /// 0 to 1
    #[arg(long, value_name = "F", value_parser = within(0f32..=1.))]
    pub(crate) min_p: Option<f32>,
    /// Any number; 0 means 20
    #[arg(long, value_name = "N")]
    pub(crate) top_k: Option<usize>,
    /// -2 to 2
    #[arg(long, value_name = "F", allow_negative_numbers = true)]
    #[arg(value_parser = within(-2f32..=2.))]
    pub(crate) presence_penalty: Option<f32>,
    /// -2 to 2
    #[arg(long, value_name = "F", allow_negative_numbers = true)]
    #[arg(value_parser = within(-2f32..=2.))]
    pub(crate) frequency_penalty: Option<f32>,
    /// The same seed gives the same draws
    #[arg(long, value_name = "N")]
    pub(crate) seed: Option<u64>,
}

impl SamplingOptions {
    /// The settings for a reply that begins with reasoning, or does not.
    pub(crate) fn settle(&self, model: &Model, own: SamplingDefaults, thinking: bool) -> Sampling {
        let base = if self.greedy { Sampling::GREEDY } else { recommended(model, own, thinking) };
        Sampling {
            presence_penalty: self.presence_penalty.unwrap_or(base.presence_penalty),
            frequency_penalty: self.frequency_penalty.unwrap_or(base.frequency_penalty),
            top_k: self.top_k.map_or(base.top_k, |k| if k == 0 { DEFAULT_TOP_K } else { k }),
            temperature: self.temperature.filter(|_| !self.greedy).unwrap_or(base.temperature),
            min_p: self.min_p.unwrap_or(base.min_p),
            top_p: self.top_p.unwrap_or(base.top_p),
            seed: self.seed.unwrap_or(0),
            ..base
        }
    }
}

fn recommended(model: &Model, own: SamplingDefaults, thinking: bool) -> Sampling {
    match model.presets().map(|all| if thinking { all.thinking } else { all.direct }) {
        Some(preset) => Sampling {
            presence_penalty: preset.presence_penalty,
            top_k: preset.top_k,
            temperature: preset.temperature,
            top_p: preset.top_p,
            ..Sampling::GREEDY
        },
        None => Sampling {
            top_k: own.top_k.unwrap_or(DEFAULT_TOP_K),
            temperature: own.temperature.unwrap_or(0.7),
            min_p: own.min_p.unwrap_or(0.0),
            top_p: own.top_p.unwrap_or(0.8),
            ..Sampling::GREEDY
        },
    }
}

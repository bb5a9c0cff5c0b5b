//! Rotary position frequencies, and the ways in which models stretch them.

use std::f32::consts::TAU;
use std::ops::RangeInclusive;

use ninfer_program::{Axes, Rope};
use serde_json::{Value, json};

use super::fields::real;
use super::{Defaults, Fields, MAX_POSITIONS};
use crate::Error;
use crate::error::quoted;

const FACTORS: RangeInclusive<f32> = 1e-3..=1e6;

#[derive(Clone, Debug)]
pub(crate) struct Rotation {
    /// Pairs of a head that turn.
    pub(crate) pairs: usize,
    /// Pairs that follow time, height and width, in families that place images.
    pub(crate) sections: Option<[usize; 3]>,
    theta: f32,
    scaling: Scaling,
}

#[derive(Clone, Debug)]
enum Scaling {
    None,
    Linear {
        factor: f32,
    },
    /// Raises the base for contexts longer than `trained`.
    Dynamic {
        factor: f32,
        trained: usize,
    },
    Llama3 {
        factor: f32,
        low: f32,
        high: f32,
        trained: usize,
    },
    Yarn(Yarn),
    /// A divisor for each frequency, which is how GGUF keeps Llama 3's scaling.
    PerFrequency(Vec<f32>),
}

#[derive(Clone, Copy, Debug)]
struct Yarn {
    factor: f32,
    trained: usize,
    beta_fast: f32,
    beta_slow: f32,
    truncate: bool,
    amplitude: f32,
}

impl Rotation {
    /// The object that holds the settings. Older configs keep some of them at the top instead.
    pub(crate) fn settings(fields: Fields<'_>) -> Result<Fields<'_>, Error> {
        Ok(fields.object("rope_scaling")?.or(fields.object("rope_parameters")?).unwrap_or(fields))
    }

    pub(super) fn read(
        fields: Fields<'_>,
        head_dim: usize,
        max_positions: usize,
        defaults: &Defaults,
    ) -> Result<Self, Error> {
        let settings = Self::settings(fields)?;
        let places = [settings, fields.object("rope_parameters")?.unwrap_or(fields), fields];
        let home = |key| places.into_iter().find(|place| place.has(key)).unwrap_or(fields);
        let theta = home("rope_theta").real_or("rope_theta", 1.001..=1e16, 1e4)?;
        let key = "partial_rotary_factor";
        let fraction = home(key).real_or(key, 0.0..=1.0, defaults.rotary_fraction)?;
        // The nudge undoes the rounding of a fraction such as 1/3 to single precision.
        let turned = (head_dim as f32 * fraction + 1e-3) as usize;
        if !turned.is_multiple_of(2) {
            return Err(fields.unsupported(format!("RoPE over an odd number of values, {turned}")));
        }
        let key = "original_max_position_embeddings";
        let trained = home(key).count_or(key, MAX_POSITIONS, max_positions)?;
        let factor = || settings.real("factor", FACTORS);
        let scaling = match settings.text("rope_type")?.or(settings.text("type")?) {
            None | Some("default" | "mrope") => Scaling::None,
            Some("linear") => Scaling::Linear { factor: factor()? },
            Some("dynamic") => Scaling::Dynamic { factor: factor()?, trained: max_positions },
            Some("llama3") => {
                let low = settings.real("low_freq_factor", FACTORS)?;
                let high = settings.real("high_freq_factor", low..=*FACTORS.end())?;
                Scaling::Llama3 { factor: factor()?, low, high, trained }
            }
            Some("yarn") => Scaling::Yarn(Yarn::read(settings, trained, max_positions)?),
            Some("per_frequency") => Scaling::PerFrequency(divisors(settings, turned / 2)?),
            Some(other) => {
                return Err(fields.unsupported(format!("the RoPE scaling {}", quoted(other))));
            }
        };
        Ok(Self { pairs: turned / 2, sections: None, theta, scaling })
    }

    /// The positions that YaRN reaches, where users add it without raising the config's limit.
    /// Dynamic scaling reaches further only when it is given a longer context.
    pub(crate) fn reach(&self, configured: usize) -> usize {
        match self.scaling {
            Scaling::Yarn(Yarn { factor, trained, .. }) => {
                ((trained as f64 * f64::from(factor)) as usize).clamp(configured, MAX_POSITIONS)
            }
            _ => configured,
        }
    }

    /// The rotation for sequences of up to `context` positions.
    pub(crate) fn rope(&self, context: Option<usize>) -> Rope {
        let turned = 2.0 * self.pairs as f32;
        let theta = match (&self.scaling, context) {
            (&Scaling::Dynamic { factor, trained }, Some(context)) if context > trained => {
                let stretch = factor * context as f32 / trained as f32 - (factor - 1.0);
                self.theta * stretch.powf(turned / (turned - 2.0))
            }
            _ => self.theta,
        };
        let frequency = |pair: usize| {
            // Double precision makes the rounded power the same with every maths library.
            let plain = 1.0 / f64::from(theta).powf(f64::from(2.0 * pair as f32 / turned)) as f32;
            let blend = |factor: f32, kept: f32| plain / factor * (1.0 - kept) + plain * kept;
            match self.scaling {
                Scaling::None | Scaling::Dynamic { .. } => plain,
                Scaling::Linear { factor } => plain / factor,
                Scaling::Llama3 { factor, low, high, trained } => {
                    blend(factor, ramp(trained as f32 * plain / TAU, low, high))
                }
                Scaling::Yarn(yarn) => {
                    let (first, last) = yarn.blended_pairs(theta, turned);
                    blend(yarn.factor, 1.0 - ramp(pair as f32, first, last))
                }
                Scaling::PerFrequency(ref divisors) => plain / divisors[pair],
            }
        };
        Rope {
            frequencies: (0..self.pairs).map(frequency).collect(),
            axes: Axes::Interleaved(
                self.sections.map_or([0; 2], |[_, height, width]| [height, width]),
            ),
            amplitude: if let Scaling::Yarn(yarn) = self.scaling { yarn.amplitude } else { 1.0 },
        }
    }

    /// The `rope_parameters` that [`read`](Self::read) turns into this rotation.
    pub(super) fn save(&self, head_dim: usize) -> Value {
        let mut saved = match &self.scaling {
            Scaling::None => json!({}),
            Scaling::Linear { factor } => json!({ "rope_type": "linear", "factor": factor }),
            Scaling::Dynamic { factor, .. } => json!({ "rope_type": "dynamic", "factor": factor }),
            Scaling::Llama3 { factor, low, high, trained } => json!({
                "rope_type": "llama3",
                "factor": factor,
                "low_freq_factor": low,
                "high_freq_factor": high,
                "original_max_position_embeddings": trained,
            }),
            Scaling::Yarn(yarn) => json!({
                "rope_type": "yarn",
                "factor": yarn.factor,
                "original_max_position_embeddings": yarn.trained,
                "beta_fast": yarn.beta_fast,
                "beta_slow": yarn.beta_slow,
                "truncate": yarn.truncate,
                "attention_factor": yarn.amplitude,
            }),
            Scaling::PerFrequency(list) => json!({ "rope_type": "per_frequency", "factors": list }),
        };
        saved["rope_theta"] = self.theta.into();
        saved["partial_rotary_factor"] = (2.0 * self.pairs as f32 / head_dim as f32).into();
        if let Some(sections) = self.sections {
            saved["mrope_section"] = json!(sections);
        }
        saved
    }
}

impl Yarn {
    fn read(settings: Fields<'_>, trained: usize, max_positions: usize) -> Result<Self, Error> {
        let factor = settings.real_or("factor", FACTORS, max_positions as f32 / trained as f32)?;
        let gain = |weight: f32| 1.0 + 0.1 * weight * factor.max(1.0).ln();
        let weight = |key| settings.real_or(key, 0.0..=1e3, 0.0);
        let usual = match (weight("mscale")?, weight("mscale_all_dim")?) {
            (above, below) if above > 0.0 && below > 0.0 => gain(above) / gain(below),
            _ => gain(1.0),
        };
        Ok(Self {
            factor,
            trained,
            beta_fast: settings.real_or("beta_fast", FACTORS, 32.0)?,
            beta_slow: settings.real_or("beta_slow", FACTORS, 1.0)?,
            truncate: settings.flag_or("truncate", true)?,
            amplitude: settings.real_or("attention_factor", 1e-3..=1e3, usual)?,
        })
    }

    /// Pairs before the first keep their frequency, and those after the last are slowed in full.
    fn blended_pairs(&self, theta: f32, turned: f32) -> (f32, f32) {
        let pair =
            |turns: f32| turned * (self.trained as f32 / (turns * TAU)).ln() / (2.0 * theta.ln());
        let (first, last) = (pair(self.beta_fast), pair(self.beta_slow));
        let (first, last) =
            if self.truncate { (first.floor(), last.ceil()) } else { (first, last) };
        (first.max(0.0), last.min(turned - 1.0))
    }
}

/// 0 up to `start`, 1 from `end`, and a straight line between.
fn ramp(value: f32, start: f32, end: f32) -> f32 {
    let length = if start == end { 1e-3 } else { end - start };
    ((value - start) / length).clamp(0.0, 1.0)
}

fn divisors(settings: Fields<'_>, pairs: usize) -> Result<Vec<f32>, Error> {
    let expected = format!("a list of {pairs} positive numbers");
    let list = settings.list("factors", &expected, |value| real(value, &FACTORS))?;
    list.filter(|list| list.len() == pairs).ok_or_else(|| settings.wrong("factors", expected))
}

//! What the sampler takes.

use std::fmt;

/// How tokens are drawn. The stages run in the order of the fields.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SamplingParams {
    /// Divides the positive logit, and multiplies the negative one, of each token that the prompt or
    /// the output holds. One leaves them alone.
    pub repetition_penalty: f32,
    /// How many of the latest tokens the repetition penalty looks at, if not all of them.
    pub repetition_window: Option<usize>,
    /// Subtracted from the logit of each token that has been generated.
    pub presence_penalty: f32,
    /// Subtracted once for each time that a token has been generated.
    pub frequency_penalty: f32,
    /// Keeps this many of the best tokens. Zero keeps them all.
    pub top_k: usize,
    /// Divides the logits. Zero takes the best token.
    pub temperature: f32,
    /// Drops tokens less likely than this share of the best.
    pub min_p: f32,
    /// Keeps the fewest best tokens that reach this share of the `top_k` tokens' total.
    pub top_p: f32,
    /// With a token's position, decides the random number of its draw.
    pub seed: u64,
}

impl SamplingParams {
    /// A plain argmax.
    pub const GREEDY: Self = Self {
        repetition_penalty: 1.0,
        repetition_window: None,
        presence_penalty: 0.0,
        frequency_penalty: 0.0,
        top_k: 1,
        temperature: 0.0,
        min_p: 0.0,
        top_p: 1.0,
        seed: 0,
    };
}

/// Lists the settings that have an effect, without the seed.
impl fmt::Display for SamplingParams {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let neutral = Self::GREEDY;
        if self.temperature == 0.0 {
            write!(formatter, "greedy")?;
        } else {
            write!(formatter, "temperature {}", self.temperature)?;
            match self.top_k {
                0 => write!(formatter, ", top-k off")?,
                count => write!(formatter, ", top-k {count}")?,
            }
            write!(formatter, ", top-p {}", self.top_p)?;
            if self.min_p != neutral.min_p {
                write!(formatter, ", min-p {}", self.min_p)?;
            }
        }
        if self.repetition_penalty != neutral.repetition_penalty {
            write!(formatter, ", repetition penalty {}", self.repetition_penalty)?;
            if let Some(tokens) = self.repetition_window {
                write!(formatter, " over {tokens} tokens")?;
            }
        }
        if self.presence_penalty != neutral.presence_penalty {
            write!(formatter, ", presence penalty {}", self.presence_penalty)?;
        }
        if self.frequency_penalty != neutral.frequency_penalty {
            write!(formatter, ", frequency penalty {}", self.frequency_penalty)?;
        }
        Ok(())
    }
}

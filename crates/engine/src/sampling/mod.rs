//! Chooses each generated token from the back end's answer.

mod draw;
mod log_probs;
mod rank;
mod repetition;
mod sampler;
mod unranked;

pub use log_probs::LogProbs;
pub(crate) use sampler::Sampler;

/// How tokens are drawn. The stages run in the order of the fields.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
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
    /// With the position, decides each draw, so that batching cannot change it.
    pub seed: u64,
}

impl Sampling {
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

    /// What generating a token costs it, unless there are no penalties.
    fn penalty(&self, repeated: bool) -> Option<f32> {
        let presence = if repeated { 0.0 } else { self.presence_penalty };
        (self.presence_penalty != 0.0 || self.frequency_penalty != 0.0)
            .then_some(presence + self.frequency_penalty)
    }

    /// How many of the best tokens a draw depends on.
    fn candidates(&self) -> usize {
        match self.top_k {
            _ if self.temperature == 0.0 => 1,
            0 => usize::MAX,
            top_k => top_k,
        }
    }
}

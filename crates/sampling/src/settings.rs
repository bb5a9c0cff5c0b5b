//! What one source says about sampling.

/// One layer of settings. A member that is `None` is left to the layers below.
///
/// [`SamplingParams`](crate::SamplingParams) says what each member does.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SamplingSettings {
    /// Positive.
    pub repetition_penalty: Option<f32>,
    /// `usize::MAX` stands for all tokens.
    pub repetition_window: Option<usize>,
    /// From -2 to 2.
    pub presence_penalty: Option<f32>,
    /// From -2 to 2.
    pub frequency_penalty: Option<f32>,
    /// Zero keeps every token.
    pub top_k: Option<usize>,
    /// Not negative.
    pub temperature: Option<f32>,
    /// From 0 to 1.
    pub min_p: Option<f32>,
    /// From 0 to 1.
    pub top_p: Option<f32>,
    /// Any number.
    pub seed: Option<u64>,
}

impl SamplingSettings {
    /// A plain argmax.
    pub const GREEDY: Self = Self::preset(0.0, 1.0, 1);

    /// What a family's authors recommend. A preset has no penalty, since those harm code, tool calls
    /// and quotations, which must repeat themselves.
    pub const fn preset(temperature: f32, top_p: f32, top_k: usize) -> Self {
        Self {
            repetition_penalty: None,
            repetition_window: None,
            presence_penalty: None,
            frequency_penalty: None,
            top_k: Some(top_k),
            temperature: Some(temperature),
            min_p: None,
            top_p: Some(top_p),
            seed: None,
        }
    }

    /// These settings, with those of `lower` for the members that they leave open.
    #[must_use]
    pub fn or(self, lower: Self) -> Self {
        Self {
            repetition_penalty: self.repetition_penalty.or(lower.repetition_penalty),
            repetition_window: self.repetition_window.or(lower.repetition_window),
            presence_penalty: self.presence_penalty.or(lower.presence_penalty),
            frequency_penalty: self.frequency_penalty.or(lower.frequency_penalty),
            top_k: self.top_k.or(lower.top_k),
            temperature: self.temperature.or(lower.temperature),
            min_p: self.min_p.or(lower.min_p),
            top_p: self.top_p.or(lower.top_p),
            seed: self.seed.or(lower.seed),
        }
    }
}

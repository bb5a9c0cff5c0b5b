//! Recommended sampling settings.

/// The sampling settings that a family's authors recommend.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Presets {
    /// For a reply that opens with reasoning.
    pub thinking: Preset,
    /// The same for code, where the authors give another.
    pub thinking_for_code: Option<Preset>,
    /// For any other reply.
    pub direct: Preset,
}

/// One set of sampling settings. It has no penalty, since those harm code, tool calls and quotations,
/// which must repeat themselves.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Preset {
    /// Divides the logits.
    pub temperature: f32,
    /// The share of probability that is kept.
    pub top_p: f32,
    /// The number of candidates that are kept.
    pub top_k: usize,
}

//! The one request type, which every dialect is turned into.

use ninfer_chat::{Format, Media, Message, ReasoningEffort, Tool};
use ninfer_engine::Sampling;
use serde_json::{Map, Value};

#[derive(Debug, Default)]
pub(crate) struct Request {
    pub(crate) input: Input,
    pub(crate) tools: Tools,
    pub(crate) format: Format,
    pub(crate) thinking: Thinking,
    pub(crate) draws: Draws,
    pub(crate) max_tokens: Option<usize>,
    pub(crate) stop: Vec<String>,
    /// The model may not end its turn.
    pub(crate) ignore_eos: bool,
    /// How many alternatives to report with each token's log-probability.
    pub(crate) log_probs: Option<usize>,
    /// Replies to each prompt, beyond the first.
    pub(crate) extra_choices: usize,
    pub(crate) stream: bool,
}

#[derive(Debug)]
pub(crate) enum Input {
    Chat {
        messages: Vec<Message>,
        /// The last turn's text begins the reply.
        continued: bool,
    },
    /// Prompts that no template touches.
    Raw(Vec<RawPrompt>),
}

impl Input {
    pub(crate) fn media(&self) -> Vec<Media> {
        let Self::Chat { messages, .. } = self else { return Vec::new() };
        messages.iter().flat_map(Message::media).cloned().collect()
    }
}

impl Default for Input {
    fn default() -> Self {
        Self::Raw(Vec::new())
    }
}

#[derive(Debug)]
pub(crate) enum RawPrompt {
    Text(String),
    Tokens(Vec<u32>),
}

#[derive(Debug, Default)]
pub(crate) struct Tools {
    /// What the prompt lists. Choices leave it alone, so that they keep the prompt cached.
    pub(crate) offered: Vec<Tool>,
    /// The names that may be called, if not all.
    pub(crate) allowed: Option<Vec<String>>,
    /// The answer must be a call.
    pub(crate) required: bool,
    /// The answer ends with its first call.
    pub(crate) single: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Thinking {
    pub(crate) enabled: Option<bool>,
    pub(crate) effort: Option<ReasoningEffort>,
    pub(crate) budget: Option<usize>,
    /// For the template.
    pub(crate) variables: Map<String, Value>,
}

/// What a request says about sampling.
#[derive(Debug, Default)]
pub(crate) struct Draws {
    pub(crate) temperature: Option<f32>,
    pub(crate) top_p: Option<f32>,
    pub(crate) top_k: Option<usize>,
    pub(crate) min_p: Option<f32>,
    pub(crate) presence_penalty: Option<f32>,
    pub(crate) frequency_penalty: Option<f32>,
    pub(crate) seed: Option<u64>,
    pub(crate) bias: Vec<(u32, f32)>,
}

impl Draws {
    pub(crate) fn over(&self, base: Sampling) -> Sampling {
        Sampling {
            presence_penalty: self.presence_penalty.unwrap_or(base.presence_penalty),
            frequency_penalty: self.frequency_penalty.unwrap_or(base.frequency_penalty),
            top_k: self.top_k.unwrap_or(base.top_k),
            temperature: self.temperature.unwrap_or(base.temperature),
            min_p: self.min_p.unwrap_or(base.min_p),
            top_p: self.top_p.unwrap_or(base.top_p),
            seed: self.seed.unwrap_or(base.seed),
            ..base
        }
    }
}

//! The repetition penalty, and the tokens that it applies to.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};

use ninfer_sampling::SamplingParams;

#[derive(Debug)]
pub(super) struct Repetition {
    penalty: f32,
    window: Option<usize>,
    /// The tokens in the window, oldest first. Empty if there is none.
    recent: VecDeque<u32>,
    /// How often each penalised token occurs.
    counts: HashMap<u32, usize>,
}

impl Repetition {
    /// `None` if the parameters would change no logit.
    pub(super) fn new(params: &SamplingParams, prompt: impl Iterator<Item = u32>) -> Option<Self> {
        let SamplingParams { repetition_penalty: penalty, repetition_window: window, .. } = *params;
        if penalty == 1.0 || window == Some(0) {
            return None;
        }
        let mut this = Self { penalty, window, recent: VecDeque::new(), counts: HashMap::new() };
        for token in prompt {
            this.record(token);
        }
        Some(this)
    }

    pub(super) fn record(&mut self, token: u32) {
        *self.counts.entry(token).or_default() += 1;
        let Some(window) = self.window else { return };
        self.recent.push_back(token);
        if self.recent.len() > window
            && let Some(oldest) = self.recent.pop_front()
            && let Entry::Occupied(mut count) = self.counts.entry(oldest)
        {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }

    /// How many different tokens it applies to.
    pub(super) fn token_count(&self) -> usize {
        self.counts.len()
    }

    pub(super) fn only_lowers(&self) -> bool {
        self.penalty > 1.0
    }

    /// What becomes of one token's logit.
    pub(super) fn penalised(&self, token: u32, logit: f32) -> f32 {
        if self.counts.contains_key(&token) { self.scaled(logit) } else { logit }
    }

    /// Applies it to the whole vocabulary's logits.
    pub(super) fn penalise(&self, logits: &mut [f32]) {
        for &token in self.counts.keys() {
            logits[token as usize] = self.scaled(logits[token as usize]);
        }
    }

    fn scaled(&self, logit: f32) -> f32 {
        let scaled = if logit > 0.0 { logit / self.penalty } else { logit * self.penalty };
        // An extreme penalty must not overflow, which would rule the token out.
        if logit.is_finite() { scaled.clamp(f32::MIN, f32::MAX) } else { logit }
    }
}

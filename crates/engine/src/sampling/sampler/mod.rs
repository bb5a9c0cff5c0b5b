//! One generation's state: what it asks the back end for, and what it makes of the answer.

use std::collections::HashSet;

use ninfer_program::{Candidate, LogitsOutput, LogitsRequest, limits};

use super::draw::{choose, uniform};
use super::rank::{all, rank};
use super::repetition::Repetition;
use super::{LogProbs, Sampling, unranked};
use crate::Error;

/// Past this many candidates, sorting them costs more than weighing the whole vocabulary.
const MOST_RANKED: usize = 2048;

/// One generation's settings and the penalties that it has run up.
#[derive(Debug)]
pub(crate) struct Sampler {
    settings: Sampling,
    repetition: Option<Repetition>,
    /// The other penalties and the biases together, in rising order of token.
    adjustments: Vec<(u32, f32)>,
    /// What `adjustments` will be after each draft, if there are penalties.
    anticipated: Vec<Vec<(u32, f32)>>,
    /// How many candidates the picks after those drafts asked for.
    asked_top: usize,
    /// Only kept when there are penalties.
    generated: HashSet<u32>,
    /// Tokens that may not be drawn, sorted.
    banned: Vec<u32>,
    /// A bit for each token that may be drawn.
    pub(crate) allowed: Option<Vec<u32>>,
    /// How many alternatives to report with each token's log-probability.
    pub(crate) alternatives: Option<usize>,
    pub(crate) log_probs: Option<LogProbs>,
}

impl Sampler {
    /// `prompt` is the prompt's text, without the placeholders of pictures.
    pub(crate) fn new(settings: Sampling, prompt: impl Iterator<Item = u32>) -> Self {
        Self {
            settings,
            repetition: Repetition::new(&settings, prompt),
            adjustments: Vec::new(),
            anticipated: Vec::new(),
            asked_top: 0,
            generated: HashSet::new(),
            banned: Vec::new(),
            allowed: None,
            alternatives: None,
            log_probs: None,
        }
    }

    /// What to ask the back end for.
    fn pick(&self) -> LogitsRequest<'_> {
        match self.top() {
            None => LogitsRequest { all_logits: true, ..LogitsRequest::default() },
            // The adjustments follow the repetition penalty, which only the host can apply.
            Some(top) if self.repetition.is_some() => {
                LogitsRequest { top_k: top, ..LogitsRequest::default() }
            }
            Some(top) => LogitsRequest {
                top_k: top,
                logit_bias: &self.adjustments,
                ..LogitsRequest::default()
            },
        }
    }

    /// A number of the back end's best tokens that is sure to decide the draw, if it ranks as many.
    fn top(&self) -> Option<usize> {
        let wanted = self.settings.candidates().saturating_add(self.banned.len());
        if wanted > limits::TOP_K || self.allowed.is_some() || self.alternatives.is_some() {
            return None;
        }
        let Some(repetition) = &self.repetition else { return Some(wanted) };
        // Each token that the host lowers lets one more in, but one that it raises could be any.
        let moved = repetition.tokens() + self.adjustments.len();
        let enough = wanted + moved <= limits::TOP_K
            && repetition.only_lowers()
            && self.adjustments.iter().all(|&(_, amount)| amount <= 0.0);
        // Asking for all that it ranks lets the answers serve after drafts too.
        enough.then_some(limits::TOP_K)
    }

    /// Works out the penalties that would follow each of these drafts.
    pub(crate) fn anticipate(&mut self, drafts: &[u32]) {
        self.asked_top = self.pick().top_k;
        self.anticipated.clear();
        if self.asked_top == 0 || self.repetition.is_some() {
            // The host adjusts these answers when it draws from them.
            return;
        }
        for (index, token) in drafts.iter().enumerate() {
            let repeated = self.generated.contains(token) || drafts[..index].contains(token);
            let Some(penalty) = self.settings.penalty(repeated) else { return };
            let mut adjustments = self.anticipated.last().unwrap_or(&self.adjustments).clone();
            adjust(&mut adjustments, *token, -penalty);
            self.anticipated.push(adjustments);
        }
    }

    /// The picks for the next token, and for the one after each anticipated draft.
    pub(crate) fn picks(&self, drafts: usize) -> impl Iterator<Item = LogitsRequest<'_>> {
        let next = self.pick();
        let later = (0..drafts).map(move |index| match self.anticipated.get(index) {
            Some(adjustments) => LogitsRequest { logit_bias: adjustments, ..next },
            None => next,
        });
        std::iter::once(next).chain(later)
    }

    /// Whether an answer to an earlier pick holds all that a draw needs now.
    pub(crate) fn can_use(&self, answer: &LogitsOutput) -> bool {
        !answer.logits.is_empty() || self.top().is_some_and(|top| top <= self.asked_top)
    }

    /// Draws the token for `position` from the answer to one of its [`picks`](Self::picks).
    pub(crate) fn draw(&mut self, selection: LogitsOutput, position: usize) -> Result<u32, Error> {
        let LogitsOutput { candidates, logits, .. } = selection;
        let share = uniform(self.settings.seed, position);
        if logits.is_empty() {
            return self.draw_from_best(candidates, share);
        }
        let Some(alternatives) = self.alternatives else {
            return self.draw_from_all(logits, share);
        };
        let token = self.draw_from_all(logits.clone(), share)?;
        self.log_probs = Some(LogProbs::of_logits(&logits, token, alternatives)?);
        Ok(token)
    }

    fn draw_from_best(&self, mut candidates: Vec<Candidate>, share: f64) -> Result<u32, Error> {
        check_finite(candidates.iter().map(|candidate| candidate.logit))?;
        if let Some(repetition) = &self.repetition {
            for Candidate { token, logit } in &mut candidates {
                *logit = repetition.penalised(*token, *logit) + self.adjustment(*token);
            }
            candidates.sort_unstable_by(Candidate::by_rank);
        }
        candidates.retain(|candidate| {
            candidate.logit.is_finite() && self.banned.binary_search(&candidate.token).is_err()
        });
        candidates.truncate(self.settings.candidates());
        choose(&candidates, &self.settings, share).ok_or(Error::NoTokenAllowed)
    }

    fn draw_from_all(&self, mut logits: Vec<f32>, share: f64) -> Result<u32, Error> {
        check_finite(logits.iter().copied())?;
        if let Some(repetition) = &self.repetition {
            repetition.penalise(&mut logits);
        }
        for &(token, amount) in &self.adjustments {
            logits[token as usize] += amount;
        }
        self.forbid(&mut logits);

        let count = self.settings.candidates().min(logits.len());
        let token = if count > MOST_RANKED {
            unranked::choose(&logits, &self.settings, share)
        } else {
            let possible = all(&logits).filter(|candidate| candidate.logit.is_finite());
            choose(&rank(possible, count), &self.settings, share)
        };
        token.ok_or(Error::NoTokenAllowed)
    }

    /// Takes all chance from the tokens that may not be drawn.
    fn forbid(&self, logits: &mut [f32]) {
        for &token in &self.banned {
            if let Some(logit) = logits.get_mut(token as usize) {
                *logit = f32::NEG_INFINITY;
            }
        }
        let Some(allowed) = &self.allowed else { return };
        for (index, logits) in logits.chunks_mut(32).enumerate() {
            let word = allowed.get(index).copied().unwrap_or(0);
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
            }
        }
    }

    fn adjustment(&self, token: u32) -> f32 {
        let found = self.adjustments.binary_search_by_key(&token, |&(token, _)| token);
        found.map_or(0.0, |index| self.adjustments[index].1)
    }

    /// Counts a token of the output towards the penalties.
    pub(crate) fn record(&mut self, token: u32) {
        if let Some(repetition) = &mut self.repetition {
            repetition.record(token);
        }
        if let Some(penalty) = self.settings.penalty(self.generated.contains(&token)) {
            self.generated.insert(token);
            self.adjust(token, -penalty);
        }
    }

    pub(crate) fn adjust(&mut self, token: u32, amount: f32) {
        adjust(&mut self.adjustments, token, amount);
    }

    pub(crate) fn ban(&mut self, tokens: &[u32]) {
        self.banned = tokens.to_vec();
        self.banned.sort_unstable();
    }
}

fn adjust(adjustments: &mut Vec<(u32, f32)>, token: u32, amount: f32) {
    match adjustments.binary_search_by_key(&token, |&(token, _)| token) {
        Ok(index) => adjustments[index].1 += amount,
        Err(index) => adjustments.insert(index, (token, amount)),
    }
}

/// Refuses logits that give no distribution. Minus infinity is only a token with no chance.
fn check_finite(mut logits: impl Iterator<Item = f32> + Clone) -> Result<(), Error> {
    // NaN is less than nothing. A fold, unlike `all`, is vectorised.
    let bounded = logits.clone().fold(true, |bounded, logit| bounded & (logit < f32::INFINITY));
    if bounded && logits.any(f32::is_finite) { Ok(()) } else { Err(Error::NotFinite) }
}

#[cfg(test)]
mod tests;

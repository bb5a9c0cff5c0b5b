//! One sequence's sampler: what it asks the back end for, and what it makes of the output.

use std::collections::HashSet;

use ninfer_program::{Candidate, LogitsOutput, LogitsRequest, limits};
use ninfer_sampling::SamplingParams;

use super::draw::{candidate_count, choose, uniform};
use super::logprobs::Logprobs;
use super::rank::{all, rank};
use super::repetition::Repetition;
use super::unranked;
use crate::error::Error;

/// Past this many candidates, sorting them costs more than weighing the whole vocabulary.
const MOST_RANKED: usize = 2048;

/// Which tokens a draw may give, as a grammar decides.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum TokenMask {
    /// Any.
    #[default]
    Off,
    /// The bits will be set before the step is collected, so they can be worked out while the device
    /// runs. If they are not, no token is allowed.
    Pending,
    /// Each token `t` for which bit `t % 32` of word `t / 32` is set.
    Bits(Vec<u32>),
}

/// One sequence's parameters, and the penalties that its tokens have earned.
#[derive(Debug)]
pub(crate) struct Sampler {
    params: SamplingParams,
    repetition: Option<Repetition>,
    /// The request's biases with the presence and frequency penalties, in rising order of token.
    logit_bias: Vec<(u32, f32)>,
    /// What `logit_bias` will be after each draft, if there are penalties.
    bias_after_drafts: Vec<Vec<(u32, f32)>>,
    /// How many candidates were asked for after those drafts.
    requested_top_k: usize,
    /// Only kept when there are penalties.
    generated: HashSet<u32>,
    /// Tokens that may not be drawn, sorted.
    banned: Vec<u32>,
    pub(crate) mask: TokenMask,
    /// How many alternatives to report with each token's logprob.
    pub(crate) top_logprobs: Option<usize>,
    /// Those of the last draw.
    pub(crate) logprobs: Option<Logprobs>,
}

impl Sampler {
    /// `prompt` is the prompt's text, without the placeholders of pictures.
    pub(crate) fn new(params: SamplingParams, prompt: impl Iterator<Item = u32>) -> Self {
        Self {
            params,
            repetition: Repetition::new(&params, prompt),
            logit_bias: Vec::new(),
            bias_after_drafts: Vec::new(),
            requested_top_k: 0,
            generated: HashSet::new(),
            banned: Vec::new(),
            mask: TokenMask::Off,
            top_logprobs: None,
            logprobs: None,
        }
    }

    /// What to ask the back end for.
    fn logits_request(&self) -> LogitsRequest<'_> {
        match self.sufficient_top_k() {
            None => LogitsRequest { all_logits: true, ..LogitsRequest::default() },
            // The biases follow the repetition penalty, which only the host can apply.
            Some(top_k) if self.repetition.is_some() => {
                LogitsRequest { top_k, ..LogitsRequest::default() }
            }
            Some(top_k) => {
                LogitsRequest { top_k, logit_bias: &self.logit_bias, ..LogitsRequest::default() }
            }
        }
    }

    /// How many of the back end's best tokens are sure to decide the draw; `None` if it takes all the
    /// logits.
    fn sufficient_top_k(&self) -> Option<usize> {
        let wanted = candidate_count(&self.params).saturating_add(self.banned.len());
        if wanted > limits::TOP_K || self.mask != TokenMask::Off || self.top_logprobs.is_some() {
            return None;
        }
        let Some(repetition) = &self.repetition else { return Some(wanted) };
        // Each token that the host lowers lets one more in, but one that it raises could be any.
        let moved = repetition.token_count() + self.logit_bias.len();
        let enough = wanted + moved <= limits::TOP_K
            && repetition.only_lowers()
            && self.logit_bias.iter().all(|&(_, amount)| amount <= 0.0);
        // Asking for all that it ranks lets the outputs serve after drafts too.
        enough.then_some(limits::TOP_K)
    }

    /// Works out the penalties that would follow each of these drafts.
    pub(crate) fn prepare(&mut self, drafts: &[u32]) {
        self.requested_top_k = self.logits_request().top_k;
        self.bias_after_drafts.clear();
        if self.requested_top_k == 0 || self.repetition.is_some() {
            // The host adjusts these outputs when it draws from them.
            return;
        }
        for (index, token) in drafts.iter().enumerate() {
            let repeated = self.generated.contains(token) || drafts[..index].contains(token);
            let Some(penalty) = self.penalty(repeated) else { return };
            let mut logit_bias = self.bias_after_drafts.last().unwrap_or(&self.logit_bias).clone();
            add_bias(&mut logit_bias, *token, -penalty);
            self.bias_after_drafts.push(logit_bias);
        }
    }

    /// What to ask for the next token, and for the one after each draft that was
    /// [prepared](Self::prepare) for.
    pub(crate) fn logits_requests(&self, drafts: usize) -> impl Iterator<Item = LogitsRequest<'_>> {
        let next = self.logits_request();
        let later = (0..drafts).map(move |index| match self.bias_after_drafts.get(index) {
            Some(logit_bias) => LogitsRequest { logit_bias, ..next },
            None => next,
        });
        std::iter::once(next).chain(later)
    }

    /// Whether an output that was asked for earlier holds all that a draw needs now.
    pub(crate) fn can_draw_from(&self, output: &LogitsOutput) -> bool {
        !output.logits.is_empty()
            || self.sufficient_top_k().is_some_and(|top_k| top_k <= self.requested_top_k)
    }

    /// Draws the token for `position` from the output for one of its requests.
    pub(crate) fn draw(&mut self, output: LogitsOutput, position: usize) -> Result<u32, Error> {
        let LogitsOutput { candidates, logits, .. } = output;
        let share = uniform(self.params.seed, position);
        if logits.is_empty() {
            return self.draw_from_best(candidates, share);
        }
        let Some(top_logprobs) = self.top_logprobs else {
            return self.draw_from_all(logits, share);
        };
        let token = self.draw_from_all(logits.clone(), share)?;
        self.logprobs = Some(Logprobs::of_logits(&logits, token, top_logprobs)?);
        Ok(token)
    }

    fn draw_from_best(&self, mut candidates: Vec<Candidate>, share: f64) -> Result<u32, Error> {
        check_finite(candidates.iter().map(|candidate| candidate.logit))?;
        if let Some(repetition) = &self.repetition {
            for Candidate { token, logit } in &mut candidates {
                *logit = repetition.penalised(*token, *logit) + self.bias_of(*token);
            }
            candidates.sort_unstable_by(Candidate::by_rank);
        }
        candidates.retain(|candidate| {
            candidate.logit.is_finite() && self.banned.binary_search(&candidate.token).is_err()
        });
        candidates.truncate(candidate_count(&self.params));
        choose(&candidates, &self.params, share).ok_or(Error::NoTokenAllowed)
    }

    fn draw_from_all(&self, mut logits: Vec<f32>, share: f64) -> Result<u32, Error> {
        check_finite(logits.iter().copied())?;
        if let Some(repetition) = &self.repetition {
            repetition.penalise(&mut logits);
        }
        for &(token, amount) in &self.logit_bias {
            logits[token as usize] += amount;
        }
        self.forbid(&mut logits);

        let count = candidate_count(&self.params).min(logits.len());
        let token = if count > MOST_RANKED {
            unranked::choose(&logits, &self.params, share)
        } else {
            let possible = all(&logits).filter(|candidate| candidate.logit.is_finite());
            choose(&rank(possible, count), &self.params, share)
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
        let allowed: &[u32] = match &self.mask {
            TokenMask::Off => return,
            TokenMask::Pending => &[],
            TokenMask::Bits(words) => words,
        };
        for (index, logits) in logits.chunks_mut(32).enumerate() {
            let word = allowed.get(index).copied().unwrap_or(0);
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
            }
        }
    }

    fn bias_of(&self, token: u32) -> f32 {
        let found = self.logit_bias.binary_search_by_key(&token, |&(token, _)| token);
        found.map_or(0.0, |index| self.logit_bias[index].1)
    }

    /// What generating a token adds to its penalty, unless there are no such penalties.
    fn penalty(&self, is_repeated: bool) -> Option<f32> {
        let SamplingParams { presence_penalty, frequency_penalty, .. } = self.params;
        let presence = if is_repeated { 0.0 } else { presence_penalty };
        (presence_penalty != 0.0 || frequency_penalty != 0.0)
            .then_some(presence + frequency_penalty)
    }

    /// Counts a token of the output towards the penalties.
    pub(crate) fn record(&mut self, token: u32) {
        if let Some(repetition) = &mut self.repetition {
            repetition.record(token);
        }
        if let Some(penalty) = self.penalty(self.generated.contains(&token)) {
            self.generated.insert(token);
            self.add_bias(token, -penalty);
        }
    }

    pub(crate) fn add_bias(&mut self, token: u32, amount: f32) {
        add_bias(&mut self.logit_bias, token, amount);
    }

    pub(crate) fn ban(&mut self, tokens: &[u32]) {
        self.banned = tokens.to_vec();
        self.banned.sort_unstable();
    }
}

fn add_bias(logit_bias: &mut Vec<(u32, f32)>, token: u32, amount: f32) {
    match logit_bias.binary_search_by_key(&token, |&(token, _)| token) {
        Ok(index) => logit_bias[index].1 += amount,
        Err(index) => logit_bias.insert(index, (token, amount)),
    }
}

/// Refuses logits that give no distribution. Minus infinity is only a token with no chance.
fn check_finite(mut logits: impl Iterator<Item = f32> + Clone) -> Result<(), Error> {
    // NaN fails the comparison too. A fold, unlike `all`, is vectorised.
    let bounded = logits.clone().fold(true, |bounded, logit| bounded & (logit < f32::INFINITY));
    if bounded && logits.any(f32::is_finite) { Ok(()) } else { Err(Error::NotFinite) }
}

#[cfg(test)]
mod tests;

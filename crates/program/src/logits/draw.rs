//! Chooses a token from a row of logits.

use super::ranking::Ranking;
use super::{Candidate, TokenMask, wide};
use crate::limits;

/// The tokens in one word of a bit set.
const WORD: usize = 32;

/// How to choose a token. The stages run in the order of the fields. The first three steer the logits,
/// and the next four cut the distribution.
#[derive(Clone, Copy, Debug)]
pub struct Draw<'a> {
    /// The repetition penalty, if there is one.
    pub repetition: Option<Repetition<'a>>,
    /// Amounts to add to some tokens' logits, in rising order of token. Minus infinity bans a token.
    pub logit_bias: &'a [(u32, f32)],
    /// Bans the tokens that it does not allow. An [asynchronous](crate::Executor::is_asynchronous)
    /// back end leaves it alone in `submit`.
    pub mask: Option<&'a TokenMask>,
    /// Keeps this many of the best tokens. Zero keeps them all.
    pub top_k: usize,
    /// Divides the logits. Zero takes the best token.
    pub temperature: f32,
    /// Drops tokens less likely than this share of the best.
    pub min_p: f32,
    /// Keeps the fewest best tokens that reach this share of the `top_k` tokens' total.
    pub top_p: f32,
    /// The random number, in `[0, 1)`. The token is this far through the mass of those that are kept.
    pub share: f64,
    /// Whether the drawn token's log-probability is wanted.
    pub wants_logprob: bool,
}

/// A penalty on the tokens that the text already holds.
#[derive(Clone, Copy, Debug)]
pub struct Repetition<'a> {
    /// Divides their positive logits, and multiplies the negative ones.
    pub penalty: f32,
    /// A bit for each, as in [`TokenMask::bits`].
    pub tokens: &'a [u32],
}

/// Why a draw gives no token. It concerns that row alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DrawFailure {
    /// One of the model's logits is NaN or plus infinity, or none is finite.
    NotFinite,
    /// The steering has banned every token that had a chance.
    NoTokenAllowed,
}

impl Draw<'_> {
    /// A plain argmax.
    pub const GREEDY: Draw<'static> = Draw {
        repetition: None,
        logit_bias: &[],
        mask: None,
        top_k: 1,
        temperature: 0.0,
        min_p: 0.0,
        top_p: 1.0,
        share: 0.0,
        wants_logprob: false,
    };

    /// The same cuts and random number, for logits that are already steered.
    pub fn unsteered(&self) -> Draw<'static> {
        let Self { top_k, temperature, min_p, top_p, share, wants_logprob, .. } = *self;
        Draw { top_k, temperature, min_p, top_p, share, wants_logprob, ..Draw::GREEDY }
    }

    /// For a *narrow* draw, how many of the best steered tokens decide it. `None` for a *wide* one,
    /// which may keep more than a back end ranks.
    pub fn ranked_count(&self) -> Option<usize> {
        let count = if self.temperature == 0.0 { 1 } else { self.top_k };
        (1..=limits::TOP_K).contains(&count).then_some(count)
    }

    /// Ends a narrow draw, from the [best few](Self::ranked_count) tokens with their steered logits.
    /// It goes through them by rank.
    pub fn choose_ranked(&self, ranked: &[Candidate]) -> Result<u32, DrawFailure> {
        let ranked = &ranked[..ranked.partition_point(|it| it.logit > f32::NEG_INFINITY)];
        let best = ranked.first().ok_or(DrawFailure::NoTokenAllowed)?;
        if self.temperature == 0.0 {
            return Ok(best.token);
        }

        let temperature = f64::from(self.temperature);
        let weight = |other: &Candidate| (f64::from(other.logit - best.logit) / temperature).exp();
        let weights: Vec<f64> = ranked.iter().map(weight).collect();
        let enough = f64::from(self.top_p) * weights.iter().sum::<f64>();
        let mut totals = Vec::with_capacity(weights.len());
        let mut total = 0.0;
        for weight in weights {
            if total > 0.0 && (weight < f64::from(self.min_p) || total >= enough) {
                break;
            }
            total += weight;
            totals.push(total);
        }
        let place = totals.partition_point(|&reached| reached < self.share * total);
        Ok(ranked[place.min(totals.len() - 1)].token)
    }

    pub(super) fn choose(&self, logits: &[f32]) -> Result<u32, DrawFailure> {
        // Even for a row that fails, so that no work on a mask outlasts its step.
        let allowed = self.mask.and_then(TokenMask::bits);
        // NaN fails the comparison too. A fold, unlike `all`, is vectorised.
        let is_bounded = logits.iter().fold(true, |all, &logit| all & (logit < f32::INFINITY));
        if !is_bounded || !logits.iter().any(|logit| logit.is_finite()) {
            return Err(DrawFailure::NotFinite);
        }
        if let Some(count) = self.ranked_count() {
            let mut ranking = Ranking::new(count);
            self.steer(logits, allowed, |first, run| ranking.offer(first, run));
            return self.choose_ranked(&ranking.best);
        }
        let mut steered = Vec::with_capacity(logits.len());
        self.steer(logits, allowed, |_, run| steered.extend_from_slice(run));
        wide::choose(self, &steered).ok_or(DrawFailure::NoTokenAllowed)
    }

    /// Gives `take` the steered logits run by run, each with its first token. They are finite, or minus
    /// infinity for a token that has no chance.
    fn steer(&self, logits: &[f32], allowed: Option<&[u32]>, mut take: impl FnMut(u32, &[f32])) {
        let Repetition { penalty, tokens } =
            self.repetition.unwrap_or(Repetition { penalty: 1.0, tokens: &[] });
        let mut biases = self.logit_bias;
        for (index, run) in logits.chunks(WORD).enumerate() {
            let first = (index * WORD) as u32;
            let word = |words: &[u32]| words.get(index).copied().unwrap_or(0);
            let repeated = word(tokens);
            let allowed = allowed.map_or(u32::MAX, word);
            let biased = biases.iter().take_while(|bias| bias.0 - first < WORD as u32).count();
            if repeated == 0 && biased == 0 && allowed == u32::MAX {
                take(first, run);
                continue;
            }

            let mut steered = [0.0; WORD];
            let steered = &mut steered[..run.len()];
            for (bit, (steered, &logit)) in steered.iter_mut().zip(run).enumerate() {
                *steered = if repeated >> bit & 1 == 1 { penalised(logit, penalty) } else { logit };
            }
            for &(token, amount) in &biases[..biased] {
                steered[(token - first) as usize] += amount;
            }
            biases = &biases[biased..];
            for (bit, logit) in steered.iter_mut().enumerate() {
                let has_chance = allowed >> bit & 1 == 1 && *logit > f32::NEG_INFINITY;
                *logit = if has_chance { logit.min(f32::MAX) } else { f32::NEG_INFINITY };
            }
            take(first, steered);
        }
    }
}

fn penalised(logit: f32, penalty: f32) -> f32 {
    let scaled = if logit > 0.0 { logit / penalty } else { logit * penalty };
    // An extreme penalty must not overflow, which would rule the token out.
    if logit.is_finite() { scaled.clamp(f32::MIN, f32::MAX) } else { logit }
}

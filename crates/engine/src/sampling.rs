//! Chooses each generated token from the back end's ranking.

use std::collections::HashSet;

use ninfer_program::{Candidate, Pick, Selection, limits};

use crate::Error;

/// How tokens are drawn. The stages run in the order of the fields.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// Divides the positive logit, and multiplies the negative one, of each token that the prompt or
    /// the output holds. One leaves them alone.
    pub repetition_penalty: f32,
    /// Subtracted from the logit of each token that has been generated.
    pub presence_penalty: f32,
    /// Subtracted once for each time that a token has been generated.
    pub frequency_penalty: f32,
    /// Keeps this many of the best tokens, and at least one.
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

    fn candidates(&self) -> usize {
        if self.temperature == 0.0 { 1 } else { self.top_k.max(1) }
    }
}

/// What the model itself thought of one generated token, before any penalty, bias or restriction.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LogProbs {
    /// The log-probability of the token that was drawn.
    pub drawn: f32,
    /// The likeliest tokens with theirs, best first.
    pub top: Vec<(u32, f32)>,
}

/// One generation's settings and the penalties that it has run up.
#[derive(Debug)]
pub(crate) struct Sampler {
    settings: Sampling,
    /// Penalties and biases together, in rising order of token.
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
    pub(crate) fn new(settings: Sampling) -> Self {
        Self {
            settings,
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
    pub(crate) fn pick(&self) -> Pick<'_> {
        let wanted = self.settings.candidates().saturating_add(self.banned.len());
        let all_logits =
            wanted > limits::TOP || self.allowed.is_some() || self.alternatives.is_some();
        let top = if all_logits { 0 } else { wanted };
        Pick { adjustments: &self.adjustments, top, target: None, all_logits }
    }

    /// Works out the penalties that would follow each of these drafts.
    pub(crate) fn anticipate(&mut self, drafts: &[u32]) {
        self.asked_top = self.pick().top;
        self.anticipated.clear();
        for (index, token) in drafts.iter().enumerate() {
            let repeated = self.generated.contains(token) || drafts[..index].contains(token);
            let Some(penalty) = self.settings.penalty(repeated) else { return };
            let mut adjustments = self.anticipated.last().unwrap_or(&self.adjustments).clone();
            adjust(&mut adjustments, *token, -penalty);
            self.anticipated.push(adjustments);
        }
    }

    /// The picks for the next token, and for the one after each anticipated draft.
    pub(crate) fn picks(&self, drafts: usize) -> impl Iterator<Item = Pick<'_>> {
        let later = (0..drafts).map(|index| Pick {
            adjustments: self.anticipated.get(index).unwrap_or(&self.adjustments),
            ..self.pick()
        });
        std::iter::once(self.pick()).chain(later)
    }

    /// Whether an answer to an earlier pick holds all that a draw needs now.
    pub(crate) fn can_use(&self, answer: &Selection) -> bool {
        let pick = self.pick();
        !answer.logits.is_empty() || !pick.all_logits && pick.top <= self.asked_top
    }

    /// Draws the token for `position` from the answer to [`pick`](Self::pick).
    pub(crate) fn draw(&mut self, selection: Selection, position: usize) -> Result<u32, Error> {
        let Selection { mut candidates, mut logits, .. } = selection;
        let permitted = |candidate: &Candidate| self.permits(candidate.token);
        if logits.is_empty() {
            candidates.retain(permitted);
            candidates.truncate(self.settings.candidates());
        } else {
            candidates = rank(all(&logits).filter(permitted), self.settings.candidates());
        }
        let token = self.choose(&candidates, position)?;
        if let Some(count) = self.alternatives {
            self.adjustments.iter().for_each(|&(token, amount)| logits[token as usize] -= amount);
            self.log_probs = Some(log_probs(&logits, token, count));
        }
        Ok(token)
    }

    fn permits(&self, token: u32) -> bool {
        let word = |bits: &Vec<u32>| bits.get(token as usize / 32).copied().unwrap_or(0);
        self.allowed.as_ref().is_none_or(|bits| word(bits) >> (token % 32) & 1 == 1)
            && self.banned.binary_search(&token).is_err()
    }

    fn choose(&self, ranked: &[Candidate], position: usize) -> Result<u32, Error> {
        let Sampling { temperature, min_p, top_p, seed, .. } = self.settings;
        let best = ranked.first().filter(|best| best.logit.is_finite()).ok_or(Error::NotFinite)?;
        if temperature == 0.0 {
            return Ok(best.token);
        }

        let weight = |other: &Candidate| {
            (f64::from(other.logit - best.logit) / f64::from(temperature)).exp()
        };
        let weights: Vec<f64> = ranked.iter().map(weight).collect();
        let enough = f64::from(top_p) * weights.iter().sum::<f64>();
        let mut totals = vec![weights[0]];
        for &weight in &weights[1..] {
            let total = totals[totals.len() - 1];
            if weight < f64::from(min_p) || total >= enough {
                break;
            }
            totals.push(total + weight);
        }
        let threshold = uniform(seed, position) * totals[totals.len() - 1];
        Ok(ranked[totals.partition_point(|&total| total < threshold)].token)
    }

    /// Counts a token of the output towards the penalties.
    pub(crate) fn record(&mut self, token: u32) {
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

fn all(logits: &[f32]) -> impl Iterator<Item = Candidate> {
    (0..).zip(logits).map(|(token, &logit)| Candidate { token, logit })
}

/// The best `count`, in order. Few candidates beat the worst of those kept so far, so most cost one
/// comparison.
fn rank(candidates: impl Iterator<Item = Candidate>, count: usize) -> Vec<Candidate> {
    let mut kept = Vec::new();
    let mut floor = f32::NEG_INFINITY;
    for candidate in candidates {
        if candidate.logit < floor {
            continue;
        }
        kept.push(candidate);
        if kept.len() > count.saturating_mul(4).max(256) {
            floor = kept.select_nth_unstable_by(count, Candidate::by_rank).1.logit;
            kept.truncate(count);
        }
    }
    kept.sort_unstable_by(Candidate::by_rank);
    kept.truncate(count);
    kept
}

fn log_probs(logits: &[f32], drawn: u32, count: usize) -> LogProbs {
    let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let sum: f64 = logits.iter().map(|logit| f64::from((logit - largest).exp())).sum();
    let of = |logit: f32| logit - largest - sum.ln() as f32;
    let top = rank(all(logits), count).into_iter().map(|best| (best.token, of(best.logit)));
    LogProbs { drawn: of(logits[drawn as usize]), top: top.collect() }
}

/// A number in `[0, 1)`. SplitMix64 is spelled out so that a seed's output never depends on a
/// library's version.
fn uniform(seed: u64, position: usize) -> f64 {
    fn mix(state: u64) -> u64 {
        let z = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    }
    (mix(mix(seed) ^ position as u64) >> 11) as f64 / (1u64 << 53) as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: Sampling = Sampling { top_k: 4, temperature: 1.0, ..Sampling::GREEDY };

    /// How often each of four tokens is drawn, when their probabilities are 0.1, 0.4, 0.2 and 0.3.
    fn assert_shares(settings: Sampling, expected: [f64; 4]) {
        const DRAWS: usize = 40_000;
        let mut sampler = Sampler::new(settings);
        let logits = [0.1f32, 0.4, 0.2, 0.3].map(f32::ln);
        let pick = sampler.pick();
        let selection = Selection {
            candidates: rank(all(&logits), pick.top),
            logits: if pick.all_logits { logits.to_vec() } else { Vec::new() },
            target_log_prob: None,
        };
        let mut counts = [0; 4];
        for position in 0..DRAWS {
            counts[sampler.draw(selection.clone(), position).unwrap() as usize] += 1;
        }
        for (count, expected) in counts.into_iter().zip(expected) {
            let share = f64::from(count) / DRAWS as f64;
            let sigma = (expected * (1.0 - expected) / DRAWS as f64).sqrt();
            assert!((share - expected).abs() <= 4.0 * sigma, "{settings:?}: {counts:?}");
        }
    }

    #[test]
    fn draws_follow_the_filtered_distribution() {
        let best_two = [0.0, 4.0 / 7.0, 0.0, 3.0 / 7.0];
        assert_shares(PLAIN, [0.1, 0.4, 0.2, 0.3]);
        assert_shares(Sampling { top_k: 1000, ..PLAIN }, [0.1, 0.4, 0.2, 0.3]);
        assert_shares(
            Sampling { temperature: 0.5, ..PLAIN },
            [1.0, 16.0, 4.0, 9.0].map(|x| x / 30.0),
        );
        assert_shares(Sampling { top_k: 2, ..PLAIN }, best_two);
        assert_shares(Sampling { min_p: 0.6, ..PLAIN }, best_two);
        assert_shares(Sampling { top_p: 0.65, ..PLAIN }, best_two);
        assert_shares(Sampling { top_p: 0.0, ..PLAIN }, [0.0, 1.0, 0.0, 0.0]);
        assert_shares(Sampling { temperature: 0.0, ..PLAIN }, [0.0, 1.0, 0.0, 0.0]);
    }

    #[test]
    fn top_p_is_a_share_of_the_top_k_total() {
        assert_shares(Sampling { top_k: 2, top_p: 0.5, ..PLAIN }, [0.0, 1.0, 0.0, 0.0]);
    }

    #[test]
    fn penalties_count_presence_once_and_frequency_each_time() {
        let settings = Sampling { presence_penalty: 1.5, frequency_penalty: 0.25, ..PLAIN };
        let mut sampler = Sampler::new(settings);
        [9, 2, 9, 9].into_iter().for_each(|token| sampler.record(token));
        assert_eq!(sampler.pick().adjustments, [(2, -1.75), (9, -2.25)]);
    }

    #[test]
    fn ranking_in_pieces_equals_a_full_sort() {
        let mut rng = fastrand::Rng::with_seed(1);
        let logits: Vec<f32> = (0..5000).map(|_| f32::from(rng.u8(..))).collect();
        let mut sorted: Vec<_> = all(&logits).collect();
        sorted.sort_by(Candidate::by_rank);
        for count in [0, 1, 20, 700, 5000] {
            assert_eq!(rank(all(&logits), count), sorted[..count]);
        }
    }

    #[test]
    fn log_probabilities_ignore_what_steered_the_draw() {
        let mut sampler = Sampler::new(Sampling::GREEDY);
        sampler.adjust(0, 1.0);
        sampler.ban(&[3]);
        (sampler.allowed, sampler.alternatives) = (Some(vec![0b1101]), Some(1));
        let logits = vec![0.1f32.ln() + 1.0, 0.4f32.ln(), 0.2f32.ln(), 0.3f32.ln()];
        assert_eq!(sampler.draw(Selection { logits, ..Selection::default() }, 0).unwrap(), 0);
        let LogProbs { drawn, top } = sampler.log_probs.unwrap();
        assert!((drawn.exp() - 0.1).abs() < 1e-6 && (top[0].1.exp() - 0.4).abs() < 1e-6);
        assert_eq!((top.len(), top[0].0), (1, 1));
    }

    #[test]
    fn seeds_give_unrelated_draws() {
        let draws = |seed| (0..4).map(|position| uniform(seed, position)).collect::<Vec<_>>();
        assert!(draws(0).iter().all(|draw| !draws(1).contains(draw)));
    }

    #[test]
    fn a_nan_is_an_error() {
        let candidates = rank(all(&[f32::NAN]), 1);
        let selection = Selection { candidates, ..Selection::default() };
        assert!(matches!(Sampler::new(PLAIN).draw(selection, 0), Err(Error::NotFinite)));
    }
}

//! Chooses each generated token from the back end's ranking.

use ninfer_program::{Candidate, Pick, Selection, limits};

use crate::Error;

/// How tokens are drawn. The stages run in the order of the fields.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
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
        presence_penalty: 0.0,
        frequency_penalty: 0.0,
        top_k: 1,
        temperature: 0.0,
        min_p: 0.0,
        top_p: 1.0,
        seed: 0,
    };

    fn candidates(&self) -> usize {
        if self.temperature == 0.0 { 1 } else { self.top_k.max(1) }
    }
}

/// One generation's settings and the penalties that it has run up.
#[derive(Debug)]
pub(crate) struct Sampler {
    settings: Sampling,
    /// In rising order of token.
    penalties: Vec<(u32, f32)>,
}

impl Sampler {
    pub(crate) fn new(settings: Sampling) -> Self {
        Self { settings, penalties: Vec::new() }
    }

    /// What to ask the back end for.
    pub(crate) fn pick(&self) -> Pick<'_> {
        let wanted = self.settings.candidates();
        let all_logits = wanted > limits::TOP;
        let top = if all_logits { 0 } else { wanted };
        Pick { adjustments: &self.penalties, top, target: None, all_logits }
    }

    /// Draws the token for `position` from the answer to [`pick`](Self::pick).
    pub(crate) fn draw(&self, selection: Selection, position: usize) -> Result<u32, Error> {
        let Sampling { temperature, min_p, top_p, seed, .. } = self.settings;
        let ranked = match selection.logits.is_empty() {
            true => selection.candidates,
            false => rank(&selection.logits, self.settings.candidates()),
        };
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
        let Sampling { presence_penalty, frequency_penalty, .. } = self.settings;
        if presence_penalty == 0.0 && frequency_penalty == 0.0 {
            return;
        }
        match self.penalties.binary_search_by_key(&token, |&(token, _)| token) {
            Ok(index) => self.penalties[index].1 -= frequency_penalty,
            Err(index) => {
                self.penalties.insert(index, (token, -presence_penalty - frequency_penalty))
            }
        }
    }
}

fn rank(logits: &[f32], count: usize) -> Vec<Candidate> {
    let mut all: Vec<_> =
        (0..).zip(logits).map(|(token, &logit)| Candidate { token, logit }).collect();
    if count < all.len() {
        all.select_nth_unstable_by(count, Candidate::by_rank);
        all.truncate(count);
    }
    all.sort_unstable_by(Candidate::by_rank);
    all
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
        let sampler = Sampler::new(settings);
        let logits = [0.1f32, 0.4, 0.2, 0.3].map(f32::ln);
        let pick = sampler.pick();
        let selection = Selection {
            candidates: rank(&logits, pick.top),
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
    fn seeds_give_unrelated_draws() {
        let draws = |seed| (0..4).map(|position| uniform(seed, position)).collect::<Vec<_>>();
        assert!(draws(0).iter().all(|draw| !draws(1).contains(draw)));
    }

    #[test]
    fn a_nan_is_an_error() {
        let selection = Selection { candidates: rank(&[f32::NAN], 1), ..Selection::default() };
        assert!(matches!(Sampler::new(PLAIN).draw(selection, 0), Err(Error::NotFinite)));
    }
}

//! Draws from much of the vocabulary, in time that is linear in it.
//!
//! `top_k` and `top_p` each keep the best tokens down to some rank, so all that is needed of the
//! ranking is the last token that is kept. The draw then goes through the kept tokens in the order of their ids.

use ninfer_program::Candidate;
use ninfer_sampling::SamplingParams;

use super::draw::candidate_count;
use super::rank::all;

/// Equal ranges of logits, by which a cut is first narrowed down.
const BUCKETS: usize = 1024;

/// Like [`draw::choose`](super::draw::choose), for a temperature above zero. Tokens whose logits
/// are not finite are never drawn.
pub(super) fn choose(logits: &[f32], params: &SamplingParams, share: f64) -> Option<u32> {
    let SamplingParams { temperature, min_p, top_p, .. } = *params;
    let ranking = Ranking::new(logits)?;
    let weight = |&logit: &f32| {
        if logit.is_finite() { ((logit - ranking.best) / temperature).exp() } else { 0.0 }
    };
    let mut weights: Vec<f32> = logits.iter().map(weight).collect();

    let top_k = candidate_count(params);
    if top_k < logits.len() {
        let last = ranking.reaching(top_k as f64, |_| 1.0);
        ranking.drop_after(last, &mut weights);
    }
    if top_p < 1.0 {
        let enough = f64::from(top_p) * total(&weights);
        let last = ranking.reaching(enough, |token| f64::from(weights[token as usize]));
        ranking.drop_after(last, &mut weights);
    }
    // The best token weighs one, and is always kept.
    let least = min_p.min(1.0);
    for weight in &mut weights {
        *weight = if *weight < least { 0.0 } else { *weight };
    }

    let mut left = share * total(&weights);
    let mut drawn = None;
    for (token, &weight) in (0..).zip(&weights).filter(|&(_, &weight)| weight > 0.0) {
        drawn = Some(token);
        left -= f64::from(weight);
        if left < 0.0 {
            break;
        }
    }
    drawn
}

fn total(weights: &[f32]) -> f64 {
    weights.iter().copied().map(f64::from).sum()
}

/// The order of the finite logits. It finds a cut without sorting them.
struct Ranking<'a> {
    logits: &'a [f32],
    best: f32,
    worst: f32,
}

impl<'a> Ranking<'a> {
    /// `None` if no logit is finite.
    fn new(logits: &'a [f32]) -> Option<Self> {
        let mut best = f32::NEG_INFINITY;
        let mut worst = f32::INFINITY;
        for &logit in logits.iter().filter(|logit| logit.is_finite()) {
            best = if logit > best { logit } else { best };
            worst = if logit < worst { logit } else { worst };
        }
        best.is_finite().then_some(Self { logits, best, worst })
    }

    /// The last of the fewest best tokens whose masses reach `enough`, or of all if none do.
    fn reaching(&self, mut enough: f64, mass: impl Fn(u32) -> f64) -> Candidate {
        let scale = BUCKETS as f32 / (self.best - self.worst);
        let bucket =
            |logit: f32| usize::from(((self.best - logit) * scale) as u16).min(BUCKETS - 1);
        let possible = || all(self.logits).filter(|candidate| candidate.logit.is_finite());
        let mut masses = [0.0; BUCKETS];
        for Candidate { token, logit } in possible() {
            masses[bucket(logit)] += mass(token);
        }
        let last_bucket = masses.iter().rposition(|&mass| mass > 0.0).unwrap_or(0);
        let mut cut_bucket = 0;
        while cut_bucket < last_bucket && masses[cut_bucket] < enough {
            enough -= masses[cut_bucket];
            cut_bucket += 1;
        }

        // A bucket may hold every token, so it is halved rather than sorted.
        let mut members: Vec<_> = possible().filter(|it| bucket(it.logit) == cut_bucket).collect();
        let mut rest = members.as_mut_slice();
        while rest.len() > 1 {
            let middle = rest.len() / 2;
            rest.select_nth_unstable_by(middle, Candidate::by_rank);
            let (better, worse) = rest.split_at_mut(middle);
            let better_mass: f64 = better.iter().map(|candidate| mass(candidate.token)).sum();
            if better_mass >= enough {
                rest = better;
            } else {
                enough -= better_mass;
                rest = worse;
            }
        }
        rest[0]
    }

    /// Takes the weight of each token that ranks after `last`.
    fn drop_after(&self, last: Candidate, weights: &mut [f32]) {
        for (Candidate { token, logit }, weight) in all(self.logits).zip(weights) {
            let kept = (logit > last.logit) | (logit == last.logit) & (token <= last.token);
            *weight = if kept { *weight } else { 0.0 };
        }
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::super::draw;
    use super::super::rank::rank;
    use super::*;

    /// Evenly spaced shares fall on each token in proportion to its chance, give or take one.
    #[test]
    fn each_token_has_the_chance_that_a_sorted_draw_gives_it() {
        const SHARES: u32 = 1000;
        for seed in 0..150 {
            let mut rng = Rng::with_seed(seed);
            // Few levels make ties, and an outlier crowds the others into one bucket.
            let levels = rng.choice([1, 5, 10_000]).unwrap();
            let level = |rng: &mut Rng| rng.u32(..levels) as f32 * 6.0 / levels as f32 - 3.0;
            let mut logits: Vec<f32> = (0..rng.usize(3..70)).map(|_| level(&mut rng)).collect();
            logits[0] = rng.choice([0.0, -1e6, f32::MIN]).unwrap();
            logits[1] = rng.choice([-0.0, f32::NEG_INFINITY]).unwrap();
            let params = SamplingParams {
                top_k: rng.usize(..80) * rng.usize(..2),
                temperature: 0.2 + rng.f32(),
                top_p: rng.choice([0.0, 0.37, 0.913, 1.0]).unwrap(),
                min_p: rng.choice([0.0, 0.1, 1.0]).unwrap(),
                ..SamplingParams::GREEDY
            };
            let ranked =
                rank(all(&logits).filter(|it| it.logit.is_finite()), candidate_count(&params));
            let mut counts = vec![[0_u32; 2]; logits.len()];
            for step in 0..SHARES {
                let share = (f64::from(step) + 0.5) / f64::from(SHARES);
                counts[choose(&logits, &params, share).unwrap() as usize][0] += 1;
                counts[draw::choose(&ranked, &params, share).unwrap() as usize][1] += 1;
            }
            assert!(counts.iter().all(|[a, b]| a.abs_diff(*b) <= 1), "seed {seed}: {counts:?}");
        }
    }
}

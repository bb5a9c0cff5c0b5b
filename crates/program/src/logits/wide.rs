//! Draws from much of the vocabulary, without sorting it.
//!
//! A token's *depth* is how far its logit lies below the best, as a 22-bit share of the range in which
//! tokens have a chance. Its *weight* is an integer that follows from its depth. `top_k` and `top_p`
//! each keep the tokens down to some depth, which two histograms find. The draw then goes through
//! the kept tokens in the order of their ids.
//!
//! Each operation is on integers, or is one that IEEE 754 rounds in one way. So kernels that sum in
//! any order draw the same token as this code. kernels/cuda/select/wide.cu mirrors it.

use std::f32::consts::{LN_2, LOG2_E};

use super::Draw;

/// The bits of a depth that one histogram tells apart.
const BUCKET_BITS: u32 = 11;
const BUCKETS: usize = 1 << BUCKET_BITS;
/// A token of this depth or more has no chance.
const DEPTHS: u32 = 1 << (2 * BUCKET_BITS);
/// The best token weighs two to this power.
const WEIGHT_BITS: u32 = 38;
/// This many temperatures below the best logit, a weight has fallen to zero.
const REACH: f32 = 27.0;
/// Temperatures and ranges stay between this and its inverse, so that their quotients are finite.
const TINY: f32 = 1e-20;

/// A wide draw's settings, in the form that its arithmetic takes.
#[derive(Clone, Copy, Debug)]
pub struct WideCuts {
    /// How many tokens to keep, unless that is all of them.
    pub top_k: Option<u32>,
    /// Their share to keep, in units of 2⁻⁶⁴, unless that is all of it.
    pub top_p: Option<u64>,
    /// The least weight that is kept.
    pub least_weight: u64,
    /// Positive and finite.
    pub temperature: f32,
    /// The random number, in units of 2⁻⁶⁴.
    pub share: u64,
}

impl WideCuts {
    /// Those of a draw from `vocab` tokens.
    pub fn new(draw: &Draw<'_>, vocab: usize) -> Self {
        let fixed = |share: f64, bits: u32| (share * 2f64.powi(bits as i32)) as u64;
        Self {
            top_k: (1..vocab).contains(&draw.top_k).then_some(draw.top_k as u32),
            top_p: (draw.top_p < 1.0).then(|| fixed(draw.top_p.into(), 64)),
            least_weight: fixed(draw.min_p.min(1.0).into(), WEIGHT_BITS),
            temperature: if draw.temperature > TINY { draw.temperature.min(1e20) } else { TINY },
            share: fixed(draw.share, 64),
        }
    }
}

/// From logits to depths, and from those to weights.
#[derive(Clone, Copy)]
struct Scale {
    best: f32,
    depths_per_logit: f32,
    halvings_per_depth: f32,
}

impl Scale {
    /// `None` if no logit is finite.
    fn new(logits: &[f32], temperature: f32) -> Option<Self> {
        let mut best = f32::NEG_INFINITY;
        let mut worst = f32::INFINITY;
        for &logit in logits.iter().filter(|&&logit| logit > f32::NEG_INFINITY) {
            best = if logit > best { logit } else { best };
            worst = if logit < worst { logit } else { worst };
        }
        let range = (best - worst).max(TINY).min(REACH * temperature);
        // Rounding must not carry the worst token out of the depths.
        let depths_per_logit = (DEPTHS - 2) as f32 / range;
        let halvings_per_depth = LOG2_E / (depths_per_logit * temperature);
        best.is_finite().then_some(Self { best, depths_per_logit, halvings_per_depth })
    }

    fn depth(self, logit: f32) -> u32 {
        ((self.best - logit) * self.depths_per_logit).min(DEPTHS as f32) as u32
    }

    /// The exponential is spelled out, to five digits, since libraries round theirs differently.
    fn weight(self, depth: u32) -> u64 {
        let halvings = depth as f32 * self.halvings_per_depth;
        let whole = (halvings + 0.5) as i32;
        let x = (whole as f32 - halvings) * LN_2;
        let terms = [1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
        let rest = terms.into_iter().fold(1.0 / 120.0, |sum: f32, term| sum * x + term);
        let mantissa = (rest * (1 << 23) as f32) as i32 as u64;
        if depth < DEPTHS { mantissa << (WEIGHT_BITS - 23) >> whole } else { 0 }
    }
}

/// Keeps the tokens that are less deep than `depth`, and the first `ties` of those at it.
struct Cut {
    depth: u32,
    ties: u64,
}

impl Cut {
    /// The fewest best tokens whose masses reach `enough`, which is positive; `None` if all fall short.
    fn reaching(depths: &[u32], mut enough: u64, mass: impl Fn(usize) -> u64) -> Option<Self> {
        let mut found = 0;
        for shift in [BUCKET_BITS, 0] {
            let mut masses = [0; BUCKETS];
            for (token, &depth) in depths.iter().enumerate() {
                if depth >> shift >> BUCKET_BITS == found {
                    masses[(depth >> shift) as usize % BUCKETS] += mass(token);
                }
            }
            let mut bucket = 0;
            while *masses.get(bucket)? < enough {
                enough -= masses[bucket];
                bucket += 1;
            }
            found = found << BUCKET_BITS | bucket as u32;
        }
        let tied = depths.iter().position(|&depth| depth == found)?;
        Some(Self { depth: found, ties: enough.div_ceil(mass(tied)) })
    }

    fn drop_rest(mut self, depths: &[u32], weights: &mut [u64]) {
        for (&depth, weight) in depths.iter().zip(weights) {
            if depth == self.depth && self.ties > 0 {
                self.ties -= 1;
            } else {
                *weight = if depth < self.depth { *weight } else { 0 };
            }
        }
    }
}

/// `share` of the weights' sum, rounded down.
fn part_of(weights: &[u64], share: u64) -> u64 {
    let total = weights.iter().fold(0, |total: u64, &weight| total.wrapping_add(weight));
    ((u128::from(total) * u128::from(share)) >> 64) as u64
}

/// The token that `draw` gives for logits that are already steered; `None` if none is finite.
pub(super) fn choose(draw: &Draw<'_>, logits: &[f32]) -> Option<u32> {
    let cuts = WideCuts::new(draw, logits.len());
    let scale = Scale::new(logits, cuts.temperature)?;
    let depths: Vec<u32> = logits.iter().map(|&logit| scale.depth(logit)).collect();
    let mut weights: Vec<u64> = depths.iter().map(|&depth| scale.weight(depth)).collect();

    if let Some(cut) = cuts.top_k.and_then(|count| Cut::reaching(&depths, count.into(), |_| 1)) {
        cut.drop_rest(&depths, &mut weights);
    }
    if let Some(top_p) = cuts.top_p {
        let enough = part_of(&weights, top_p).max(1);
        Cut::reaching(&depths, enough, |token| weights[token])?.drop_rest(&depths, &mut weights);
    }
    for weight in weights.iter_mut().filter(|weight| **weight < cuts.least_weight) {
        *weight = 0;
    }

    let passed = part_of(&weights, cuts.share);
    let mut reached = 0;
    let drawn = weights.iter().position(|weight| {
        reached += weight;
        reached > passed
    });
    drawn.map(|token| token as u32)
}

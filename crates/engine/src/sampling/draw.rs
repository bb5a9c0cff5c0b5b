//! Draws one of the ranked candidates.

use ninfer_program::Candidate;
use ninfer_sampling::SamplingParams;

/// How many of the best tokens a draw depends on.
pub(super) fn candidate_count(params: &SamplingParams) -> usize {
    match params.top_k {
        _ if params.temperature == 0.0 => 1,
        0 => usize::MAX,
        top_k => top_k,
    }
}

/// The token at `share` of the way through those that the parameters keep. `ranked` holds the
/// `top_k` best; `None` if it is empty.
pub(super) fn choose(ranked: &[Candidate], params: &SamplingParams, share: f64) -> Option<u32> {
    let SamplingParams { temperature, min_p, top_p, .. } = *params;
    let best = ranked.first()?;
    if temperature == 0.0 {
        return Some(best.token);
    }

    let weight =
        |other: &Candidate| (f64::from(other.logit - best.logit) / f64::from(temperature)).exp();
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
    let threshold = share * totals[totals.len() - 1];
    Some(ranked[totals.partition_point(|&total| total < threshold)].token)
}

/// A number in `[0, 1)`. SplitMix64 is spelled out so that a seed's output never depends on a
/// library's version.
pub(super) fn uniform(seed: u64, position: usize) -> f64 {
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

    #[test]
    fn seeds_give_unrelated_draws() {
        let draws = |seed| (0..4).map(|position| uniform(seed, position)).collect::<Vec<_>>();
        assert!(draws(0).iter().all(|draw| !draws(1).contains(draw)));
    }
}

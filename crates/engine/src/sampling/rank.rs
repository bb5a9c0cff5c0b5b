//! Finds the best few of many logits.

use ninfer_program::Candidate;

pub(super) fn all(logits: &[f32]) -> impl Iterator<Item = Candidate> {
    (0..).zip(logits).map(|(token, &logit)| Candidate { token, logit })
}

/// The best `count`, in order. Few candidates beat the worst of those kept so far, so most cost one
/// comparison.
pub(super) fn rank(candidates: impl Iterator<Item = Candidate>, count: usize) -> Vec<Candidate> {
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

#[cfg(test)]
mod tests {
    use super::*;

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
}

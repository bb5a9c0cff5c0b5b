//! The overlapping windows in which a long text is scored.

use std::ops::Range;

/// One run from empty state.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ScoringWindow {
    /// The tokens that the run sees.
    pub input: Range<usize>,
    /// Those of them that it scores: a suffix.
    pub targets: Range<usize>,
}

/// Windows of at most `context` tokens that score every token but the first exactly once. Each
/// ends `stride` after the last, which must be at least 1 and less than `context`.
pub fn windows(
    tokens: usize,
    context: usize,
    stride: usize,
) -> impl Iterator<Item = ScoringWindow> {
    assert!((1..context).contains(&stride), "a window must see a token before its first target");
    let first = (tokens > 1).then(|| 1..tokens.min(context));
    let next = move |last: &Range<usize>| {
        (last.end < tokens).then(|| last.end..tokens.min(last.end + stride))
    };
    std::iter::successors(first, next).map(move |targets| ScoringWindow {
        input: targets.end.saturating_sub(context)..targets.end,
        targets,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_last_window_gets_more_history() {
        let all: Vec<_> = windows(13, 8, 4).map(|window| (window.input, window.targets)).collect();
        assert_eq!(all, [(0..8, 1..8), (4..12, 8..12), (5..13, 12..13)]);
    }

    #[test]
    fn every_token_but_the_first_is_scored_once() {
        for tokens in 0..30 {
            for (context, stride) in [(2, 1), (8, 7), (8, 3), (64, 32)] {
                let scored = windows(tokens, context, stride).flat_map(|window| window.targets);
                assert!(scored.eq(1..tokens), "{tokens} tokens, {context}/{stride}");
            }
        }
    }
}

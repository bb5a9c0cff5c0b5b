//! Draft tokens without a model: text that has occurred before is guessed to go on as it did then.

use std::collections::HashMap;

use crate::content::CacheKey;

/// Tokens that must match. With fewer, guesses are wrong more often than they pay.
const ORDER: usize = 3;

#[derive(Default)]
pub(crate) struct Ngrams {
    /// The position after each n-gram's latest occurrence.
    latest: HashMap<[CacheKey; ORDER], usize>,
    /// The n-grams that end before this position are in `latest`.
    indexed: usize,
}

impl Ngrams {
    /// Up to `most` tokens to follow `keys`, which only ever grow. A longer match earns more.
    pub(crate) fn propose(&mut self, keys: &[CacheKey], most: usize) -> Vec<u32> {
        let before = |end: usize| keys[..end].last_chunk().copied();
        self.latest.extend((self.indexed..keys.len()).filter_map(|end| Some((before(end)?, end))));
        self.indexed = keys.len();
        let Some(&next) = before(keys.len()).and_then(|last| self.latest.get(&last)) else {
            return Vec::new();
        };
        let pairs = keys[..next].iter().rev().zip(keys.iter().rev()).take(most);
        let matched = pairs.take_while(|(then, now)| then == now).count();
        // What followed may reach the present, and then it repeats. A picture's keys are no tokens.
        keys[next..].iter().cycle().take(matched).map_while(|&key| key.try_into().ok()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn propose(keys: &[CacheKey], most: usize) -> Vec<u32> {
        Ngrams::default().propose(keys, most)
    }

    #[test]
    fn the_latest_occurrence_is_followed_as_far_as_it_matched() {
        assert_eq!(propose(&[1, 2, 3, 9, 1, 2, 3, 4, 5, 6, 7, 1, 2, 3], 8), [4, 5, 6]);
        assert_eq!(propose(&[0, 1, 2, 3, 4, 5, 6, 7, 8, 0, 1, 2, 3], 8), [4, 5, 6, 7]);
        assert_eq!(propose(&[0, 1, 2, 3, 4, 5, 6, 7, 8, 0, 1, 2, 3], 2), [4, 5]);
        assert_eq!(propose(&[1, 2, 1, 2, 1, 2, 1], 8), [2, 1, 2, 1, 2]);
    }

    #[test]
    fn new_text_short_text_and_pictures_give_no_proposal() {
        assert!(propose(&[1, 2, 3, 9, 2, 3], 8).is_empty());
        assert!(propose(&[1], 8).is_empty());
        assert_eq!(propose(&[1, 2, 3, 4, u64::MAX, 1, 2, 3], 8), [4]);
    }
}

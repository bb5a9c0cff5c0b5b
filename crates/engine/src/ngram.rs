//! Draft tokens without a model: text that has occurred before is guessed to go on as it did then.

use crate::content::CacheKey;

/// Tokens that must match. With fewer, guesses are wrong more often than they pay.
const ORDER: usize = 3;
/// A match is measured back over this many tokens at most.
const LONGEST_MATCH: usize = 16;
/// The table has at least this many places for each token, so that few n-grams displace another.
const PLACES_PER_TOKEN: usize = 4;
const LEAST_PLACES: usize = 1 << 12;

/// Earlier text that ends as the present text does.
#[derive(Clone, Copy)]
struct Match {
    /// The position after it.
    next: usize,
    length: usize,
}

#[derive(Default)]
pub(crate) struct Ngrams {
    /// By an n-gram's hash, the position after its latest occurrence. One that displaces another only
    /// costs a guess, so this needs no more than a plain table, which takes in a long prompt quickly.
    latest: Vec<u32>,
    /// The n-grams that end before this position are in `latest`.
    indexed: usize,
    /// The length of the text that has been followed.
    followed: usize,
    found: Option<Match>,
}

impl Ngrams {
    /// Follows `keys`, which only ever grow. For each new one that there was a guess for, `score` gets
    /// the length of the match and whether the guess was right.
    pub(crate) fn follow(&mut self, keys: &[CacheKey], mut score: impl FnMut(usize, bool)) {
        // A prompt is only looked up in.
        let first = if self.followed == 0 { keys.len() } else { self.followed + 1 };
        for end in first..=keys.len() {
            // A match is kept while it holds, since a later occurrence of its last few tokens is
            // less likely to be what is being copied.
            let longer = self.found.and_then(|Match { next, length }| {
                let is_right = keys[next] == keys[end - 1];
                score(length, is_right);
                is_right.then_some(Match { next: next + 1, length: length + 1 })
            });
            self.found = longer.or_else(|| self.look_up(&keys[..end]));
        }
        self.followed = keys.len();
    }

    /// How many tokens of the text that was followed have matched.
    pub(crate) fn matched(&self) -> usize {
        self.found.map_or(0, |found| found.length)
    }

    /// The guesses at what comes after the text that was followed.
    pub(crate) fn guesses<'a>(&self, keys: &'a [CacheKey]) -> impl Iterator<Item = u32> + use<'a> {
        let next = self.found.map_or(keys.len(), |found| found.next);
        // What followed may reach the present, and then it repeats. A picture's keys are no tokens.
        keys[next..].iter().cycle().map_while(|&key| key.try_into().ok())
    }

    fn look_up(&mut self, keys: &[CacheKey]) -> Option<Match> {
        if self.latest.len() < PLACES_PER_TOKEN * keys.len() {
            let places = (PLACES_PER_TOKEN * keys.len()).next_power_of_two().max(LEAST_PLACES);
            self.latest = vec![0; places];
            self.indexed = ORDER;
        }
        for end in self.indexed..keys.len() {
            let place = self.place(&keys[end - ORDER..end]);
            self.latest[place] = end as u32;
        }
        self.indexed = self.indexed.max(keys.len());
        let next = self.latest[self.place(keys.last_chunk::<ORDER>()?)] as usize;
        let pairs = keys[..next].iter().rev().zip(keys.iter().rev()).take(LONGEST_MATCH);
        let length = pairs.take_while(|(then, now)| then == now).count();
        (length >= ORDER).then_some(Match { next, length })
    }

    /// Fibonacci hashing: the top bits of a product with 2^64 over the golden ratio.
    fn place(&self, ngram: &[CacheKey]) -> usize {
        let mix = |hash: u64, key: &CacheKey| {
            (hash.rotate_left(29) ^ key).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        };
        (ngram.iter().fold(0, mix) >> (u64::BITS - self.latest.len().ilog2())) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn propose(keys: &[CacheKey], most: usize) -> Vec<u32> {
        let mut ngrams = Ngrams::default();
        ngrams.follow(keys, |_, _| panic!("a prompt is not scored"));
        ngrams.guesses(keys).take(ngrams.matched().min(most)).collect()
    }

    #[test]
    fn a_match_is_kept_while_it_holds_and_each_guess_is_scored() {
        let keys = [1, 2, 3, 4, 5, 6, 3, 4, 5, 9, 1, 2, 3, 4, 5, 7];
        let mut ngrams = Ngrams::default();
        let mut scores = Vec::new();
        let mut next_after = |end| {
            ngrams.follow(&keys[..end], |length, is_right| scores.push((length, is_right)));
            ngrams.guesses(&keys[..end]).next()
        };
        assert_eq!([13, 15, 16].map(&mut next_after), [Some(4), Some(6), None]);
        assert_eq!(scores, [(3, true), (4, true), (5, false)]);
    }

    #[test]
    fn most_of_a_long_text_can_be_found_again() {
        let mut rng = fastrand::Rng::with_seed(0);
        let mut keys: Vec<CacheKey> = (0..30_000).map(|_| rng.u64(..50_000)).collect();
        let mut ngrams = Ngrams::default();
        let found = (0..1000).filter(|trial| {
            let start = 29 * trial;
            keys.extend_from_within(start..start + ORDER);
            ngrams.follow(&keys, |_, _| {});
            ngrams.guesses(&keys).next() == Some(keys[start + ORDER] as u32)
        });
        assert!(found.count() > 850);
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

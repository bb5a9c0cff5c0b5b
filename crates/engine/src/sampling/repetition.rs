//! The tokens that the repetition penalty applies to.

use std::collections::{HashMap, VecDeque};

use ninfer_sampling::SamplingParams;

#[derive(Debug)]
pub(super) struct RepeatedTokens {
    window: Option<usize>,
    /// The tokens in the window, oldest first, and how often each occurs. Empty if there is no window.
    recent: VecDeque<u32>,
    counts: HashMap<u32, usize>,
    /// A bit for each token that is penalised now, and then the same after each draft.
    bit_sets: Vec<Vec<u32>>,
}

impl RepeatedTokens {
    /// `None` if the parameters would change no logit.
    pub(super) fn new(params: &SamplingParams, prompt: impl Iterator<Item = u32>) -> Option<Self> {
        let window = params.repetition_window;
        if params.repetition_penalty == 1.0 || window == Some(0) {
            return None;
        }
        let bit_sets = vec![Vec::new()];
        let mut this = Self { window, recent: VecDeque::new(), counts: HashMap::new(), bit_sets };
        for token in prompt {
            this.record(token);
        }
        Some(this)
    }

    pub(super) fn record(&mut self, token: u32) {
        set_bit(&mut self.bit_sets[0], token, true);
        let Some(window) = self.window else { return };
        *self.counts.entry(token).or_default() += 1;
        self.recent.push_back(token);
        if self.recent.len() > window
            && let Some(oldest) = self.recent.pop_front()
            && let Some(count) = self.counts.get_mut(&oldest)
        {
            *count -= 1;
            set_bit(&mut self.bit_sets[0], oldest, *count > 0);
        }
    }

    /// Works out which tokens would be penalised after each of these drafts.
    pub(super) fn prepare(&mut self, drafts: &[u32]) {
        self.bit_sets.resize_with(self.bit_sets.len().max(1 + drafts.len()), Vec::new);
        for (index, &draft) in drafts.iter().enumerate() {
            let (earlier, later) = self.bit_sets.split_at_mut(index + 1);
            let bits = &mut later[0];
            bits.clone_from(&earlier[index]);
            set_bit(bits, draft, true);

            // The window has moved past the first `left` of its tokens and the drafts.
            let entered = &drafts[..=index];
            let length = self.recent.len() + entered.len();
            let left = self.window.map_or(0, |window| length.saturating_sub(window));
            let gone = self.recent.iter().chain(entered).take(left);
            if let Some(oldest) = gone.clone().last() {
                let count = self.counts.get(oldest).copied().unwrap_or(0)
                    + entered.iter().filter(|&token| token == oldest).count();
                set_bit(bits, *oldest, count > gone.filter(|&token| token == oldest).count());
            }
        }
    }

    /// The bits after this many of the [prepared](Self::prepare) drafts.
    pub(super) fn after(&self, drafts: usize) -> &[u32] {
        &self.bit_sets[drafts]
    }
}

fn set_bit(words: &mut Vec<u32>, token: u32, is_set: bool) {
    let index = token as usize / 32;
    words.resize(words.len().max(index + 1), 0);
    words[index] = words[index] & !(1 << (token % 32)) | u32::from(is_set) << (token % 32);
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_bits_are_the_tokens_in_the_window_with_any_drafts() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let window = rng.bool().then(|| rng.usize(1..12));
            let params = SamplingParams {
                repetition_penalty: 1.1,
                repetition_window: window,
                ..SamplingParams::GREEDY
            };
            let mut tokens =
                |most| Vec::from_iter((0..rng.usize(..most)).map(|_| 13 * rng.u32(..6)));
            let mut text = tokens(9);
            let mut repeated = RepeatedTokens::new(&params, text.iter().copied()).unwrap();
            for next in tokens(20) {
                let drafts = tokens(8);
                repeated.prepare(&drafts);
                for count in 0..=drafts.len() {
                    let whole = [&text, &drafts[..count]].concat();
                    let expected = whole.into_iter().rev().take(window.unwrap_or(usize::MAX));
                    let words = repeated.after(count);
                    let found = (0..32 * words.len() as u32)
                        .filter(|token| words[*token as usize / 32] >> (token % 32) & 1 == 1);
                    assert_eq!(BTreeSet::from_iter(found), BTreeSet::from_iter(expected));
                }
                repeated.record(next);
                text.push(next);
            }
        }
    }
}

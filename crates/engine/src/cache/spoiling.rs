//! Keeps what a failed sequence computed from later prompts.
//!
//! An output that is not finite does not say which position went wrong. So a page is trusted once a
//! finite output has followed it, and a failure spoils all of the sequence's other pages. One bad
//! request thus costs nobody a prefix that has served before.

use ninfer_program::PAGE_TOKENS;

use super::PrefixCache;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum PageHealth {
    #[default]
    Untried,
    /// A finite output has followed it, and so all of the pages before it.
    Sound,
    /// No prompt may resume in it, and it is forgotten when its last user leaves.
    Spoiled,
}

impl PrefixCache {
    /// Notes that a finite output followed a sequence's first `end` tokens.
    pub(crate) fn trust(&mut self, block_table: &[u32], end: usize) {
        for &number in block_table[..end / PAGE_TOKENS].iter().rev() {
            let health = &mut self.pages[number as usize].health;
            if *health == PageHealth::Sound {
                break;
            }
            *health = PageHealth::Sound;
        }
    }

    /// Notes that a sequence's output was not finite.
    pub(crate) fn spoil(&mut self, block_table: &[u32]) {
        for &number in block_table {
            let health = &mut self.pages[number as usize].health;
            if *health == PageHealth::Untried {
                *health = PageHealth::Spoiled;
            }
        }
    }
}

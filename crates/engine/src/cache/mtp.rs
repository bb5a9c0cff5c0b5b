//! The MTP head's keys and values in the pages.
//!
//! The head rests while its drafts do not pay, and cannot make up for that later, since it needs the
//! hidden states. What it has passed over still holds a former owner's keys and values, which it must
//! not see. So it fills each page from the start, whatever the positions, and is shown only the earlier
//! pages that it has filled.

use std::ops::Range;

use ninfer_program::PAGE_TOKENS;

use super::PrefixCache;

impl PrefixCache {
    /// The head's own block table for a sequence, and the place in it for position `start`.
    pub(crate) fn mtp_view(&self, block_table: &[u32], start: usize) -> (Vec<u32>, usize) {
        let (earlier, later) = block_table.split_at(start / PAGE_TOKENS);
        let filled = earlier.iter().filter(|&&page| self.page(page).mtp_tokens == PAGE_TOKENS);
        let mut view: Vec<_> = filled.copied().collect();
        let in_page = self.page(later[0]).mtp_tokens.min(start % PAGE_TOKENS);
        let place = view.len() * PAGE_TOKENS + in_page;
        view.extend(later);
        (view, place)
    }

    /// Notes that the head has written these places of its [view](Self::mtp_view).
    pub(crate) fn record_mtp(&mut self, view: &[u32], places: Range<usize>) {
        let pages = view.iter().enumerate().skip(places.start / PAGE_TOKENS);
        for (index, &number) in pages {
            let page = &mut self.pages[number as usize];
            // The page of a sequence that has ended may have been cut or emptied since.
            page.mtp_tokens = places.end.saturating_sub(index * PAGE_TOKENS).min(page.tokens.len());
        }
    }
}

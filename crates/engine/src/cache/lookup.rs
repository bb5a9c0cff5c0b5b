//! Finds the best place from which to resume a prompt.

use ninfer_program::PAGE_TOKENS;

use super::{Cache, Health, Realm};
use crate::text::Key;

/// The best place from which to resume a prompt.
#[derive(Debug, Default)]
pub(crate) struct Hit {
    pub(crate) tokens: usize,
    /// The last of them may be on the host.
    pub(crate) pages: Vec<u32>,
    /// How far the prompt agrees with an earlier prompt, whether or not that can be resumed.
    pub(crate) agreed: usize,
    /// The same, among the earlier prompts that then went on differently.
    pub(crate) parted: usize,
}

pub(crate) fn common_prefix(a: &[Key], b: &[Key]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

impl Cache {
    /// Finds the most that can be reused of `tokens`.
    ///
    /// A back end cannot copy a page. To resume inside one is therefore to take it over and forget
    /// what followed, which is done only where that saves more than it loses.
    pub(crate) fn find(&self, realm: Realm, tokens: &[Key]) -> Hit {
        let mut agreed = 0;
        let mut parted = 0;
        let mut places: Vec<(usize, u32)> = Vec::new();
        let roots = self.roots.iter().filter(|&&root| self.page(root).realm == realm);
        let mut unvisited: Vec<_> = roots.map(|&root| (root, 0, self.free_pages())).collect();
        while let Some((number, start, room)) = unvisited.pop() {
            let page = self.page(number);
            if page.health == Health::Spoiled {
                continue;
            }
            let common = common_prefix(&page.tokens, &tokens[start..]);
            if common < page.asked.min(tokens.len() - start) {
                parted = parted.max(start + common);
            }
            // Each page that no sequence uses takes a free one, wherever it is now.
            let Some(room) = room.checked_sub(usize::from(page.users == 0)).filter(|_| common > 0)
            else {
                continue;
            };
            let end = start + common;
            if page.asked > 0 {
                agreed = agreed.max(start + common.min(page.asked));
            }
            if self.recurrent {
                let within = self.snapshots.iter().filter(|s| s.page == number && s.end <= end);
                places.extend(within.map(|snapshot| (snapshot.end, number)));
            } else {
                places.push((end, number));
            }
            if common == PAGE_TOKENS {
                unvisited.extend(page.children.iter().map(|&child| (child, end, room)));
            }
        }

        places.sort_unstable();
        let (mut best, mut best_gain) = (None, 0);
        while let Some((end, page)) = places.pop().filter(|&(end, _)| end > best_gain) {
            let gain = match end % PAGE_TOKENS {
                0 => end,
                _ if self.page(page).users > 0 => 0,
                kept => end.saturating_sub(self.asked_after(page, kept)),
            };
            if gain > best_gain {
                (best, best_gain) = (Some((end, page)), gain);
            }
        }
        let last = best.map(|(_, page)| page);
        let mut pages: Vec<_> = std::iter::successors(last, |&p| self.page(p).parent).collect();
        pages.reverse();
        Hit { tokens: best.map_or(0, |(end, _)| end), pages, agreed, parted }
    }

    /// The asked-for tokens that would be lost if a page kept only its first `kept`.
    fn asked_after(&self, number: u32, kept: usize) -> usize {
        let later = self.descendants(number).into_iter().map(|page| self.page(page).asked);
        self.page(number).asked.saturating_sub(kept) + later.sum::<usize>()
    }
}

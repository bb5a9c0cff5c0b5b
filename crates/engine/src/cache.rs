//! Owns the page and slot numbers, and remembers what they hold so that later prompts can reuse it.
//!
//! Pages form a tree in which each continues its parent. One that no sequence uses stays in the
//! tree until its room is needed. Recurrent state cannot be cut back, so a recurrent model resumes
//! only where a snapshot was kept; snapshots live in the slots that no sequence uses.

use std::collections::BTreeSet;
use std::mem::take;

use ninfer_program::{Capacity, PAGE_TOKENS};

#[derive(Debug, Default)]
struct Page {
    parent: Option<u32>,
    children: Vec<u32>,
    /// Only sequences of the same realm see each other's pages.
    realm: u64,
    tokens: Vec<u32>,
    /// How many of `tokens` were in a prompt's history. Those are likely to be asked for again.
    asked: usize,
    users: usize,
    /// When its last user left. A page's time is always later than its children's.
    released: u64,
}

/// Recurrent state after `end` tokens, the last of which is in `page`.
#[derive(Clone, Copy, Debug)]
struct Snapshot {
    page: u32,
    end: usize,
    slot: u32,
    used: u64,
    /// It lies where conversations part, so one of them moving on does not make it stale.
    shared: bool,
}

/// The best place from which to resume a prompt.
#[derive(Debug, Default)]
pub(crate) struct Hit {
    pub(crate) tokens: usize,
    pub(crate) pages: Vec<u32>,
    /// How far the prompt agrees with an earlier prompt, whether or not that can be resumed.
    pub(crate) agreed: usize,
}

#[derive(Debug)]
pub(crate) struct Cache {
    recurrent: bool,
    pages: Vec<Page>,
    roots: Vec<u32>,
    empty_pages: Vec<u32>,
    /// The pages in the tree that have no user, by time of release. The first is always a leaf.
    idle_pages: BTreeSet<(u64, u32)>,
    empty_slots: Vec<u32>,
    snapshots: Vec<Snapshot>,
    clock: u64,
}

pub(crate) fn common_prefix(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

impl Cache {
    pub(crate) fn new(capacity: &Capacity, recurrent: bool) -> Self {
        Self {
            recurrent,
            pages: (0..capacity.pages).map(|_| Page::default()).collect(),
            roots: Vec::new(),
            empty_pages: (0..capacity.pages as u32).rev().collect(),
            idle_pages: BTreeSet::new(),
            empty_slots: (0..capacity.slots as u32).rev().collect(),
            snapshots: Vec::new(),
            clock: 0,
        }
    }

    pub(crate) fn free_pages(&self) -> usize {
        self.empty_pages.len() + self.idle_pages.len()
    }

    pub(crate) fn idle_pages(&self) -> usize {
        self.idle_pages.len()
    }

    pub(crate) fn free_slots(&self) -> usize {
        self.empty_slots.len() + self.snapshots.len()
    }

    pub(crate) fn snapshots(&self) -> usize {
        self.snapshots.len()
    }

    /// How many of these pages some sequence uses.
    pub(crate) fn in_use(&self, pages: &[u32]) -> usize {
        pages.iter().filter(|&&page| self.page(page).users > 0).count()
    }

    /// Finds the most that can be reused of `tokens`.
    ///
    /// A back end cannot copy a page. To resume inside one is therefore to take it over and forget
    /// what followed, which is done only where that saves more than it loses.
    pub(crate) fn find(&self, realm: u64, tokens: &[u32]) -> Hit {
        let mut agreed = 0;
        let mut places: Vec<(usize, u32)> = Vec::new();
        let roots = self.roots.iter().filter(|&&root| self.page(root).realm == realm);
        let mut unvisited: Vec<(u32, usize)> = roots.map(|&root| (root, 0)).collect();
        while let Some((number, start)) = unvisited.pop() {
            let page = self.page(number);
            let common = common_prefix(&page.tokens, &tokens[start..]);
            if common == 0 {
                continue;
            }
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
                unvisited.extend(page.children.iter().map(|&child| (child, end)));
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
        Hit { tokens: best.map_or(0, |(end, _)| end), pages, agreed }
    }

    /// Starts to use a hit's pages. Returns a slot for the sequence, and the slot that must be
    /// copied to it, if any.
    pub(crate) fn claim(&mut self, hit: &Hit, asked: usize) -> (u32, Option<u32>) {
        for (index, &number) in hit.pages.iter().enumerate() {
            let page = &mut self.pages[number as usize];
            self.idle_pages.remove(&(page.released, number));
            page.users += 1;
            let asked = asked.min(hit.tokens).saturating_sub(index * PAGE_TOKENS);
            page.asked = page.asked.max(asked.min(PAGE_TOKENS));
        }
        if let Some(&last) = hit.pages.last()
            && !hit.tokens.is_multiple_of(PAGE_TOKENS)
        {
            self.cut(last, hit.tokens);
        }

        let now = self.tick();
        let mut source = None;
        for snapshot in &mut self.snapshots {
            if hit.pages.get((snapshot.end - 1) / PAGE_TOKENS) != Some(&snapshot.page) {
                continue;
            }
            let resumed = snapshot.end == hit.tokens;
            // The conversation has moved past the others, so they are the first to go.
            snapshot.used = if resumed { now + 1 } else { u64::from(snapshot.shared) * now };
            source = source.or(resumed.then_some(snapshot.slot));
        }
        self.tick();
        let slot = self.take_slot().expect("there is a slot for each open sequence");
        (slot, source.filter(|&source| source != slot))
    }

    /// Adds an empty page to the end of a sequence's, unless every page is in use.
    pub(crate) fn grow(&mut self, realm: u64, pages: &mut Vec<u32>) -> bool {
        if self.empty_pages.is_empty()
            && let Some(&(_, oldest)) = self.idle_pages.first()
        {
            self.forget(oldest);
        }
        let Some(number) = self.empty_pages.pop() else { return false };
        let parent = pages.last().copied();
        self.pages[number as usize] = Page { parent, realm, users: 1, ..Page::default() };
        self.siblings(parent).push(number);
        pages.push(number);
        true
    }

    /// Notes that the back end has run `tokens`, from position `start` of a sequence.
    pub(crate) fn record(&mut self, pages: &[u32], start: usize, tokens: &[u32], asked: usize) {
        for (position, &token) in (start..).zip(tokens) {
            let page = &mut self.pages[pages[position / PAGE_TOKENS] as usize];
            page.tokens.push(token);
            if position < asked {
                page.asked = page.tokens.len();
            }
        }
    }

    /// Where to copy a sequence's state after `end` tokens, unless it is kept already or every slot
    /// is in use.
    pub(crate) fn add_snapshot(&mut self, pages: &[u32], end: usize, shared: bool) -> Option<u32> {
        let (page, used) = (pages[(end - 1) / PAGE_TOKENS], self.tick());
        if let Some(kept) = self.snapshots.iter_mut().find(|s| (s.page, s.end) == (page, end)) {
            kept.shared |= shared;
            return None;
        }
        let slot = self.take_slot()?;
        self.snapshots.push(Snapshot { page, end, slot, used, shared });
        Some(slot)
    }

    /// Takes back what a sequence held after `end` tokens. Its slot becomes a snapshot, unless
    /// there is one at most `near` tokens before.
    pub(crate) fn release(&mut self, pages: &[u32], slot: u32, end: usize, near: usize) {
        let covered = self.snapshots.iter().any(|snapshot| {
            pages.get((snapshot.end - 1) / PAGE_TOKENS) == Some(&snapshot.page)
                && snapshot.end + near >= end
        });
        if self.recurrent && end > 0 && !covered {
            let (page, used) = (pages[(end - 1) / PAGE_TOKENS], self.tick());
            self.snapshots.push(Snapshot { page, end, slot, used, shared: false });
        } else {
            self.empty_slots.push(slot);
        }
        for &number in pages.iter().rev() {
            let now = self.tick();
            let page = &mut self.pages[number as usize];
            page.users -= 1;
            if page.tokens.is_empty() {
                self.forget(number);
            } else if page.users == 0 {
                page.released = now;
                self.idle_pages.insert((now, number));
            }
        }
    }

    fn take_slot(&mut self) -> Option<u32> {
        self.empty_slots.pop().or_else(|| {
            let oldest = (0..self.snapshots.len()).min_by_key(|&i| self.snapshots[i].used)?;
            Some(self.snapshots.swap_remove(oldest).slot)
        })
    }

    /// The asked-for tokens that would be lost if a page kept only its first `kept`.
    fn asked_after(&self, number: u32, kept: usize) -> usize {
        let later = self.descendants(number).into_iter().map(|page| self.page(page).asked);
        self.page(number).asked.saturating_sub(kept) + later.sum::<usize>()
    }

    /// Parents come before their children.
    fn descendants(&self, number: u32) -> Vec<u32> {
        let mut found = self.page(number).children.clone();
        let mut visited = 0;
        while let Some(&page) = found.get(visited) {
            found.extend(&self.page(page).children);
            visited += 1;
        }
        found
    }

    /// Forgets all that follows position `end`, which lies inside this page.
    fn cut(&mut self, number: u32, end: usize) {
        self.descendants(number).into_iter().rev().for_each(|page| self.forget(page));
        self.drop_snapshots(number, end);
        let page = &mut self.pages[number as usize];
        page.tokens.truncate(end % PAGE_TOKENS);
        page.asked = page.asked.min(page.tokens.len());
    }

    /// Empties a page that has neither users nor children.
    fn forget(&mut self, number: u32) {
        let page = take(&mut self.pages[number as usize]);
        debug_assert!(page.users == 0 && page.children.is_empty());
        self.idle_pages.remove(&(page.released, number));
        self.siblings(page.parent).retain(|&sibling| sibling != number);
        self.drop_snapshots(number, 0);
        self.empty_pages.push(number);
    }

    fn drop_snapshots(&mut self, page: u32, after: usize) {
        let dropped = self.snapshots.extract_if(.., |s| s.page == page && s.end > after);
        self.empty_slots.extend(dropped.map(|snapshot| snapshot.slot));
    }

    fn siblings(&mut self, parent: Option<u32>) -> &mut Vec<u32> {
        match parent {
            Some(parent) => &mut self.pages[parent as usize].children,
            None => &mut self.roots,
        }
    }

    fn page(&self, number: u32) -> &Page {
        &self.pages[number as usize]
    }

    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }
}

//! The pictures that were used last, since a client sends all of them again with each turn.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Mutex, MutexGuard, PoisonError};

use ninfer_models::{Plan, Prepared};

use crate::file::Key;

/// Stands for a plan and the maps, so that tiny pictures are not kept without number.
const ENTRY_BYTES: usize = 4096;

pub(crate) struct Cache {
    most_bytes: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    entries: HashMap<Key, Entry>,
    /// The keys, by when they were last used.
    order: BTreeMap<u64, Key>,
    clock: u64,
    bytes: usize,
}

struct Entry {
    plan: Plan,
    picture: Prepared,
    used: u64,
}

impl Cache {
    pub(crate) fn new(most_bytes: usize) -> Self {
        Self { most_bytes, state: Mutex::default() }
    }

    pub(crate) fn get(&self, key: Key) -> Option<(Plan, Prepared)> {
        let mut state = self.lock();
        let Entry { plan, picture, .. } = state.remove(key)?;
        state.add(key, plan.clone(), picture.clone());
        Some((plan, picture))
    }

    pub(crate) fn insert(&self, key: Key, plan: &Plan, picture: &Prepared) {
        let Some(room) = self.most_bytes.checked_sub(cost(plan)) else { return };
        let mut state = self.lock();
        state.remove(key);
        while state.bytes > room
            && let Some((_, oldest)) = state.order.pop_first()
        {
            state.remove(oldest);
        }
        state.add(key, plan.clone(), picture.clone());
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn add(&mut self, key: Key, plan: Plan, picture: Prepared) {
        self.clock += 1;
        self.bytes += cost(&plan);
        self.order.insert(self.clock, key);
        self.entries.insert(key, Entry { plan, picture, used: self.clock });
    }

    fn remove(&mut self, key: Key) -> Option<Entry> {
        let entry = self.entries.remove(&key)?;
        self.order.remove(&entry.used);
        self.bytes -= cost(&entry.plan);
        Some(entry)
    }
}

fn cost(plan: &Plan) -> usize {
    plan.pixel_bytes() + ENTRY_BYTES
}

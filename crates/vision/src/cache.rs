//! The pictures that were used last, since a client sends all of them again with each turn.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Mutex, MutexGuard, PoisonError};

use ninfer_models::{MediaPlan, Prepared};

use crate::file::FileKey;

/// What an entry costs beside its pixels, so that the number of tiny pictures has a bound too.
const ENTRY_BYTES: usize = 4096;

pub(crate) struct PictureCache {
    most_bytes: usize,
    state: Mutex<CachedPictures>,
}

#[derive(Default)]
struct CachedPictures {
    entries: HashMap<FileKey, CachedPicture>,
    /// The keys, by when they were last used.
    order: BTreeMap<u64, FileKey>,
    clock: u64,
    bytes: usize,
}

struct CachedPicture {
    plan: MediaPlan,
    picture: Prepared,
    used: u64,
}

impl PictureCache {
    pub(crate) fn new(most_bytes: usize) -> Self {
        Self { most_bytes, state: Mutex::default() }
    }

    pub(crate) fn get(&self, key: FileKey) -> Option<(MediaPlan, Prepared)> {
        let mut state = self.lock();
        let CachedPicture { plan, picture, .. } = state.remove(key)?;
        state.add(key, plan.clone(), picture.clone());
        Some((plan, picture))
    }

    pub(crate) fn insert(&self, key: FileKey, plan: &MediaPlan, picture: &Prepared) {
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

    fn lock(&self) -> MutexGuard<'_, CachedPictures> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl CachedPictures {
    fn add(&mut self, key: FileKey, plan: MediaPlan, picture: Prepared) {
        self.clock += 1;
        self.bytes += cost(&plan);
        self.order.insert(self.clock, key);
        self.entries.insert(key, CachedPicture { plan, picture, used: self.clock });
    }

    fn remove(&mut self, key: FileKey) -> Option<CachedPicture> {
        let entry = self.entries.remove(&key)?;
        self.order.remove(&entry.used);
        self.bytes -= cost(&entry.plan);
        Some(entry)
    }
}

fn cost(plan: &MediaPlan) -> usize {
    plan.pixel_bytes() + ENTRY_BYTES
}

//! Stored responses, in memory. The least recently used go first.
//!
//! Everything is kept as JSON text, whose size is exact. A record holds only its own items, and
//! shares the earlier ones with the records that it continues, even once those are gone.

use std::collections::VecDeque;
use std::iter::successors;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde_json::Value;

use crate::dialects::KeyId;
use crate::error::{ApiError, Result};
use crate::json::Extent;

/// What a text costs beyond its bytes: its share of a record, and the allocator's due.
const OVERHEAD_BYTES: usize = 128;

pub(crate) struct Store {
    most_records: usize,
    most_bytes: usize,
    /// The cost of every text that is alive.
    used_bytes: Arc<AtomicUsize>,
    /// Most recently used last.
    records: Mutex<VecDeque<Arc<Record>>>,
}

pub(crate) struct Record {
    owner: KeyId,
    id: String,
    pub(crate) response: Text,
    pub(super) exchange: Arc<Exchange>,
}

/// One request's items and its response's.
pub(super) struct Exchange {
    previous: Option<Arc<Self>>,
    pub(super) input: Text,
    pub(super) output: Text,
    /// What the ids of `output`'s items have after their prefix.
    stem: String,
    /// Of the whole conversation up to here.
    pub(super) extent: Extent,
    cost: usize,
    pub(super) preserve_thinking: Option<bool>,
}

/// A request that will be stored once it has its response.
pub(super) struct Draft {
    pub(super) store: Arc<Store>,
    pub(super) owner: KeyId,
    pub(super) previous: Option<Arc<Exchange>>,
    /// An array of items.
    pub(super) input: String,
    pub(super) preserve_thinking: Option<bool>,
}

/// JSON that counts towards the store's size for as long as it lives.
pub(crate) struct Text {
    json: Box<str>,
    used_bytes: Arc<AtomicUsize>,
}

impl Text {
    pub(crate) fn text(&self) -> &str {
        &self.json
    }

    pub(super) fn parse(&self) -> Value {
        serde_json::from_str(&self.json).expect("it was written as JSON, from a body")
    }

    fn cost(&self) -> usize {
        self.json.len() + OVERHEAD_BYTES
    }
}

impl Drop for Text {
    fn drop(&mut self) {
        self.used_bytes.fetch_sub(self.cost(), Relaxed);
    }
}

impl Exchange {
    /// The conversation up to and with this one, oldest first.
    pub(super) fn conversation(&self) -> Vec<&Self> {
        let mut all: Vec<_> = successors(Some(self), |later| later.previous.as_deref()).collect();
        all.reverse();
        all
    }
}

/// Left to itself, dropping a long conversation would recurse once for each exchange.
impl Drop for Exchange {
    fn drop(&mut self) {
        let mut next = self.previous.take();
        while let Some(mut earlier) = next.and_then(Arc::into_inner) {
            next = earlier.previous.take();
        }
    }
}

impl Draft {
    /// `output` is an array of items whose ids have `stem`.
    pub(super) fn save(self, id: &str, response: String, stem: &str, output: String) {
        let Self { store, owner, previous, input, preserve_thinking } = self;
        let mut extent = Extent::of(input.as_bytes()) + Extent::of(output.as_bytes());
        let [input, output, response] = [input, output, response].map(|json| store.text(json));
        let mut cost = input.cost() + output.cost();
        if let Some(previous) = &previous {
            extent = extent + previous.extent;
            cost += previous.cost;
        }
        // It could not be kept even alone, so nothing is dropped for its sake.
        if cost + response.cost() > store.most_bytes {
            return;
        }
        let stem = stem.into();
        let exchange = Exchange { previous, input, output, stem, extent, cost, preserve_thinking };
        store.insert(Record { owner, id: id.into(), response, exchange: exchange.into() });
    }
}

impl Store {
    pub(crate) fn new(most_records: usize, most_bytes: usize) -> Self {
        Self { most_records, most_bytes, used_bytes: Arc::default(), records: Mutex::default() }
    }

    pub(crate) fn get(&self, owner: KeyId, id: &str) -> Result<Arc<Record>> {
        let mut records = self.lock();
        let record = take(&mut records, owner, id)?;
        records.push_back(record.clone());
        Ok(record)
    }

    pub(crate) fn remove(&self, owner: KeyId, id: &str) -> Result<()> {
        take(&mut self.lock(), owner, id).map(drop)
    }

    /// The exchange whose output may have the item with this id.
    pub(super) fn maker_of(&self, owner: KeyId, item: &str) -> Option<Arc<Exchange>> {
        let (_, rest) = item.split_once('_')?;
        let records = self.lock();
        let own = records.iter().rev().filter(|record| record.owner == owner);
        own.map(|record| &record.exchange).find(|it| rest.starts_with(&it.stem)).cloned()
    }

    fn insert(&self, record: Record) {
        let mut records = self.lock();
        records.push_back(Arc::new(record));
        while self.used_bytes.load(Relaxed) > self.most_bytes || records.len() > self.most_records {
            if records.pop_front().is_none() {
                break;
            }
        }
    }

    fn text(&self, json: String) -> Text {
        let text = Text { json: json.into(), used_bytes: self.used_bytes.clone() };
        self.used_bytes.fetch_add(text.cost(), Relaxed);
        text
    }

    fn lock(&self) -> MutexGuard<'_, VecDeque<Arc<Record>>> {
        self.records.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Another key's record is as good as absent.
fn take(records: &mut VecDeque<Arc<Record>>, owner: KeyId, id: &str) -> Result<Arc<Record>> {
    let index = records.iter().rposition(|record| record.owner == owner && record.id == id);
    index.and_then(|index| records.remove(index)).ok_or_else(|| missing("response", id))
}

pub(super) fn missing(kind: &str, id: &str) -> ApiError {
    let message = format!("no {kind} has the id {id:?}; it was never stored, or has been dropped");
    ApiError::NotFound { code: "response_not_found", message }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn save(store: &Arc<Store>, id: &str, previous: Option<&str>, bytes: usize) {
        let owner = KeyId::default();
        let previous = previous.map(|id| store.get(owner, id).unwrap().exchange.clone());
        let input = " ".repeat(bytes);
        let draft = Draft { store: store.clone(), owner, previous, input, preserve_thinking: None };
        draft.save(id, String::new(), id, String::new());
    }

    #[test]
    fn history_counts_once_and_for_as_long_as_any_record_needs_it() {
        let store = Arc::new(Store::new(9, 100_000));
        let has = |id| store.get(KeyId::default(), id).is_ok();
        save(&store, "a", None, 40_000);
        save(&store, "b", Some("a"), 40_000);
        store.remove(KeyId::default(), "a").unwrap();
        save(&store, "too long", Some("b"), 40_000);
        assert!(has("b") && !has("too long"));
        assert!(store.used_bytes.load(Relaxed) > 80_000);
        save(&store, "c", None, 40_000);
        assert!(has("c") && !has("b"));
        assert_eq!(store.used_bytes.load(Relaxed), 40_000 + 3 * OVERHEAD_BYTES);
    }

    #[test]
    fn a_long_conversation_is_dropped_without_recursion() {
        let store = Arc::new(Store::new(1, usize::MAX));
        save(&store, "a", None, 0);
        for _ in 0..100_000 {
            save(&store, "a", Some("a"), 0);
        }
        store.remove(KeyId::default(), "a").unwrap();
        assert_eq!(store.used_bytes.load(Relaxed), 0);
    }
}

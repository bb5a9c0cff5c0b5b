//! Stored responses, in memory. The least recently used go first.
//!
//! Everything is kept as JSON text, whose size is exact. A record holds only its own items, and
//! shares the earlier ones with the records that it continues, even once those are gone.

use std::collections::VecDeque;
use std::iter::successors;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde_json::Value;

use crate::error::{ApiError, Result};
use crate::json::JsonSize;
use crate::request::KeyId;

/// What a record or an exchange costs beyond its text.
const OVERHEAD_BYTES: usize = 256;

pub(crate) struct ResponseStore {
    most_records: usize,
    most_bytes: usize,
    contents: Mutex<StoredRecords>,
}

#[derive(Default)]
struct StoredRecords {
    /// Most recently used last.
    records: VecDeque<Arc<ResponseRecord>>,
    /// The cost of the records, and of every exchange that one of them needs.
    bytes: usize,
}

/// A response that can be fetched by its id.
pub(crate) struct ResponseRecord {
    owner: KeyId,
    id: String,
    pub(crate) response: Box<str>,
    pub(super) exchange: Arc<StoredExchange>,
}

/// One request's items and its response's, each as an array.
pub(super) struct StoredExchange {
    previous: Option<Arc<Self>>,
    pub(super) input: Box<str>,
    pub(super) output: Box<str>,
    /// What the ids of `output`'s items have after their prefix.
    stem: String,
    /// The size of the whole conversation's JSON up to here.
    pub(super) size: JsonSize,
    /// What this exchange and all those before it cost the store.
    pub(super) conversation_bytes: usize,
    /// The number of stored records and exchanges that need it. It changes only under the store's lock.
    references: AtomicUsize,
    pub(super) preserve_thinking: Option<bool>,
}

/// A request that will be stored once it has its response.
pub(super) struct PendingRecord {
    pub(super) store: Arc<ResponseStore>,
    pub(super) owner: KeyId,
    pub(super) previous: Option<Arc<StoredExchange>>,
    /// An array of items.
    pub(super) input: String,
    pub(super) preserve_thinking: Option<bool>,
}

/// Reads the items of an [`StoredExchange`].
pub(super) fn parse(items: &str) -> Vec<Value> {
    serde_json::from_str(items).expect("it was written as an array, from a body")
}

impl ResponseRecord {
    fn bytes(&self) -> usize {
        self.response.len() + OVERHEAD_BYTES
    }
}

impl StoredExchange {
    /// This one, and then each that came before.
    pub(super) fn and_earlier(&self) -> impl Iterator<Item = &Self> {
        successors(Some(self), |later| later.previous.as_deref())
    }

    fn bytes(&self) -> usize {
        self.input.len() + self.output.len() + OVERHEAD_BYTES
    }
}

/// Left to itself, dropping a long conversation would recurse once for each exchange.
impl Drop for StoredExchange {
    fn drop(&mut self) {
        let mut next = self.previous.take();
        while let Some(mut earlier) = next.and_then(Arc::into_inner) {
            next = earlier.previous.take();
        }
    }
}

impl PendingRecord {
    /// Stores the response, and returns false if it is too large for that.
    ///
    /// `output` is an array of items whose ids have `stem`.
    pub(super) fn save(self, id: &str, response: String, stem: &str, output: String) -> bool {
        let Self { store, owner, previous, input, preserve_thinking } = self;
        let earlier_size = previous.as_ref().map(|it| it.size).unwrap_or_default();
        let earlier_bytes = previous.as_ref().map_or(0, |it| it.conversation_bytes);
        let mut exchange = StoredExchange {
            previous,
            size: earlier_size + JsonSize::of(input.as_bytes()) + JsonSize::of(output.as_bytes()),
            input: input.into(),
            output: output.into(),
            stem: stem.into(),
            conversation_bytes: earlier_bytes,
            references: AtomicUsize::new(0),
            preserve_thinking,
        };
        exchange.conversation_bytes += exchange.bytes();
        let exchange = Arc::new(exchange);
        store.insert(ResponseRecord { owner, id: id.into(), response: response.into(), exchange })
    }
}

impl ResponseStore {
    pub(crate) fn new(most_records: usize, most_bytes: usize) -> Self {
        Self { most_records, most_bytes, contents: Mutex::default() }
    }

    pub(crate) fn get(&self, owner: KeyId, id: &str) -> Result<Arc<ResponseRecord>> {
        let mut contents = self.lock();
        let index = contents.index_of(owner, id)?;
        let record = contents.records.remove(index).expect("it was just found");
        contents.records.push_back(record.clone());
        Ok(record)
    }

    pub(crate) fn remove(&self, owner: KeyId, id: &str) -> Result<()> {
        let mut contents = self.lock();
        let index = contents.index_of(owner, id)?;
        contents.remove(index);
        Ok(())
    }

    /// The exchange whose output may have the item with this id.
    pub(super) fn exchange_with_item(
        &self,
        owner: KeyId,
        item: &str,
    ) -> Option<Arc<StoredExchange>> {
        let (_, rest) = item.split_once('_')?;
        let contents = self.lock();
        let own = contents.records.iter().rev().filter(|record| record.owner == owner);
        own.map(|record| &record.exchange).find(|it| rest.starts_with(&it.stem)).cloned()
    }

    fn insert(&self, record: ResponseRecord) -> bool {
        // What could not be kept even alone pushes nothing out.
        if self.most_records == 0
            || record.bytes() + record.exchange.conversation_bytes > self.most_bytes
        {
            return false;
        }
        let mut contents = self.lock();
        contents.add(record);
        while contents.bytes > self.most_bytes || contents.records.len() > self.most_records {
            contents.remove(0);
        }
        true
    }

    fn lock(&self) -> MutexGuard<'_, StoredRecords> {
        self.contents.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl StoredRecords {
    /// Another key's record is as good as absent.
    fn index_of(&self, owner: KeyId, id: &str) -> Result<usize> {
        let index = self.records.iter().rposition(|it| it.owner == owner && it.id == id);
        index.ok_or_else(|| missing("response", id))
    }

    fn add(&mut self, record: ResponseRecord) {
        self.bytes += record.bytes();
        for exchange in record.exchange.and_earlier() {
            if exchange.references.fetch_add(1, Relaxed) > 0 {
                break;
            }
            self.bytes += exchange.bytes();
        }
        self.records.push_back(Arc::new(record));
    }

    fn remove(&mut self, index: usize) {
        let record = self.records.remove(index).expect("the index is a record's");
        self.bytes -= record.bytes();
        for exchange in record.exchange.and_earlier() {
            if exchange.references.fetch_sub(1, Relaxed) > 1 {
                break;
            }
            self.bytes -= exchange.bytes();
        }
    }
}

pub(super) fn missing(kind: &str, id: &str) -> ApiError {
    let message = format!("no {kind} has the id {id:?}; it was never stored, or has been dropped");
    ApiError::NotFound { code: "response_not_found", message }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn save(store: &Arc<ResponseStore>, id: &str, previous: Option<&str>, bytes: usize) {
        let owner = KeyId::default();
        let previous = previous.map(|id| store.get(owner, id).unwrap().exchange.clone());
        let input = " ".repeat(bytes);
        let pending_record =
            PendingRecord { store: store.clone(), owner, previous, input, preserve_thinking: None };
        pending_record.save(id, String::new(), id, String::new());
    }

    #[test]
    fn history_counts_once_and_for_as_long_as_any_record_needs_it() {
        let store = Arc::new(ResponseStore::new(9, 100_000));
        let has = |id| store.get(KeyId::default(), id).is_ok();
        save(&store, "a", None, 40_000);
        save(&store, "b", Some("a"), 40_000);
        store.remove(KeyId::default(), "a").unwrap();
        save(&store, "too long", Some("b"), 40_000);
        assert!(has("b") && !has("too long"));
        assert!(store.lock().bytes > 80_000);
        save(&store, "c", None, 40_000);
        assert!(has("c") && !has("b"));
        assert_eq!(store.lock().bytes, 40_000 + 2 * OVERHEAD_BYTES);
    }

    #[test]
    fn a_conversation_that_only_a_running_request_holds_pushes_nothing_out() {
        let store = Arc::new(ResponseStore::new(9, 100_000));
        save(&store, "a", None, 70_000);
        let _running = store.get(KeyId::default(), "a").unwrap().exchange.clone();
        save(&store, "small", None, 10);
        save(&store, "b", None, 40_000);
        let kept = ["a", "small", "b"].map(|id| store.get(KeyId::default(), id).is_ok());
        assert_eq!(kept, [false, true, true]);
    }

    #[test]
    fn a_long_conversation_is_dropped_without_recursion() {
        let store = Arc::new(ResponseStore::new(1, usize::MAX));
        save(&store, "a", None, 0);
        for _ in 0..100_000 {
            save(&store, "a", Some("a"), 0);
        }
        store.remove(KeyId::default(), "a").unwrap();
        assert_eq!(store.lock().bytes, 0);
    }
}

//! Stored responses, in memory. The least recently used go first.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ninfer_chat::Message;
use serde_json::{Value, json};

use crate::error::{ApiError, Result};

pub(crate) struct Record {
    pub(crate) response: Value,
    /// The request's own input.
    pub(super) items: Vec<Value>,
    /// The whole conversation but its instructions, so that it outlives the records before it.
    pub(super) history: Vec<Message>,
    pub(super) preserve_thinking: Option<Value>,
}

pub(crate) struct Store {
    most_records: usize,
    most_bytes: usize,
    /// With their sizes, most recently used last.
    records: Mutex<VecDeque<(Arc<Record>, usize)>>,
}

impl Store {
    pub(crate) fn new(most_records: usize, most_bytes: usize) -> Self {
        Self { most_records, most_bytes, records: Mutex::default() }
    }

    pub(super) fn insert(&self, record: Record) {
        let size = record.bytes();
        if size > self.most_bytes {
            return;
        }
        let mut records = self.lock();
        records.push_back((Arc::new(record), size));
        let mut bytes: usize = records.iter().map(|(_, size)| size).sum();
        while bytes > self.most_bytes || records.len() > self.most_records {
            bytes -= records.pop_front().map_or(0, |(_, size)| size);
        }
    }

    pub(crate) fn get(&self, id: &str) -> Result<Arc<Record>> {
        let mut records = self.lock();
        let (record, size) = take(&mut records, id)?;
        records.push_back((record.clone(), size));
        Ok(record)
    }

    pub(crate) fn remove(&self, id: &str) -> Result<()> {
        take(&mut self.lock(), id).map(drop)
    }

    /// An item of some response's output.
    pub(super) fn output_item(&self, id: &str) -> Result<Value> {
        let records = self.lock();
        let outputs =
            records.iter().rev().filter_map(|(record, _)| record.response["output"].as_array());
        outputs.flatten().find(|item| item["id"] == id).cloned().ok_or_else(|| missing("item", id))
    }

    fn lock(&self) -> MutexGuard<'_, VecDeque<(Arc<Record>, usize)>> {
        self.records.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn take(records: &mut VecDeque<(Arc<Record>, usize)>, id: &str) -> Result<(Arc<Record>, usize)> {
    let index = records.iter().rposition(|(record, _)| record.response["id"] == id);
    index.and_then(|index| records.remove(index)).ok_or_else(|| missing("response", id))
}

fn missing(kind: &str, id: &str) -> ApiError {
    let message = format!("no {kind} has the id {id:?}; it was never stored, or has been dropped");
    ApiError::NotFound { code: "response_not_found", message }
}

/// About how much memory a value takes.
fn value_bytes(value: &Value) -> usize {
    size_of::<Value>()
        + match value {
            Value::String(text) => text.len(),
            Value::Array(items) => items.iter().map(value_bytes).sum(),
            Value::Object(members) => {
                members.iter().map(|(key, it)| key.len() + value_bytes(it)).sum()
            }
            _ => 0,
        }
}

impl Record {
    fn bytes(&self) -> usize {
        let turns = self.history.iter().map(|turn| {
            let texts = [&turn.content, &turn.reasoning_content].into_iter().flatten();
            let arguments = turn.tool_calls.iter().flat_map(|call| call.arguments.values());
            size_of::<Message>()
                + turn.media().map(|media| media.source.len()).sum::<usize>()
                + texts.map(String::len).chain(arguments.map(value_bytes)).sum::<usize>()
        });
        self.items.iter().chain([&self.response]).map(value_bytes).chain(turns).sum()
    }

    /// The page of input items that a URL's query asks for.
    pub(crate) fn input_page(&self, query: &str) -> Result<Value> {
        let member =
            |key: &str| query.split('&').find_map(|pair| pair.strip_prefix(key)?.strip_prefix('='));
        let limit = member("limit").unwrap_or("20").parse().ok().filter(|n| (1..=100).contains(n));
        let limit: usize = limit.ok_or(ApiError::field("limit", "must be from 1 to 100"))?;
        let mut items: Vec<_> = self.items.iter().collect();
        match member("order") {
            Some("asc") => {}
            None | Some("desc") => items.reverse(),
            Some(_) => return Err(ApiError::field("order", "must be asc or desc")),
        }
        if let Some(after) = member("after") {
            let index = items.iter().position(|item| item["id"] == after);
            items.drain(..=index.ok_or_else(|| missing("item", after))?);
        }
        let page = &items[..limit.min(items.len())];
        let [first, last] = [page.first(), page.last()].map(|item| item.map(|item| &item["id"]));
        Ok(json!({
            "object": "list", "data": page, "first_id": first, "last_id": last,
            "has_more": items.len() > limit,
        }))
    }
}

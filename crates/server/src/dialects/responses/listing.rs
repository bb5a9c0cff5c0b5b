//! A request's input items, as they are stored and listed.

use ninfer_generation::random;
use serde_json::{Value, json};

use super::store::{ResponseRecord, missing, parse};
use crate::error::{ApiError, Result};

/// Fills in the members that a request may leave out of an item, but a listing must have.
pub(super) fn listed(mut item: Value) -> Value {
    fill(&mut item, "id", || random::id("item_").into());
    fill(&mut item, "type", || "message".into());
    let kind = item["type"].as_str().unwrap_or_default().to_owned();
    if kind == "message" || kind.ends_with("_call") || kind.ends_with("_output") {
        fill(&mut item, "status", || "completed".into());
    }
    if kind.starts_with("tool_search_") {
        fill(&mut item, "execution", || "server".into());
    }
    if kind == "reasoning" {
        fill(&mut item, "summary", || json!([]));
    }
    if item["content"].is_string() {
        let kind = if item["role"] == "assistant" { "output_text" } else { "input_text" };
        item["content"] = json!([{ "type": kind, "text": item["content"].take() }]);
    }
    for member in ["content", "output"] {
        for part in item.get_mut(member).and_then(Value::as_array_mut).into_iter().flatten() {
            match part["type"].as_str() {
                Some("output_text") => fill(part, "annotations", || json!([])),
                Some("input_image") => fill(part, "detail", || "auto".into()),
                _ => {}
            }
        }
    }
    item
}

fn fill(object: &mut Value, member: &str, value: impl FnOnce() -> Value) {
    if object[member].is_null() {
        object[member] = value();
    }
}

/// The page of a record's input items that a URL's query asks for.
pub(crate) fn input_page(record: &ResponseRecord, query: &str) -> Result<Value> {
    let parameter =
        |key: &str| query.split('&').find_map(|pair| pair.strip_prefix(key)?.strip_prefix('='));
    let limit = parameter("limit").unwrap_or("20").parse().ok().filter(|n| (1..=100).contains(n));
    let limit: usize = limit.ok_or(ApiError::field("limit", "must be from 1 to 100"))?;
    let mut items = parse(&record.exchange.input);
    match parameter("order") {
        Some("asc") => {}
        None | Some("desc") => items.reverse(),
        Some(_) => return Err(ApiError::field("order", "must be asc or desc")),
    }
    if let Some(after) = parameter("after") {
        let index = items.iter().position(|item| item["id"] == after);
        items.drain(..=index.ok_or_else(|| missing("item", after))?);
    }
    let page = &items[..limit.min(items.len())];
    let id = |item: Option<&Value>| item.map_or(json!(""), |item| item["id"].clone());
    Ok(json!({
        "object": "list", "data": page, "first_id": id(page.first()), "last_id": id(page.last()),
        "has_more": items.len() > limit,
    }))
}

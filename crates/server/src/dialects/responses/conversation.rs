//! Reads a conversation, whose earlier items may be in the store.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use serde_json::{Value, json};

use super::input::ResponsesHistory;
use super::listing::listed;
use super::store::{StoredExchange, missing, parse};
use crate::dialects::DialectContext;
use crate::dialects::field::JsonField;
use crate::dialects::turns::TurnAge;
use crate::error::Result;
use crate::json::JsonSize;

pub(super) struct ConversationReader<'a> {
    context: &'a DialectContext<'a>,
    /// The size of all that has been read from the store.
    pub(super) stored_size: JsonSize,
    /// The items of the responses that have been referred to, by id.
    outputs: HashMap<String, Value>,
    /// Those responses, by address. They are held, so that no address is used again.
    opened: HashMap<*const StoredExchange, Arc<StoredExchange>>,
}

impl<'a> ConversationReader<'a> {
    pub(super) fn new(context: &'a DialectContext<'a>) -> Self {
        Self {
            context,
            stored_size: JsonSize::default(),
            outputs: HashMap::new(),
            opened: HashMap::new(),
        }
    }

    /// Adds the conversation that ends with `last` to `history`.
    pub(super) fn replay(
        &mut self,
        last: &StoredExchange,
        history: &mut ResponsesHistory,
    ) -> Result<()> {
        self.count(last.size)?;
        let latest_first: Vec<_> = last.and_earlier().collect();
        for exchange in latest_first.into_iter().rev() {
            for item in parse(&exchange.input).into_iter().chain(parse(&exchange.output)) {
                history.add(&JsonField::root(&item)?, TurnAge::Earlier)?;
            }
        }
        Ok(())
    }

    /// Adds a request's `input` to `history`, and gives its items as they are listed.
    pub(super) fn read(
        &mut self,
        input: &JsonField<'_>,
        history: &mut ResponsesHistory,
    ) -> Result<Vec<Value>> {
        if let Value::String(text) = input.value {
            let item = json!({ "role": "user", "content": text });
            history.add(&JsonField::root(&item)?, TurnAge::New)?;
            return Ok(vec![listed(item)]);
        }
        let mut items = Vec::new();
        let mut referred = HashSet::new();
        for (field, age) in input.items()?.zip(TurnAge::of_each(input)) {
            let is_bare_id = field.get("id").is_given() && !field.get("role").is_given();
            if field.kind()? == "item_reference" || (field.kind()?.is_empty() && is_bare_id) {
                let id = field.get("id").required_text()?;
                if !referred.insert(id) {
                    return Err(field.error("repeats an earlier reference"));
                }
                let item = self.output_item(id)?;
                history.add(&JsonField::root(&item)?, TurnAge::Earlier)?;
                items.push(item);
            } else {
                history.add(&field, age)?;
                items.push(listed(field.value.clone()));
            }
        }
        Ok(items)
    }

    /// A stored output item. Each response's output is parsed once, however many of its items are used.
    fn output_item(&mut self, id: &str) -> Result<Value> {
        if let Some(exchange) = self.context.store.exchange_with_item(self.context.key, id)
            && self.opened.insert(Arc::as_ptr(&exchange), exchange.clone()).is_none()
        {
            self.count(JsonSize::of(exchange.output.as_bytes()))?;
            for item in parse(&exchange.output) {
                self.outputs.insert(item["id"].as_str().unwrap_or_default().into(), item);
            }
        }
        self.outputs.remove(id).ok_or_else(|| missing("item", id))
    }

    fn count(&mut self, more: JsonSize) -> Result<()> {
        self.stored_size = self.stored_size + more;
        self.stored_size.check(self.context.most_values)
    }
}

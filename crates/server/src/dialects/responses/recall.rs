//! Reads a conversation, whose earlier items may be in the store.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use serde_json::{Value, json};

use super::input::History;
use super::listing::listed;
use super::store::{Exchange, missing, parse};
use crate::dialects::Context;
use crate::dialects::field::Field;
use crate::dialects::turns::Age;
use crate::error::Result;
use crate::json::Extent;

pub(super) struct Recall<'a> {
    context: &'a Context<'a>,
    /// Of all that has been read from the store.
    pub(super) extent: Extent,
    /// The items of the responses that have been referred to, by id.
    outputs: HashMap<String, Value>,
    /// Those responses, by address. They are held, so that no address is used again.
    opened: HashMap<*const Exchange, Arc<Exchange>>,
}

impl<'a> Recall<'a> {
    pub(super) fn new(context: &'a Context<'a>) -> Self {
        Self { context, extent: Extent::default(), outputs: HashMap::new(), opened: HashMap::new() }
    }

    /// Adds the conversation that ends with `last` to `history`.
    pub(super) fn replay(&mut self, last: &Exchange, history: &mut History) -> Result<()> {
        self.count(last.extent)?;
        for exchange in Vec::from_iter(last.and_earlier()).into_iter().rev() {
            for item in parse(&exchange.input).into_iter().chain(parse(&exchange.output)) {
                history.add(&Field::body(&item)?, Age::Earlier)?;
            }
        }
        Ok(())
    }

    /// Adds a request's `input` to `history`, and gives its items as they are listed.
    pub(super) fn read(&mut self, input: &Field<'_>, history: &mut History) -> Result<Vec<Value>> {
        if let Value::String(text) = input.value {
            let item = json!({ "role": "user", "content": text });
            history.add(&Field::body(&item)?, Age::New)?;
            return Ok(vec![listed(item)]);
        }
        let mut items = Vec::new();
        let mut referred = HashSet::new();
        for (field, age) in input.items()?.zip(Age::of_each(input)) {
            let is_bare_id = field.get("id").is_given() && !field.get("role").is_given();
            if field.kind()? == "item_reference" || field.kind()?.is_empty() && is_bare_id {
                let id = field.get("id").required_text()?;
                if !referred.insert(id) {
                    return Err(field.fault("repeats an earlier reference"));
                }
                let item = self.output_item(id)?;
                history.add(&Field::body(&item)?, Age::Earlier)?;
                items.push(item);
            } else {
                history.add(&field, age)?;
                items.push(listed(field.value.clone()));
            }
        }
        Ok(items)
    }

    fn output_item(&mut self, id: &str) -> Result<Value> {
        if let Some(exchange) = self.context.store.maker_of(self.context.key, id)
            && self.opened.insert(Arc::as_ptr(&exchange), exchange.clone()).is_none()
        {
            self.count(Extent::of(exchange.output.as_bytes()))?;
            for item in parse(&exchange.output) {
                self.outputs.insert(item["id"].as_str().unwrap_or_default().into(), item);
            }
        }
        self.outputs.remove(id).ok_or_else(|| missing("item", id))
    }

    fn count(&mut self, more: Extent) -> Result<()> {
        self.extent = self.extent + more;
        self.extent.check(self.context.most_values)
    }
}

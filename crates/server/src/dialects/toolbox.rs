//! The tools of a conversation that adds and removes them as it goes.

use std::collections::HashMap;

use ninfer_chat::Tool;

use super::tools::MOST_TOOLS;
use crate::error::{ApiError, Result};
use crate::request::Tools;

/// `T` is what the dialect needs to know of a tool in order to write its calls.
pub(super) struct Toolbox<T> {
    /// In the order in which they were first named, so that the prompt changes as little as it can.
    entries: Vec<ToolEntry<T>>,
    indices: HashMap<String, usize>,
    /// How often all have been removed. Counting up removes them all without a pass over the entries.
    round: usize,
}

struct ToolEntry<T> {
    tool: Tool,
    route: T,
    source: ToolSource,
    /// The round in which it may be called, unless it has been removed.
    round: Option<usize>,
}

/// How the model learns of a tool.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ToolSource {
    /// The request's own list, in which no name may come twice.
    Request,
    /// An update within the conversation.
    Update,
    /// The result of a search. Listing it too would change the prompt's start, and spoil the cache.
    Search,
}

impl<T> Toolbox<T> {
    pub(super) fn new() -> Self {
        Self { entries: Vec::new(), indices: HashMap::new(), round: 0 }
    }

    /// Adds a tool, or replaces the one of that name.
    pub(super) fn add(&mut self, tool: Tool, route: T, source: ToolSource) -> Result<()> {
        let round = Some(self.round);
        match self.indices.get(&tool.name).map(|&index| &mut self.entries[index]) {
            Some(_) if source == ToolSource::Request => {
                let reason = format!("two tools are named {:?}", tool.name);
                return Err(ApiError::field("tools", reason));
            }
            Some(old) => {
                let source = if source == ToolSource::Search { old.source } else { source };
                *old = ToolEntry { tool, route, source, round };
            }
            None if self.indices.len() == MOST_TOOLS => {
                let limit = format!("may have at most {MOST_TOOLS} tools in all");
                return Err(ApiError::field("tools", limit));
            }
            None => {
                self.indices.insert(tool.name.clone(), self.entries.len());
                self.entries.push(ToolEntry { tool, route, source, round });
            }
        }
        Ok(())
    }

    /// Removes a tool or brings it back. An unknown name is a hosted tool's, and changes nothing.
    pub(super) fn set_available(&mut self, name: &str, available: bool) {
        if let Some(&index) = self.indices.get(name) {
            self.entries[index].round = available.then_some(self.round);
        }
    }

    pub(super) fn remove_all(&mut self) {
        self.round += 1;
    }

    /// The tools that are left, before `tool_choice` is applied, and their routes by name.
    pub(super) fn finish(self) -> (Tools, HashMap<String, T>) {
        let mut tools = Tools::default();
        let mut routes = HashMap::new();
        for entry in self.entries.into_iter().filter(|entry| entry.round == Some(self.round)) {
            routes.insert(entry.tool.name.clone(), entry.route);
            match entry.source {
                ToolSource::Search => tools.found.push(entry.tool),
                ToolSource::Request | ToolSource::Update => tools.offered.push(entry.tool),
            }
        }
        (tools, routes)
    }
}

//! A call's arguments as JSON, written while the model is still at them.
//!
//! What is written is never taken back, so a stream and a whole reply have the same text. The
//! object is closed last, so the arguments of a call that comes to nothing are not JSON.

use std::collections::HashMap;
use std::sync::Arc;

use super::literal::{Literal, escaped, quoted};
use super::typing::Expected;
use super::{Parsed, Tool};

#[derive(Clone, Debug)]
pub(super) struct Arguments {
    tools: Arc<[Tool]>,
    pub(super) tool: usize,
    pub(super) json: String,
    /// The model has got as far as the arguments.
    pub(super) begun: bool,
    /// How many bytes of an unfinished string are in `json`.
    shown: usize,
    values: HashMap<String, Literal>,
    /// Keys and texts that wait for the end, since their types depend on the other arguments.
    waiting: Vec<(String, String)>,
    /// An argument has two values or two ends, either of which might be the wrong one to act on.
    broken: bool,
}

impl Arguments {
    /// `None` if no tool has this name.
    pub(super) fn new(tools: &Arc<[Tool]>, name: &str) -> Option<Self> {
        Some(Self {
            tools: tools.clone(),
            tool: tools.iter().position(|tool| tool.name == name)?,
            json: String::new(),
            begun: false,
            shown: 0,
            values: HashMap::new(),
            waiting: Vec::new(),
            broken: false,
        })
    }

    pub(super) fn name(&self) -> &str {
        &self.tools[self.tool].name
    }

    /// Whether the tool's schema names this key.
    pub(super) fn declares(&self, key: &str) -> bool {
        self.root().0.iter().any(|shape| shape.declares(key))
    }

    /// Whether this key is sure to be an argument's, and not a mention of the tag.
    pub(super) fn owns(&self, key: &str) -> bool {
        self.root().0.iter().any(|shape| shape.declares(key) || shape.is_map())
    }

    pub(super) fn distrust(&mut self) {
        self.broken = true;
    }

    pub(super) fn expected(&self, key: &str) -> Expected<'_> {
        self.taking(key).member(key)
    }

    fn root(&self) -> Expected<'_> {
        Expected::arguments(&self.tools[self.tool].parameters)
    }

    /// The shapes of the whole that have a place for `key`, or all of them if none has.
    fn taking(&self, key: &str) -> Expected<'_> {
        let mut root = self.root();
        if root.0.iter().any(|shape| shape.takes_argument(key)) {
            root.0.retain(|shape| shape.takes_argument(key));
        }
        root
    }

    /// Whether this argument may be [shown](Self::extend) before it ends.
    pub(super) fn may_show(&self, key: &str) -> bool {
        !self.broken && self.waiting.is_empty() && !self.values.contains_key(key)
    }

    /// How many bytes of the unfinished argument have been shown.
    pub(super) fn shown(&self) -> usize {
        self.shown
    }

    /// Shows more of an argument that is sure to be a string.
    pub(super) fn extend(&mut self, key: &str, more: &str) {
        if self.shown == 0 && !more.is_empty() {
            self.write_key(key);
            self.json.push('"');
        }
        self.json += &escaped(more);
        self.shown += more.len();
    }

    /// Takes a whole argument in the JSON style.
    pub(super) fn add_value(&mut self, key: &str, value: Literal) {
        let value = self.expected(key).mend(value);
        self.add(key, value);
    }

    /// Takes a whole argument in the XML style.
    pub(super) fn add_text(&mut self, key: &str, text: &str) {
        let value = self.expected(key).read(text);
        let shapes = self.taking(key).0;
        let differs = |shape| Expected(vec![shape]).member(key).read(text) != value;
        let is_ambiguous = self.shown == 0 && shapes.len() > 1 && shapes.into_iter().any(differs);
        if is_ambiguous || !self.waiting.is_empty() {
            self.waiting.push((key.into(), text.into()));
        } else if let Some(value) = value {
            self.add(key, value);
        }
    }

    /// Closes the object, unless the call cannot be trusted.
    pub(super) fn finish(&mut self, unread: usize) -> Parsed {
        if !self.waiting.is_empty() {
            for (key, value) in self.read_waiting() {
                self.add(&key, value);
            }
        }
        // A grammar does not count the letters of a long string, and does not hold a call at all if
        // one token took it past its name and out of its schema.
        let whole = Literal::Map(self.values.drain().collect());
        if self.broken || self.tools[self.tool].strict && !self.root().fits(&whole) {
            return Parsed::Broken;
        }
        self.json += if self.json.is_empty() { "{}" } else { "}" };
        Parsed::Call { unread }
    }

    /// Reads them by the first shape that the whole call then fits.
    fn read_waiting(&self) -> Vec<(String, Literal)> {
        let read = |root: &Expected<'_>| {
            let typed =
                |(key, text): &(String, String)| Some((key.clone(), root.member(key).read(text)?));
            self.waiting.iter().filter_map(typed).collect::<Vec<_>>()
        };
        for shape in self.root().0 {
            let root = Expected(vec![shape]);
            let typed = read(&root);
            let all = self.values.clone().into_iter().chain(typed.clone());
            if root.fits(&Literal::Map(all.collect())) {
                return typed;
            }
        }
        read(&self.root())
    }

    fn add(&mut self, key: &str, value: Literal) {
        if let Some(earlier) = self.values.get(key) {
            self.broken |= *earlier != value;
            return;
        }
        match (std::mem::take(&mut self.shown), &value) {
            _ if self.broken => {}
            (0, _) => {
                self.write_key(key);
                self.json += &value.to_string();
            }
            (shown, Literal::Text(text)) => {
                self.json += &escaped(&text[shown..]);
                self.json.push('"');
            }
            _ => self.broken = true,
        }
        self.values.insert(key.into(), value);
    }

    fn write_key(&mut self, key: &str) {
        self.json.push(if self.json.is_empty() { '{' } else { ',' });
        self.json += &quoted(key);
        self.json.push(':');
    }
}

//! A call's arguments as JSON, written while the model is still generating them.
//!
//! What is written is never taken back, so a stream and a whole reply have the same text. The
//! closing brace comes last, so the arguments of an abandoned call are never valid JSON.

use std::collections::HashMap;
use std::sync::Arc;

use super::tool::Tool;
use super::typing::AllowedValues;
use crate::schema::literal::{Literal, escaped, quoted};

/// What the text of a call amounts to so far.
#[derive(Debug)]
pub(super) enum CallProgress {
    /// The call has ended. The last `unread` bytes of the text already belong to the next one.
    Whole {
        unread: usize,
    },
    Unfinished,
    /// It is no call, and stays text.
    Broken,
}

/// The arguments of one call.
#[derive(Clone, Debug)]
pub(super) struct Arguments {
    tools: Arc<[Tool]>,
    /// The index in `tools` of the one that is called.
    pub(super) tool: usize,
    /// The object so far.
    pub(super) json: String,
    /// The model has got as far as the arguments.
    pub(super) begun: bool,
    /// How many bytes of an unfinished string have been streamed into `json`.
    streamed: usize,
    /// The arguments that are whole.
    values: HashMap<String, Literal>,
    /// Arguments that wait for the end of the call, since their types depend on the others.
    waiting: Vec<UntypedArgument>,
    /// An argument has two values or two ends, either of which might be the wrong one to act on.
    broken: bool,
}

#[derive(Clone, Debug)]
struct UntypedArgument {
    key: String,
    text: String,
}

impl Arguments {
    /// `None` if no tool has this name.
    pub(super) fn new(tools: &Arc<[Tool]>, name: &str) -> Option<Self> {
        Some(Self {
            tools: tools.clone(),
            tool: tools.iter().position(|tool| tool.name == name)?,
            json: String::new(),
            begun: false,
            streamed: 0,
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
        self.root().variants.iter().any(|variant| variant.declares(key))
    }

    /// Whether a tag with this key surely opens an argument, and is not just quoted in a value: the
    /// tool declares the key, or takes any.
    pub(super) fn owns(&self, key: &str) -> bool {
        self.root().variants.iter().any(|variant| variant.declares(key) || variant.is_map())
    }

    /// Makes the call end as [`CallProgress::Broken`].
    pub(super) fn mark_broken(&mut self) {
        self.broken = true;
    }

    /// What the schema allows as this argument's value.
    pub(super) fn expected(&self, key: &str) -> AllowedValues<'_> {
        self.variants_taking(key).member(key)
    }

    /// What the schema allows as the object of all arguments.
    fn root(&self) -> AllowedValues<'_> {
        AllowedValues::arguments(&self.tools[self.tool].parameters)
    }

    /// The variants of that object which take `key`, or all of them if none does.
    fn variants_taking(&self, key: &str) -> AllowedValues<'_> {
        let mut root = self.root();
        if root.variants.iter().any(|variant| variant.takes_argument(key)) {
            root.variants.retain(|variant| variant.takes_argument(key));
        }
        root
    }

    /// Whether this argument may be [streamed](Self::stream_string) before it ends.
    pub(super) fn may_stream(&self, key: &str) -> bool {
        !self.broken && self.waiting.is_empty() && !self.values.contains_key(key)
    }

    /// How many bytes of the unfinished argument have been streamed.
    pub(super) fn streamed(&self) -> usize {
        self.streamed
    }

    /// Writes more of an unfinished argument that is sure to be a string.
    pub(super) fn stream_string(&mut self, key: &str, more: &str) {
        if self.streamed == 0 && !more.is_empty() {
            self.write_key(key);
            self.json.push('"');
        }
        self.json += &escaped(more);
        self.streamed += more.len();
    }

    /// Takes a whole argument in the JSON style.
    pub(super) fn add_value(&mut self, key: &str, value: Literal) {
        let value = self.expected(key).coerce(value);
        self.add(key, value);
    }

    /// Takes a whole argument in the XML style, whose type has to be worked out.
    pub(super) fn add_text(&mut self, key: &str, text: &str) {
        let value = self.expected(key).read(text);
        let variants = self.variants_taking(key).variants;
        // If the variants would give it different types, the other arguments have to decide.
        let differs = |variant| AllowedValues::only(variant).member(key).read(text) != value;
        let is_ambiguous =
            self.streamed == 0 && variants.len() > 1 && variants.into_iter().any(differs);
        if is_ambiguous || !self.waiting.is_empty() {
            self.waiting.push(UntypedArgument { key: key.into(), text: text.into() });
        } else if let Some(value) = value {
            self.add(key, value);
        }
    }

    /// Closes the object, unless the call cannot be trusted.
    pub(super) fn finish(&mut self, unread: usize) -> CallProgress {
        if !self.waiting.is_empty() {
            for (key, value) in self.read_waiting() {
                self.add(&key, value);
            }
        }
        // A strict call is checked here too. Its grammar does not count the characters of a long
        // string, and is not applied at all if a single token ended the name and broke the schema.
        let object = Literal::Map(self.values.drain().collect());
        if self.broken || self.tools[self.tool].strict && !self.root().fits(&object) {
            return CallProgress::Broken;
        }
        self.json += if self.json.is_empty() { "{}" } else { "}" };
        CallProgress::Whole { unread }
    }

    /// Types the waiting arguments by the first variant that the whole call then fits.
    fn read_waiting(&self) -> Vec<(String, Literal)> {
        let read = |root: &AllowedValues<'_>| {
            let typed = |UntypedArgument { key, text }: &UntypedArgument| {
                Some((key.clone(), root.member(key).read(text)?))
            };
            self.waiting.iter().filter_map(typed).collect::<Vec<_>>()
        };
        for variant in self.root().variants {
            let root = AllowedValues::only(variant);
            let typed = read(&root);
            let all = self.values.clone().into_iter().chain(typed.clone());
            if root.fits(&Literal::Map(all.collect())) {
                return typed;
            }
        }
        read(&self.root())
    }

    /// Writes a whole argument, or what has not been streamed of it. A repeat is dropped if it has
    /// the same value, and breaks the call if not.
    fn add(&mut self, key: &str, value: Literal) {
        if let Some(earlier) = self.values.get(key) {
            self.broken |= *earlier != value;
            return;
        }
        match (std::mem::take(&mut self.streamed), &value) {
            _ if self.broken => {}
            (0, _) => {
                self.write_key(key);
                self.json += &value.to_string();
            }
            (streamed, Literal::Text(text)) => {
                self.json += &escaped(&text[streamed..]);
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

//! The text of a grammar, in llguidance's variant of Lark.

use std::collections::HashMap;

use crate::Error;
use crate::tools::literal::quoted;

/// llguidance numbers its symbols with 16 bits, and a rule takes several.
const MOST_RULES: usize = 16_000;
const MOST_BYTES: usize = 4 << 20;

pub(super) const ANY_TEXT: &str = "/(?s:.*)/";

/// The methods that add a rule give its name.
#[derive(Default)]
pub(super) struct Rules {
    text: String,
    count: usize,
    /// Rules by their bodies, so that each is written once.
    names: HashMap<String, String>,
}

impl Rules {
    pub(super) fn rule(&mut self, body: String) -> String {
        if let Some(name) = self.names.get(&body) {
            return name.clone();
        }
        let name = self.reserve();
        self.define(&name, &body);
        self.names.insert(body, name.clone());
        name
    }

    /// A rule that is one lexeme. Its body is a regular expression, in which `&` and `~` work.
    pub(super) fn lexeme(&mut self, body: String) -> String {
        if let Some(name) = self.names.get(&body) {
            return name.clone();
        }
        let name = self.reserve();
        let terminal = name.to_uppercase();
        self.define(&terminal, &body);
        self.define(&name, &terminal);
        self.names.insert(body, name.clone());
        name
    }

    /// A name for a rule that is defined later.
    pub(super) fn reserve(&mut self) -> String {
        self.count += 1;
        format!("r{}", self.count)
    }

    pub(super) fn define(&mut self, name: &str, body: &str) {
        self.text += &format!("{name}: {body}\n");
    }

    pub(super) fn check_size(&self) -> Result<(), Error> {
        if self.count > MOST_RULES || self.text.len() > MOST_BYTES {
            let limits = format!("{MOST_RULES} rules or {MOST_BYTES} bytes");
            return Err(Error::GrammarTooLarge(format!("a grammar of more than {limits}")));
        }
        Ok(())
    }

    pub(super) fn source(self, start: &str) -> Result<String, Error> {
        self.check_size()?;
        Ok(format!("start: {start}\n{}", self.text))
    }
}

pub(super) fn literal(text: &str) -> String {
    // Lark's strings are JSON's, but for this one control character.
    quoted(text).replace('\u{7f}', r"\u007f")
}

/// `None` if there is nothing to choose from.
pub(super) fn either(alternatives: impl IntoIterator<Item = String>) -> Option<String> {
    let alternatives: Vec<_> = alternatives.into_iter().collect();
    (!alternatives.is_empty()).then(|| format!("({})", alternatives.join(" | ")))
}

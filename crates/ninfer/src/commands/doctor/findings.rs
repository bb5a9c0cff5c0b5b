//! What `doctor` has found, for a person or as JSON.

use std::io::{self, Write};

use serde_json::{Map, Value};

use crate::terminal;

/// The width of the column of topics, with the space after it.
const TOPIC_WIDTH: usize = 11;

pub(super) enum Findings {
    /// Each is shown at once, so that the user sees how far a hanging driver let it get.
    Text,
    /// They are gathered, and printed at the end as one object.
    Json(Map<String, Value>),
}

impl Findings {
    /// Adds one finding, in both of its forms.
    pub(super) fn add(&mut self, topic: &str, text: &str, value: Value) -> io::Result<()> {
        match self {
            Self::Text => {
                let indented = text.replace('\n', &format!("\n{:TOPIC_WIDTH$}", ""));
                writeln!(terminal::stdout(), "{topic:<TOPIC_WIDTH$}{indented}")
            }
            Self::Json(object) => {
                object.insert(topic.replace('-', "_"), value);
                Ok(())
            }
        }
    }

    pub(super) fn finish(self) -> io::Result<()> {
        match self {
            Self::Text => Ok(()),
            Self::Json(object) => writeln!(terminal::stdout(), "{:#}", Value::Object(object)),
        }
    }
}

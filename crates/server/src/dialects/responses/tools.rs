//! Presents each kind of tool to the model as a function, and remembers the way back.

use std::collections::HashMap;

use ninfer_chat::Tool;
use serde_json::{Value, json};

use crate::dialects::common;
use crate::dialects::field::Field;
use crate::error::Result;

/// The one argument of a custom tool, which takes free text.
pub(super) const CUSTOM_ARGUMENT: &str = "input";

/// Reads a custom tool's text out of its call's arguments, as they grow.
#[derive(Default)]
pub(super) struct CustomInput {
    /// The bytes of the arguments that have been read, and of the text that they gave.
    read: usize,
    given: usize,
}

impl CustomInput {
    pub(super) fn whole(arguments: &str) -> String {
        let arguments: Value = serde_json::from_str(arguments).unwrap_or_default();
        arguments[CUSTOM_ARGUMENT].as_str().unwrap_or_default().into()
    }

    /// The text that is new in `arguments`, which never end within an escape.
    pub(super) fn advance(&mut self, arguments: &str) -> String {
        let opening = format!("{{\"{CUSTOM_ARGUMENT}\":\"");
        let unread = arguments.strip_prefix(&opening).map(|text| &text[self.read..]);
        let more = match unread.map(|text| (text, serde_json::from_str(&format!("\"{text}\"")))) {
            Some((text, Ok(more))) => {
                self.read += text.len();
                more
            }
            // The string has ended, or is not the first argument.
            _ if arguments.ends_with('}') => {
                Self::whole(arguments).get(self.given..).unwrap_or_default().into()
            }
            _ => String::new(),
        };
        self.given += more.len();
        more
    }
}

/// How the client knows a tool.
#[derive(Default)]
pub(super) struct Route {
    pub(super) namespace: Option<String>,
    pub(super) name: String,
    pub(super) custom: bool,
}

/// By the name that the model knows.
pub(super) type Routes = HashMap<String, Route>;

pub(super) fn read(list: &Field<'_>) -> Result<(Vec<Tool>, Routes)> {
    let (mut offered, mut routes) = (Vec::new(), Routes::new());
    for field in common::tool_list(list)? {
        let (namespace, members) = match field.kind()? {
            "namespace" => {
                let namespace = common::tool(&field, "parameters")?.name;
                (Some(namespace), common::tool_list(&field.get("tools"))?)
            }
            _ => (None, vec![field]),
        };
        for member in members {
            let custom = match member.kind()? {
                "" | "function" => false,
                "custom" => true,
                // A hosted tool is the vendor's to run, so the model is not told of it.
                _ => continue,
            };
            let mut tool = common::tool(&member, "parameters")?;
            if custom {
                make_custom(&mut tool, &member.get("format"))?;
            }
            let known_as = qualified(namespace.as_deref(), &tool.name);
            let name = std::mem::replace(&mut tool.name, known_as.clone());
            routes.insert(known_as, Route { namespace: namespace.clone(), name, custom });
            offered.push(tool);
        }
    }
    Ok((offered, routes))
}

fn make_custom(tool: &mut Tool, format: &Field<'_>) -> Result<()> {
    let mut input = json!({ "type": "string" });
    if let Some(grammar) = format.get("definition").text()? {
        input["description"] = format!("Text that follows this grammar:\n{grammar}").into();
    }
    tool.parameters = json!({
        "type": "object", "properties": { CUSTOM_ARGUMENT: input }, "required": [CUSTOM_ARGUMENT],
    });
    Ok(())
}

/// The model's name for the tool that a call or a choice refers to.
pub(super) fn name(field: &Field<'_>) -> Result<String> {
    Ok(qualified(field.get("namespace").text()?, field.get("name").required_text()?))
}

fn qualified(namespace: Option<&str>, name: &str) -> String {
    match namespace {
        Some(namespace) => format!("{}__{name}", namespace.trim_end_matches('_')),
        None => name.into(),
    }
}

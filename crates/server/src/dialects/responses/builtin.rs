//! The vendor's tools that the client runs itself. The model sees each as a function of that name,
//! whose arguments are one member of the call's item.

use ninfer_chat::Tool;
use serde_json::{Value, json};

use crate::dialects::field::JsonField;
use crate::error::Result;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum BuiltinTool {
    ToolSearch,
    ApplyPatch,
    Shell,
    LocalShell,
}

impl BuiltinTool {
    /// The one whose tools have this type, and whose items have it with `_call` added.
    pub(super) fn named(name: &str) -> Option<Self> {
        let all = [Self::ToolSearch, Self::ApplyPatch, Self::Shell, Self::LocalShell];
        all.into_iter().find(|builtin| builtin.name() == name)
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::ToolSearch => "tool_search",
            Self::ApplyPatch => "apply_patch",
            Self::Shell => "shell",
            Self::LocalShell => "local_shell",
        }
    }

    /// The member of a call's item that holds the arguments.
    pub(super) fn member(self) -> &'static str {
        match self {
            Self::ToolSearch => "arguments",
            Self::ApplyPatch => "operation",
            Self::Shell | Self::LocalShell => "action",
        }
    }

    /// Whether this tool or item is for the vendor's servers to run.
    pub(super) fn is_hosted(self, value: &Value) -> bool {
        match self {
            Self::ToolSearch => value["execution"] != "client",
            Self::Shell => value["environment"]["type"].as_str().is_some_and(|it| it != "local"),
            Self::ApplyPatch | Self::LocalShell => false,
        }
    }

    fn description(self) -> &'static str {
        match self {
            Self::ToolSearch => "Finds tools that are not listed.",
            Self::ApplyPatch => {
                "Creates, updates or deletes one file. In `diff`, each hunk of an update starts with \
                 a line of @@, and each other line with a space, - or +. A new file has only + lines."
            }
            Self::Shell => "Runs shell commands, one after another.",
            Self::LocalShell => "Runs a program. `command` is its name and then its arguments.",
        }
    }

    /// The function that the model sees. `field` may bring its own description and parameters.
    pub(super) fn tool(self, field: &JsonField<'_>) -> Result<Tool> {
        let text = json!({ "type": "string" });
        let texts = json!({ "type": "array", "items": text });
        let number = json!({ "type": "integer" });
        let properties = match self {
            Self::ToolSearch => json!({ "query": text }),
            Self::ApplyPatch => json!({
                "type": { "enum": ["create_file", "update_file", "delete_file"] },
                "path": text, "diff": text,
            }),
            Self::Shell => {
                json!({ "commands": texts, "timeout_ms": number, "max_output_length": number })
            }
            Self::LocalShell => {
                json!({ "command": texts, "working_directory": text, "timeout_ms": number })
            }
        };
        let required = match self {
            Self::ToolSearch => json!(["query"]),
            Self::ApplyPatch => json!(["type", "path"]),
            Self::Shell => json!(["commands"]),
            Self::LocalShell => json!(["command"]),
        };
        let usual = json!({ "type": "object", "properties": properties, "required": required });
        let description = field.get("description").text()?.unwrap_or(self.description());
        Ok(Tool {
            name: self.name().into(),
            description: Some(description.into()),
            parameters: field.get("parameters").object()?.map_or(usual, |own| own.clone().into()),
            strict: false,
        })
    }

    /// A call's item, but for its ids and status.
    pub(super) fn item(self, arguments: &str) -> Value {
        let mut arguments: Value = serde_json::from_str(arguments).unwrap_or(json!({}));
        let mut item = json!({ "type": format!("{}_call", self.name()) });
        match self {
            Self::ToolSearch => item["execution"] = "client".into(),
            Self::LocalShell => {
                arguments["type"] = "exec".into();
                arguments["env"] = json!({});
            }
            Self::ApplyPatch | Self::Shell => {}
        }
        item[self.member()] = arguments;
        item
    }
}

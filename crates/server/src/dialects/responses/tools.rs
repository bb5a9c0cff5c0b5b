//! Presents each kind of tool to the model as a function, and remembers the form in which its calls
//! must be given back.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};

use ninfer_chat::Tool;

use super::builtin::BuiltinTool;
use crate::dialects::field::JsonField;
use crate::dialects::toolbox::{ToolSource, Toolbox};
use crate::dialects::{openai, tools};
use crate::error::Result;
use crate::request::Tools;

/// The most tools that all references to namespaces may stand for. Each reference is short and can be
/// repeated, so a small body could otherwise cost much work.
const MOST_EXPANDED: usize = 16 * tools::MOST_TOOLS;

/// How the client knows a tool.
pub(super) struct ToolRoute {
    pub(super) namespace: Option<String>,
    pub(super) name: String,
    pub(super) kind: ToolKind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ToolKind {
    Function,
    Custom,
    Builtin(BuiltinTool),
}

/// By the name that the model knows.
pub(super) type ToolRoutes = HashMap<String, ToolRoute>;

/// A request's tools, with the namespaces that they came in.
pub(super) struct ToolCatalogue {
    toolbox: Toolbox<ToolRoute>,
    namespaces: Namespaces,
}

#[derive(Default)]
struct Namespaces {
    /// The model's names for the tools of each.
    members: HashMap<String, HashSet<String>>,
    /// How many tools the references to them have stood for so far.
    expanded: Cell<usize>,
}

impl ToolCatalogue {
    pub(super) fn new() -> Self {
        Self { toolbox: Toolbox::new(), namespaces: Namespaces::default() }
    }

    /// Adds a list of tools and namespaces. Those of a search are given back, as the model sees them.
    pub(super) fn add_all(
        &mut self,
        list: &JsonField<'_>,
        source: ToolSource,
    ) -> Result<Vec<Tool>> {
        let mut added = Vec::new();
        for field in tools::list(list)? {
            added.extend(self.add(&field, source)?);
        }
        Ok(added)
    }

    fn add(&mut self, field: &JsonField<'_>, source: ToolSource) -> Result<Vec<Tool>> {
        let mut namespace = None;
        let mut about = None;
        let mut members = vec![field.clone()];
        if field.kind()? == "namespace" {
            let header = tools::function(field, "parameters")?;
            namespace = Some(header.name);
            about = header.description;
            members = tools::list(&field.get("tools"))?;
        }
        let mut added = Vec::new();
        for member in members {
            let Some((mut tool, kind)) = read(&member)? else { continue };
            let known_as = qualified(namespace.as_deref(), &tool.name);
            let name = std::mem::replace(&mut tool.name, known_as);
            // Templates have no place for a namespace, so its first tool says what it is for.
            if let Some(about) = about.take().filter(|about| !about.is_empty()) {
                let own = tool.description.unwrap_or_default();
                tool.description = Some(format!("{about}\n\n{own}").trim_end().into());
            }
            if let Some(namespace) = &namespace {
                let names = self.namespaces.members.entry(namespace.clone()).or_default();
                names.insert(tool.name.clone());
            }
            let route = ToolRoute { namespace: namespace.clone(), name, kind };
            if source == ToolSource::Search {
                added.push(tool.clone());
            }
            self.toolbox.add(tool, route, source)?;
        }
        Ok(added)
    }

    /// Applies the `tools` of a `configuration_update`.
    pub(super) fn update(&mut self, update: &JsonField<'_>) -> Result<()> {
        if update.get("replace").is_given() {
            self.toolbox.remove_all();
        }
        for reference in tools::list(&update.get("remove"))? {
            self.set_available(&reference, false)?;
        }
        for entry in tools::list(&update.first_of(&["replace", "add"]))? {
            let definition = entry.get("definition");
            if definition.is_given() {
                self.add(&definition, ToolSource::Update)?;
            } else {
                self.set_available(&entry.get("reference"), true)?;
            }
        }
        Ok(())
    }

    fn set_available(&mut self, reference: &JsonField<'_>, available: bool) -> Result<()> {
        for name in names(&self.namespaces, reference)? {
            self.toolbox.set_available(&name, available);
        }
        Ok(())
    }

    /// The tools that are left, with the body's `tool_choice` applied.
    pub(super) fn apply_tool_choice(self, body: &JsonField<'_>) -> Result<(Tools, ToolRoutes)> {
        let (tools, routes) = self.toolbox.finish();
        let names = |reference: &JsonField<'_>| {
            let is_direct = matches!(reference.kind()?, "" | "function" | "custom" | "tool");
            let mut names = names(&self.namespaces, reference)?;
            names.retain(|name| is_direct || routes.contains_key(name));
            Ok(names)
        };
        let tools = openai::apply_tool_choice(body, &body.get("tool_choice"), tools, names)?;
        Ok((tools, routes))
    }
}

/// `None` for a hosted tool, which is the vendor's to run, so that the model is not told of it.
fn read(field: &JsonField<'_>) -> Result<Option<(Tool, ToolKind)>> {
    Ok(match field.kind()? {
        "" | "function" => Some((tools::function(field, "parameters")?, ToolKind::Function)),
        "custom" => Some((tools::custom(field)?, ToolKind::Custom)),
        kind => match BuiltinTool::named(kind).filter(|builtin| !builtin.is_hosted(field.value)) {
            Some(builtin) => Some((builtin.tool(field)?, ToolKind::Builtin(builtin))),
            // No hosted tool has both, so this is a function whose type is misspelt.
            None if field.get("name").is_given() && field.get("parameters").is_given() => {
                return Err(field.unknown_kind());
            }
            None => None,
        },
    })
}

/// The model's names for the tools that a choice or an update refers to.
fn names(namespaces: &Namespaces, reference: &JsonField<'_>) -> Result<Vec<String>> {
    Ok(match reference.kind()? {
        "" | "function" | "custom" | "tool" => vec![name(reference)?],
        "namespace" => {
            let members = namespaces.members.get(reference.get("name").required_text()?);
            namespaces.expanded.update(|count| count + members.map_or(0, HashSet::len));
            if namespaces.expanded.get() > MOST_EXPANDED {
                let limit =
                    format!("references may stand for at most {MOST_EXPANDED} tools in all");
                return Err(reference.error(limit));
            }
            members.into_iter().flatten().cloned().collect()
        }
        kind => Vec::from_iter(BuiltinTool::named(kind).map(|builtin| builtin.name().into())),
    })
}

/// The model's name for the function or custom tool that a call or a choice refers to.
pub(super) fn name(field: &JsonField<'_>) -> Result<String> {
    Ok(qualified(field.get("namespace").text()?, field.get("name").required_text()?))
}

fn qualified(namespace: Option<&str>, name: &str) -> String {
    match namespace {
        Some(namespace) => format!("{}__{name}", namespace.trim_end_matches('_')),
        None => name.into(),
    }
}

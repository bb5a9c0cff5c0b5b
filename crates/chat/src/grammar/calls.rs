//! The grammars of calls: one for the tools' names, and one for each tool's arguments.
//!
//! Because they are separate, no tool's schema affects another's, and a tool that is never called
//! costs little.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, PoisonError};

use llguidance::{Matcher, ParserFactory};
use serde_json::Value;

use super::keywords::{Strictness, UNSUPPORTED};
use super::lark::{either, literal};
use super::members::ObjectUse;
use super::writer::{GrammarWriter, unsatisfiable};
use super::{matcher, size};
use crate::markup::{CALL_CLOSE, CALL_OPEN, FUNCTION_OPEN};
use crate::schema::literal::escaped;
use crate::schema::types::JsonType;
use crate::schema::variant::Schema;
use crate::{CallStyle, Error, Tool};

/// The most bytes in the schemas of a request's strict tools.
const MAX_STRICT_BYTES: usize = 8 << 20;
/// The most bytes in the grammars that those give.
const MAX_STRICT_SOURCE_BYTES: usize = 64 << 20;
/// A grammar is usually compiled when its tool is called, which holds up the other replies. From
/// this size of schema on the delay would be noticed, so the grammar is compiled in advance.
const LARGE_BYTES: usize = 8 << 10;
/// The most bytes of schemas whose grammars are compiled in advance.
const MAX_PRECOMPILED_BYTES: usize = 1 << 20;
/// A shorter grammar is well within llguidance's limits.
const SHORT_SOURCE_BYTES: usize = 32 << 10;

/// The grammars of one request's tools.
pub(super) struct CallGrammars {
    factory: Arc<ParserFactory>,
    /// The tools that may be called.
    pub(super) tools: Arc<[Tool]>,
    /// Calls of tools that are not strict are constrained too.
    constrains_all: bool,
    names: Matcher,
    /// The grammars that have been compiled, by the tool's index and the style of the call.
    arguments: Mutex<HashMap<(usize, CallStyle), Matcher>>,
}

/// The Lark text of a tool's grammar.
struct ArgumentsSource {
    text: String,
    /// It is short and has no limits on strings or numbers, so it is sure to compile.
    surely_compiles: bool,
}

/// The grammar of the tag that opens a call.
///
/// Each grammar takes over once the tool-call parser has reached its beginning. One token may span
/// two grammars, so each also allows the first few characters of the next: here, a line break.
pub(super) fn opening() -> String {
    format!(r#"{} "\n"?"#, literal(CALL_OPEN))
}

impl CallGrammars {
    /// Refuses any strict tool that cannot be enforced. Call it within [`matcher::on_deep_stack`].
    pub(super) fn new(
        factory: &Arc<ParserFactory>,
        tools: &[Tool],
        style: CallStyle,
        constrains_all: bool,
    ) -> Result<Self, Error> {
        check_strict_size(tools)?;
        let mut precompiled = HashMap::new();
        let mut precompiled_bytes = 0;
        let mut checked = HashSet::new();
        let mut checked_bytes = 0;
        for (index, tool) in
            tools.iter().enumerate().filter(|(_, tool)| constrains_all || tool.strict)
        {
            let bytes = size::measure(&tool.parameters).unwrap_or(0);
            if bytes >= LARGE_BYTES && precompiled_bytes + bytes <= MAX_PRECOMPILED_BYTES {
                precompiled_bytes += bytes;
                precompiled.insert((index, style), compile_arguments(factory, tool, style)?);
            } else if tool.strict {
                let source = arguments_source(&tool.parameters, style, Strictness::Strict)
                    .map_err(in_tool(tool))?;
                checked_bytes += source.text.len();
                if checked_bytes > MAX_STRICT_SOURCE_BYTES {
                    let fault =
                        format!("grammars of more than {MAX_STRICT_SOURCE_BYTES} bytes in all");
                    return Err(Error::GrammarTooLarge(fault));
                }
                // It is compiled only to refuse it now if it cannot be, and once for tools that
                // share a schema.
                if !source.surely_compiles && checked.insert(source.text.clone()) {
                    matcher::compile(factory, source.text).map_err(in_tool(tool))?;
                }
            }
        }
        Ok(Self {
            factory: factory.clone(),
            tools: tools.into(),
            constrains_all,
            names: matcher::compile(factory, names_source(tools, style))?,
            arguments: Mutex::new(precompiled),
        })
    }

    /// The grammar of what follows `<tool_call>`, up to the end of a tool's name.
    pub(super) fn names(&self) -> Matcher {
        self.names.deep_clone()
    }

    /// The grammar of what follows a tool's name, or `None` if its calls are not constrained.
    pub(super) fn arguments(
        &self,
        index: usize,
        style: CallStyle,
    ) -> Result<Option<Matcher>, Error> {
        let tool = &self.tools[index];
        if !self.constrains_all && !tool.strict {
            return Ok(None);
        }
        let mut compiled = self.arguments.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(matcher) = compiled.get(&(index, style)) {
            return Ok(Some(matcher.deep_clone()));
        }
        let matcher = matcher::on_deep_stack(|| compile_arguments(&self.factory, tool, style))?;
        compiled.insert((index, style), matcher.deep_clone());
        Ok(Some(matcher))
    }
}

fn check_strict_size(tools: &[Tool]) -> Result<(), Error> {
    let mut bytes = 0;
    for tool in tools.iter().filter(|tool| tool.strict) {
        bytes += size::measure(&tool.parameters).map_err(in_tool(tool))?;
    }
    if bytes > MAX_STRICT_BYTES {
        return Err(Error::GrammarTooLarge(format!(
            "{bytes} bytes in all, past {MAX_STRICT_BYTES}"
        )));
    }
    Ok(())
}

fn names_source(tools: &[Tool], style: CallStyle) -> String {
    let before = match style {
        CallStyle::Xml => literal(FUNCTION_OPEN),
        CallStyle::Json => r#"/\{"name": ?"/"#.into(),
    };
    let after = match style {
        CallStyle::Xml => r#"">" "\n"?"#,
        CallStyle::Json => r#"/"(, ?"arguments":)?/"#,
    };
    let spell = |tool: &Tool| match style {
        CallStyle::Xml => literal(&tool.name),
        CallStyle::Json => literal(&escaped(&tool.name)),
    };
    let names = either(tools.iter().map(spell)).unwrap_or_default();
    format!("start: NAME\nNAME: \"\\n\"? {before} {names} {after}\n")
}

/// For a tool that is not strict, less and less of the schema is enforced until it compiles.
fn compile_arguments(
    factory: &ParserFactory,
    tool: &Tool,
    style: CallStyle,
) -> Result<Matcher, Error> {
    let attempt = |parameters, strictness| {
        matcher::compile(factory, arguments_source(parameters, style, strictness)?.text)
    };
    if tool.strict {
        return attempt(&tool.parameters, Strictness::Strict).map_err(in_tool(tool));
    }
    attempt(&tool.parameters, Strictness::Lenient)
        .or_else(|_| attempt(&tool.parameters, Strictness::Outline))
        .or_else(|_| attempt(&Value::Null, Strictness::Outline))
}

/// The rest of a call after its name, and the opening of the next call if there is one.
fn arguments_source(
    parameters: &Value,
    style: CallStyle,
    strictness: Strictness,
) -> Result<ArgumentsSource, Error> {
    size::measure(parameters)?;
    let mut writer = GrammarWriter::new(parameters, strictness);
    let mut variants = writer.variants(&Schema::new(parameters))?;
    variants.retain(|variant| variant.has_type(JsonType::Object));
    for &part in variants.iter().flat_map(|variant| &variant.parts) {
        for keyword in ["enum", "const"].into_iter().filter(|&keyword| part.get(keyword).is_some())
        {
            writer.keywords.unenforced(
                part,
                keyword,
                &format!("{UNSUPPORTED} for the arguments as a whole"),
            )?;
        }
    }
    let call = match style {
        CallStyle::Xml => {
            let arguments = writer.xml_arguments(&variants)?.ok_or_else(unsatisfiable)?;
            format!(r#""\n"? {arguments}"#)
        }
        CallStyle::Json => {
            let mut alternatives = Vec::new();
            for variant in &variants {
                alternatives.extend(writer.json_object(variant, ObjectUse::JsonArguments)?);
            }
            let arguments = either(alternatives).ok_or_else(unsatisfiable)?;
            format!(r#"/, ?"arguments": ?/ {arguments} "}}" "\n"? {}"#, literal(CALL_CLOSE))
        }
    };
    let text = writer.rules.source(&format!(r#"{call} ("\n" {})?"#, opening()))?;
    Ok(ArgumentsSource {
        surely_compiles: writer.trials.is_empty() && text.len() < SHORT_SOURCE_BYTES,
        text,
    })
}

/// Adds the tool's name to a refusal.
fn in_tool(tool: &Tool) -> impl Fn(Error) -> Error {
    move |error| match error {
        Error::Grammar(fault) => Error::Grammar(format!("in tool {:?}, {fault}", tool.name)),
        Error::GrammarTooLarge(fault) => {
            Error::GrammarTooLarge(format!("{fault}, in tool {:?}", tool.name))
        }
        other => other,
    }
}

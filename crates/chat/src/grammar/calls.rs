//! The grammars of calls: one for the tools' names, and one for each tool's arguments.
//!
//! Kept apart, no tool's schema bears on another's, and a tool that is never called costs little.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, PoisonError};

use llguidance::{Matcher, ParserFactory};
use serde_json::Value;

use super::keywords::UNSUPPORTED;
use super::lark::{either, literal};
use super::members::Setting;
use super::writer::{Rigour, Writer, unsatisfiable};
use super::{matcher, size};
use crate::tools::literal::escaped;
use crate::tools::schema::{Kind, Schema};
use crate::tools::{CALL_CLOSE, CALL_OPEN, FUNCTION_OPEN};
use crate::{CallStyle, Error, Tool};

/// The most bytes in the schemas of a request's strict tools, and in the grammars that they give.
const MOST_STRICT_BYTES: usize = 8 << 20;
const MOST_STRICT_SOURCE_BYTES: usize = 64 << 20;
/// A grammar is compiled when its tool is called, which holds up the other replies. For a schema of
/// this size that would be felt, so it is compiled beforehand.
const LARGE_BYTES: usize = 8 << 10;
/// The most bytes of schemas whose grammars are kept from beforehand.
const MOST_KEPT_BYTES: usize = 1 << 20;
const PLAIN_SOURCE_BYTES: usize = 32 << 10;

pub(super) struct Calls {
    factory: Arc<ParserFactory>,
    pub(super) tools: Arc<[Tool]>,
    /// Tools that are not strict are held to their schemas too.
    holds_all: bool,
    names: Matcher,
    arguments: Mutex<HashMap<(usize, CallStyle), Matcher>>,
}

struct Source {
    text: String,
    /// It is short and has no limits on strings or numbers, so it is sure to compile.
    is_plain: bool,
}

/// The tag that opens a call.
///
/// Each grammar takes over once the parser has got to its beginning. The one before it goes on a
/// little further, as this does with the line break, since one token may span the two.
pub(super) fn opening() -> String {
    format!(r#"{} "\n"?"#, literal(CALL_OPEN))
}

impl Calls {
    /// Refuses any strict tool that cannot be enforced. Call it on a deep stack.
    pub(super) fn new(
        factory: &Arc<ParserFactory>,
        tools: &[Tool],
        style: CallStyle,
        holds_all: bool,
    ) -> Result<Self, Error> {
        check_strict_size(tools)?;
        let mut kept = HashMap::new();
        let mut kept_bytes = 0;
        let mut checked = HashSet::new();
        let mut checked_bytes = 0;
        for (index, tool) in tools.iter().enumerate().filter(|(_, tool)| holds_all || tool.strict) {
            let bytes = size::measure(&tool.parameters).unwrap_or(0);
            if bytes >= LARGE_BYTES && kept_bytes + bytes <= MOST_KEPT_BYTES {
                kept_bytes += bytes;
                kept.insert((index, style), compile_arguments(factory, tool, style)?);
            } else if tool.strict {
                let source =
                    source(&tool.parameters, style, Rigour::Strict).map_err(naming(tool))?;
                checked_bytes += source.text.len();
                if checked_bytes > MOST_STRICT_SOURCE_BYTES {
                    let fault =
                        format!("grammars of more than {MOST_STRICT_SOURCE_BYTES} bytes in all");
                    return Err(Error::GrammarTooLarge(fault));
                }
                if !source.is_plain && checked.insert(source.text.clone()) {
                    matcher::compile(factory, source.text).map_err(naming(tool))?;
                }
            }
        }
        Ok(Self {
            factory: factory.clone(),
            tools: tools.into(),
            holds_all,
            names: matcher::compile(factory, names(tools, style))?,
            arguments: Mutex::new(kept),
        })
    }

    /// The grammar of what follows `<tool_call>`, up to the end of a tool's name.
    pub(super) fn names(&self) -> Matcher {
        self.names.deep_clone()
    }

    /// The grammar of what follows a tool's name, unless the tool is not held to its schema.
    pub(super) fn arguments(
        &self,
        index: usize,
        style: CallStyle,
    ) -> Result<Option<Matcher>, Error> {
        let tool = &self.tools[index];
        if !self.holds_all && !tool.strict {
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
        bytes += size::measure(&tool.parameters).map_err(naming(tool))?;
    }
    if bytes > MOST_STRICT_BYTES {
        return Err(Error::GrammarTooLarge(format!(
            "{bytes} bytes in all, past {MOST_STRICT_BYTES}"
        )));
    }
    Ok(())
}

fn names(tools: &[Tool], style: CallStyle) -> String {
    let (before, after) = match style {
        CallStyle::Xml => (literal(FUNCTION_OPEN), r#"">" "\n"?"#),
        CallStyle::Json => (r#"/\{"name": ?"/"#.into(), r#"/"(, ?"arguments":)?/"#),
    };
    let spell = |tool: &Tool| match style {
        CallStyle::Xml => literal(&tool.name),
        CallStyle::Json => literal(&escaped(&tool.name)),
    };
    let names = either(tools.iter().map(spell)).unwrap_or_default();
    format!("start: NAME\nNAME: \"\\n\"? {before} {names} {after}\n")
}

/// A tool that is not strict is held to as much of its schema as compiles.
fn compile_arguments(
    factory: &ParserFactory,
    tool: &Tool,
    style: CallStyle,
) -> Result<Matcher, Error> {
    let attempt =
        |parameters, rigour| matcher::compile(factory, source(parameters, style, rigour)?.text);
    if tool.strict {
        return attempt(&tool.parameters, Rigour::Strict).map_err(naming(tool));
    }
    attempt(&tool.parameters, Rigour::Lenient)
        .or_else(|_| attempt(&tool.parameters, Rigour::Outline))
        .or_else(|_| attempt(&Value::Null, Rigour::Outline))
}

/// The rest of a call after its name, and the opening of the next call if there is one.
fn source(parameters: &Value, style: CallStyle, rigour: Rigour) -> Result<Source, Error> {
    size::measure(parameters)?;
    let mut writer = Writer::new(parameters, rigour);
    let mut shapes = writer.shapes(&Schema::new(parameters))?;
    shapes.retain(|shape| shape.has_type(Kind::Object));
    for &part in shapes.iter().flat_map(|shape| &shape.parts) {
        for keyword in ["enum", "const"].into_iter().filter(|&it| part.get(it).is_some()) {
            writer.pass_over(
                part,
                keyword,
                &format!("{UNSUPPORTED} for the arguments as a whole"),
            )?;
        }
    }
    let call = match style {
        CallStyle::Xml => {
            let arguments = writer.xml_arguments(&shapes)?.ok_or_else(unsatisfiable)?;
            format!(r#""\n"? {arguments}"#)
        }
        CallStyle::Json => {
            let mut ways = Vec::new();
            for shape in &shapes {
                ways.extend(writer.json_object(shape, Setting::JsonArguments)?);
            }
            let arguments = either(ways).ok_or_else(unsatisfiable)?;
            format!(r#"/, ?"arguments": ?/ {arguments} "}}" "\n"? {}"#, literal(CALL_CLOSE))
        }
    };
    let text = writer.rules.source(&format!(r#"{call} ("\n" {})?"#, opening()))?;
    Ok(Source { is_plain: writer.trials.is_empty() && text.len() < PLAIN_SOURCE_BYTES, text })
}

/// Adds the tool's name to a refusal.
fn naming(tool: &Tool) -> impl Fn(Error) -> Error {
    move |error| match error {
        Error::Grammar(fault) => Error::Grammar(format!("in tool {:?}, {fault}", tool.name)),
        Error::GrammarTooLarge(fault) => {
            Error::GrammarTooLarge(format!("{fault}, in tool {:?}", tool.name))
        }
        other => other,
    }
}

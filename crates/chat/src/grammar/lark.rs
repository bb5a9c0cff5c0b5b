//! Writes a constraint in llguidance's variant of Lark.

use llguidance::regex_to_lark;
use serde_json::{Value, json};

use super::{Constraint, Format};
use crate::tools::schema::{Argument, admits_strings, choices, resolved, types};
use crate::tools::{
    CALL_CLOSE, CALL_OPEN, FUNCTION_CLOSE, FUNCTION_OPEN, PARAMETER_CLOSE, PARAMETER_OPEN,
};
use crate::{CallStyle, Error, Tool};

/// Each argument repeats the definitions that it refers to, so a small schema can give a huge text.
const MOST_ARGUMENT_BYTES: usize = 8 << 20;
const ANY_TEXT: &str = "/(?s:.*)/";

/// With `loose`, tools that are not strict take any arguments.
pub(super) fn grammar(constraint: Constraint<'_>, loose: bool) -> Result<String, Error> {
    let Constraint { format, tools, style } = constraint;
    let mut rules = Rules::default();
    let mut answers = Vec::from_iter(format.map(|format| match format {
        Format::Text => ANY_TEXT.into(),
        Format::Json { schema, .. } => json_value(schema, schema, true),
        Format::Regex(pattern) => regex(pattern),
        Format::Choice(texts) => either(texts.iter().map(|text| literal(text))),
    }));
    if !tools.is_empty() {
        let calls = tools.iter().map(|tool| {
            let parameters = if loose && !tool.strict { &Value::Null } else { &tool.parameters };
            match style {
                CallStyle::Json => Ok(json_call(tool, parameters)),
                CallStyle::Xml => xml_call(tool, parameters, &mut rules),
            }
        });
        let calls = either(calls.collect::<Result<Vec<_>, _>>()?.into_iter());
        let call = rules.add(format!("\"\\n\" {calls} {}", literal(&format!("\n{CALL_CLOSE}"))));
        let first = match format {
            Some(Format::Text) => rules.add_lazy(format!("{ANY_TEXT} {}", literal(CALL_OPEN))),
            _ => literal(CALL_OPEN),
        };
        answers.push(format!("{first} {call} ({} {call})*", literal(&format!("\n{CALL_OPEN}"))));
    }
    Ok(format!("start: {}\n{}", answers.join(" | "), rules.lines.concat()))
}

#[derive(Default)]
struct Rules {
    lines: Vec<String>,
    bytes: usize,
}

impl Rules {
    /// Returns the rule's name.
    fn add(&mut self, body: String) -> String {
        self.add_with("", body)
    }

    /// A rule that ends at its first match.
    fn add_lazy(&mut self, body: String) -> String {
        self.add_with("[lazy]", body)
    }

    fn add_with(&mut self, attribute: &str, body: String) -> String {
        let name = format!("rule_{}", self.lines.len());
        self.bytes += body.len();
        self.lines.push(format!("{name}{attribute}: {body}\n"));
        name
    }
}

fn json_call(tool: &Tool, parameters: &Value) -> String {
    let mut schema = json!({ "type": "object" });
    if let Some(members) = parameters.as_object() {
        members.iter().for_each(|(key, value)| schema[key] = value.clone());
    }
    // Left open, a schema lets the model invent arguments without end.
    if schema.get("properties").is_some() && schema.get("additionalProperties").is_none() {
        schema["additionalProperties"] = false.into();
    }
    let head = literal(&format!("{{\"name\": {}, \"arguments\": ", json!(tool.name)));
    format!("{head} {} \"}}\"", json_value(&schema, &schema, tool.strict))
}

/// Arguments come in the order of the schema.
fn xml_call(tool: &Tool, parameters: &Value, rules: &mut Rules) -> Result<String, Error> {
    let object = resolved(parameters, parameters);
    let mut parts = vec![literal(&format!("{FUNCTION_OPEN}{}>\n", tool.name))];
    let Some(properties) = object["properties"].as_object() else {
        let value = rules.add_lazy(format!("{ANY_TEXT} {}", value_end()));
        let any = format!("({} /[^>\\n]+>\\n/ {value})*", literal(PARAMETER_OPEN));
        parts.extend((object["additionalProperties"] != false).then_some(any));
        return Ok(parts.join(" ") + " " + &literal(FUNCTION_CLOSE));
    };
    for (key, schema) in properties {
        let argument = Argument::new(parameters, key);
        let value = if argument.admits_strings() {
            let texts = argument.alternatives().into_iter().flat_map(text_patterns);
            rules.add_lazy(format!("{} {}", either(texts), value_end()))
        } else {
            rules.add(format!("{} {}", json_value(schema, parameters, tool.strict), value_end()))
        };
        if rules.bytes > MOST_ARGUMENT_BYTES {
            return Err(Error::Grammar("its references repeat too much".into()));
        }
        let required = object["required"].as_array().is_some_and(|keys| keys.contains(&json!(key)));
        let open = literal(&format!("{PARAMETER_OPEN}{key}>\n"));
        parts.push(format!("({open} {value}){}", if required { "" } else { "?" }));
    }
    Ok(parts.join(" ") + " " + &literal(FUNCTION_CLOSE))
}

fn value_end() -> String {
    literal(&format!("\n{PARAMETER_CLOSE}\n"))
}

/// The ways in which a value that is read as text can follow `schema`.
fn text_patterns(schema: &Value) -> Vec<String> {
    let mut patterns = Vec::from_iter(types(schema).contains(&"null").then(|| literal("null")));
    if let Some(choices) = choices(schema) {
        patterns.extend(choices.iter().filter_map(Value::as_str).map(literal));
    } else if admits_strings(schema) {
        let most = schema["maxLength"].as_u64().map(|most| most.to_string()).unwrap_or_default();
        let length = format!("/(?s:.{{{},{most}}})/", schema["minLength"].as_u64().unwrap_or(0));
        patterns.push(match schema["pattern"].as_str() {
            Some(pattern) => format!("({length} & {})", regex(&anywhere(pattern))),
            None => length,
        });
    }
    patterns
}

/// A schema's pattern may match any part of the text, unless it is anchored.
fn anywhere(pattern: &str) -> String {
    let (before, rest) = pattern.strip_prefix('^').map_or(("(?s:.*)", pattern), |rest| ("", rest));
    let anchored = rest.strip_suffix('$').filter(|rest| !rest.ends_with('\\'));
    let (after, rest) = anchored.map_or(("(?s:.*)", rest), |rest| ("", rest));
    format!("{before}(?:{rest}){after}")
}

/// A value that follows `schema`, whose references lead into `root`. Unless it is `strict`, rules
/// that cannot be enforced are passed over.
fn json_value(schema: &Value, root: &Value, strict: bool) -> String {
    let mut schema = if schema.is_object() { schema.clone() } else { json!({}) };
    for key in ["$defs", "definitions"] {
        if let Some(definitions) = root.get(key) {
            schema[key] = definitions.clone();
        }
    }
    // Free white space would let a model fill its whole output with it.
    schema["x-guidance"] = json!({
        "whitespace_flexible": false,
        "item_separator": ", ?",
        "key_separator": ": ?",
        "coerce_one_of": true,
        "lenient": !strict,
    });
    format!("%json {schema}")
}

fn regex(pattern: &str) -> String {
    format!("/{}/", regex_to_lark(pattern, "dw"))
}

fn literal(text: &str) -> String {
    json!(text).to_string()
}

fn either(alternatives: impl Iterator<Item = String>) -> String {
    format!("({})", alternatives.collect::<Vec<_>>().join(" | "))
}

//! Arguments in the XML style.
//!
//! A string has no quotes, so it and the tags that end it are one lexeme. That lexeme must end just
//! where `tools/xml/value.rs` ends the value. It takes the faults that the parser takes, since a
//! model that is denied its ending would write on inside the string.

use super::lark::{ANY_TEXT, either, literal};
use super::members::Setting;
use super::order::{self, Entry, Presence};
use super::scalars::NUMBER;
use super::writer::Writer;
use crate::Error;
use crate::tools::literal::Literal;
use crate::tools::schema::{Kind, Shape};
use crate::tools::validate::fits;

/// The terminals that every call's grammar uses, each with its definition.
const TERMINALS: &[(&str, &str)] = &[
    // Any bytes. Only in this spelling does llguidance see that nothing follows a forbidden tag;
    // otherwise it searches all texts for a way on, until its fuel runs out.
    ("ANY", r"~/[^\s\S]/"),
    ("SPACE", r"/[ \t\r\n]*/"),
    // Text after which a line starts.
    ("LINES", r#"(ANY "\n")?"#),
    // What follows a value: the next argument, or the end of the call.
    ("NEXT", r#""<parameter=""#),
    ("END", r#""</function>" "\n"? "</tool_call>""#),
    ("CLOSING", r#""</parameter>" | "</function>" | "</tool_call>""#),
    ("TAG", r#""<parameter" | "<function" | "<tool_call>" | CLOSING"#),
    // Only text without tags may end carelessly, so a value cannot begin with such an ending.
    ("PLAIN", "~(ANY TAG ANY)"),
    ("RUN", r#"(SPACE (CLOSING | "<tool_call>"))* SPACE"#),
    ("CALL_END", r#"PLAIN CLOSING RUN ("</tool_call>" | "<tool_call>" RUN "<function=")"#),
    ("VALUE_END", r#"((PLAIN & LINES) | PLAIN ("</parameter>" SPACE)+) NEXT"#),
    // Nor can it go on after a line that closes nothing.
    ("STRAY", r#"(~(ANY "<parameter" ANY) & LINES) "</parameter>" /[ \t]*[\r\n<]/"#),
    ("CARELESS", "VALUE_END | STRAY | (CALL_END & (LINES TAG ANY))"),
    // An argument that a value quotes. A regular expression cannot count, so the elements within
    // it hold no others.
    ("KEY_TAG", r#"NEXT /[^<>\n]*>/"#),
    ("QUOTING", r#""\n" KEY_TAG | KEY_TAG /[\r\n]/"#),
    ("FLAT", r#"~(ANY (/<parameter[= ]/ | "</parameter>") ANY)"#),
    ("QUOTE", r#"QUOTING FLAT (/<parameter[= ]/ FLAT "</parameter>" FLAT)* "</parameter>""#),
    // The text around quoted arguments, which never ends the value with its tags on their own lines.
    ("EXACT_END", r#""\n</parameter>" SPACE "\n" (NEXT | "</function>" SPACE "</tool_call>")"#),
    ("UNQUOTED", "~(ANY (QUOTING | EXACT_END) ANY)"),
    ("LEAD", r#"UNQUOTED & ~(ANY (KEY_TAG | "\n</parameter>" SPACE))"#),
    // A value, and the line break after it.
    ("CONTENT", "((LEAD QUOTE)* UNQUOTED) & ~(CARELESS ANY)"),
    ("CLOSE", r#""\n</parameter>" ("\n"? "</parameter>")? "\n"?"#),
    // These tags within one line are only a mention.
    ("APART", r#"~(ANY "</parameter></function></tool_call>")"#),
];

/// Templates show earlier calls as Python prints them, and models copy that.
const PYTHON_WORDS: [(&str, Literal); 3] =
    [("None", Literal::Null), ("True", Literal::Bool(true)), ("False", Literal::Bool(false))];

impl<'a> Writer<'a> {
    /// The arguments of a call, and its closing tags.
    pub(super) fn xml_arguments(&mut self, shapes: &[Shape<'a>]) -> Result<Option<String>, Error> {
        for (name, body) in TERMINALS {
            self.rules.define(name, body);
        }
        let mut ways = Vec::new();
        for shape in shapes {
            let Some(entries) = self.xml_entries(shape)? else { continue };
            let counts = shape.counts("minProperties", "maxProperties");
            let Some(sequence) = order::sequence(&mut self.rules, entries, counts, false) else {
                continue;
            };
            ways.extend(sequence.members.map(|members| format!("NEXT {members}")));
            ways.extend(sequence.may_be_empty.then(|| "END".into()));
        }
        Ok(either(ways))
    }

    fn xml_entries(&mut self, shape: &Shape<'a>) -> Result<Option<Vec<Entry>>, Error> {
        let Some(members) = self.members(shape, Setting::XmlArguments)? else { return Ok(None) };
        let owns_keys = shape.is_map() || !shape.takes_other_arguments();
        let mut entries = Vec::new();
        for member in members {
            let shapes = self.shapes(&member.schema)?;
            let brackets = [(Kind::Array, "["), (Kind::Object, "{")];
            let brackets =
                brackets.into_iter().filter(|&(kind, _)| shapes.iter().any(|it| it.admits(kind)));
            let brackets = either(brackets.map(|(_, bracket)| literal(bracket)));
            // The strings of an array or object may hold tags, after which the end must be exact.
            let has_strings = brackets.is_some();
            let other = self.xml_literal(&shapes)?;
            let text = self.bare_strings(&shapes)?.map(|text| match other {
                Some(_) if text != ANY_TEXT => making_way(&text, brackets),
                _ => text,
            });
            let mut value_before = |next, is_sure| {
                let text = text
                    .as_ref()
                    .map(|text| self.rules.lexeme(string(text, &member.key, next, is_sure)));
                let other = other.as_ref().map(|other| {
                    let end = self.rules.lexeme(match is_sure {
                        _ if has_strings => format!(r#""\n</parameter>\n" {next}"#),
                        true => format!("CLOSE {next} | {}", closed_in_line(next)),
                        false => format!("CLOSE {next}"),
                    });
                    format!("{other} {end}")
                });
                either(text.into_iter().chain(other)).map(|value| self.rules.rule(value))
            };
            // Only a key of the tool's own is sure to end a value that lacks its closing line.
            match value_before("NEXT", owns_keys).zip(value_before("END", true)) {
                Some((more, last)) => {
                    let head = self.rules.lexeme(format!(r#"{} ">\n""#, member.key));
                    entries.push(Entry { presence: member.presence, head, more, last });
                }
                None if member.presence == Presence::Required => return Ok(None),
                None => {}
            }
        }
        Ok(Some(entries))
    }

    /// A value that is no string.
    fn xml_literal(&mut self, shapes: &[Shape<'a>]) -> Result<Option<String>, Error> {
        let mut ways = Vec::from_iter(self.json_of(shapes, |kind| kind != Kind::String)?);
        for (word, value) in PYTHON_WORDS {
            if self.with_fuel(|fuel| shapes.iter().any(|shape| fits(&value, shape, fuel)))? {
                ways.push(self.rules.lexeme(literal(word)));
            }
        }
        Ok(either(ways))
    }
}

/// The lexer never goes back, so a string that began like another value would shut that one out.
/// Where all strings are allowed this does no harm, since the parser tells them apart.
fn making_way(text: &str, brackets: Option<String>) -> String {
    let word = format!(r"(/null|None|[Tt]rue|[Ff]alse/ | {NUMBER}) /[\n<]/");
    let starts = either(brackets.into_iter().chain([word])).unwrap_or_default();
    format!("({text} & ~({starts} ANY))")
}

/// A string that matches `text`, its closing tag, and the markup that comes `next`.
fn string(text: &str, key: &str, next: &str, is_sure: bool) -> String {
    let exact = format!(r#"(({text} "\n") & CONTENT) "</parameter>\n""#);
    let closed = format!("({exact} | ({text} & PLAIN) CLOSE) {next}");
    if !is_sure {
        return closed;
    }
    let open = format!(r#"({text} & PLAIN & ~(ANY "</" {key} ">")) "\n" {next}"#);
    format!(r#"{closed} | {open} | ({text} & PLAIN & ~(ANY "\n")) {}"#, closed_in_line(next))
}

/// A closing tag on the value's last line, and the markup that comes `next`.
fn closed_in_line(next: &str) -> String {
    format!(r#"(("</parameter>" "\n"? {next}) & APART)"#)
}

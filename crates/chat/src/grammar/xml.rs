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
const TERMINALS: [(&str, &str); 14] = [
    // Any bytes. Only in this spelling does llguidance see that nothing follows a forbidden tag;
    // otherwise it searches all texts for a way on, until its fuel runs out.
    ("ANY", r"~/[^\s\S]/"),
    ("SPACE", r"/[ \t\r\n]*/"),
    // Text after which a line starts.
    ("LINES", r#"(ANY "\n")?"#),
    // What follows a value: the next argument, or the end of the call.
    ("NEXT", r#""<parameter=""#),
    ("END", r#""</function>" "\n"? "</tool_call>""#),
    ("CALL_TAG", r#""<tool_call>" | "</tool_call>" | "<function=" | "</function>""#),
    ("CALL_CLOSER", r#"LINES ("</function>" | "</tool_call>") SPACE"#),
    ("CLOSER", r#"ANY "</parameter>" SPACE"#),
    // Text that neither closes a value nor quotes a call.
    ("PLAIN", r#"~((LINES ("</parameter>" | "<function=") | CLOSER (NEXT | CALL_TAG)) ANY)"#),
    // Nor does this end a value that was left open.
    ("SIMPLE", "PLAIN & ~((LINES NEXT | CALL_CLOSER CALL_TAG) ANY)"),
    // Nor will it, whichever tag comes next.
    ("SETTLED", "SIMPLE & ~CLOSER & ~CALL_CLOSER"),
    ("QUOTE", r#""<function=" ~(ANY "</function>" ANY) "</function>""#),
    ("CONTENT", r#"SIMPLE | (SETTLED & LINES) QUOTE ((PLAIN & ~CLOSER & ANY "\n") QUOTE)* PLAIN"#),
    ("CLOSE", r#""\n</parameter>" ("\n"? "</parameter>")?"#),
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
            let Some(entries) = self.xml_entries(shape, shapes.len() == 1)? else { continue };
            let counts = shape.counts("minProperties", "maxProperties");
            let Some(sequence) = order::sequence(&mut self.rules, entries, counts, false) else {
                continue;
            };
            ways.extend(sequence.members.map(|members| format!("NEXT {members}")));
            ways.extend(sequence.may_be_empty.then(|| "END".into()));
        }
        Ok(either(ways))
    }

    fn xml_entries(
        &mut self,
        shape: &Shape<'a>,
        is_alone: bool,
    ) -> Result<Option<Vec<Entry>>, Error> {
        let Some(members) = self.members(shape, Setting::XmlArguments)? else { return Ok(None) };
        let is_closed = !shape.takes_other_arguments();
        let mut entries = Vec::new();
        for member in members {
            let shapes = self.shapes(&member.schema)?;
            let brackets = [(Kind::Array, "["), (Kind::Object, "{")];
            let brackets =
                brackets.into_iter().filter(|&(kind, _)| shapes.iter().any(|it| it.admits(kind)));
            let brackets = either(brackets.map(|(_, bracket)| literal(bracket)));
            // Where the parser may take a value for JSON, only a new line ends a string within it.
            let gap = if is_alone && brackets.is_none() { r#""\n"?"# } else { r#""\n""# };
            let other = self.xml_literal(&shapes)?;
            let text = self.bare_strings(&shapes)?.map(|text| match other {
                Some(_) if text != ANY_TEXT => making_way(&text, brackets),
                _ => text,
            });
            let mut value_before = |next, may_stay_open| {
                let text = text
                    .as_ref()
                    .map(|text| self.rules.lexeme(string(text, gap, next, may_stay_open)));
                let other = other.as_ref().map(|other| {
                    let end = self
                        .rules
                        .lexeme(format!(r#"(CLOSE "\n"? | "</parameter>" {gap}) {next}"#));
                    format!("{other} {end}")
                });
                either(text.into_iter().chain(other)).map(|value| self.rules.rule(value))
            };
            // Only a key that the tool declares is sure to end a value that was left open.
            match value_before("NEXT", is_closed).zip(value_before("END", true)) {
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
fn string(text: &str, gap: &str, next: &str, may_stay_open: bool) -> String {
    let closed = format!(r#"({text} & CONTENT) CLOSE "\n"?"#);
    let closed_in_line =
        format!(r#"({text} & CONTENT & ~CLOSER & ~(ANY "\n")) "</parameter>" {gap}"#);
    let open = if may_stay_open { format!(r#" | ({text} & SETTLED) "\n""#) } else { String::new() };
    format!("({closed} | {closed_in_line}{open}) {next}")
}

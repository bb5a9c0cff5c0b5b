//! Values in JSON.

use serde_json::json;

use super::lark::{either, literal};
use super::members::Setting;
use super::order::{self, Entry, Presence};
use super::scalars::LARGEST_COUNT;
use super::writer::{Container, Writer, unsatisfiable};
use crate::Error;
use crate::tools::schema::{Kind, Schema, Shape};

/// References can chain them all, and each link takes stack, here and in llguidance.
const MOST_CONTAINERS: usize = 2048;
/// Free white space would let a model fill its whole output with it.
const COMMA: &str = "/, ?/";
const COLON: &str = "/: ?/";

impl<'a> Writer<'a> {
    /// An answer's members keep the schema's order, by which a user has the model reason first.
    pub(super) fn json_answer(&mut self) -> Result<String, Error> {
        self.ordered = true;
        self.json_value(&Schema::new(self.root))?.ok_or_else(unsatisfiable)
    }

    fn json_value(&mut self, schema: &Schema<'a>) -> Result<Option<String>, Error> {
        let shapes = self.shapes(schema)?;
        self.json_of(&shapes, |_| true)
    }

    /// A value that has one of `shapes`, and is of a kind that is `wanted`.
    pub(super) fn json_of(
        &mut self,
        shapes: &[Shape<'a>],
        wanted: impl Fn(Kind) -> bool,
    ) -> Result<Option<String>, Error> {
        let mut words = Vec::new();
        let mut ways = Vec::new();
        for shape in shapes {
            if let Some(choices) = self.choices(shape)? {
                for choice in choices {
                    match Kind::of(&choice.into()) {
                        kind if !wanted(kind) => {}
                        Kind::Array | Kind::Object => {
                            ways.push(self.json_rule(json!({ "const": choice })))
                        }
                        _ => words.push(literal(&choice.to_string())),
                    }
                }
                continue;
            }
            for kind in Kind::all().filter(|&kind| wanted(kind) && shape.has_type(kind)) {
                match kind {
                    Kind::Null => words.push(literal("null")),
                    Kind::Boolean => words.extend(["true", "false"].map(literal)),
                    Kind::Integer if shape.has_type(Kind::Number) => {}
                    Kind::Integer | Kind::Number => ways.extend(self.json_number(shape, kind)?),
                    Kind::String => ways.extend(self.json_string(shape)?),
                    Kind::Array | Kind::Object => ways.extend(self.container(shape, kind)?),
                }
            }
        }
        ways.extend(either(words).map(|words| self.rules.lexeme(words)));
        Ok(if ways.len() == 1 { ways.pop() } else { either(ways).map(|it| self.rules.rule(it)) })
    }

    /// Each is written once, however many references lead to it.
    fn container(&mut self, shape: &Shape<'a>, kind: Kind) -> Result<Option<String>, Error> {
        let identity = (shape.identity(), kind);
        match self.containers.get_mut(&identity) {
            Some(Container::Written(name)) => return Ok(name.clone()),
            Some(Container::Open { name, is_recursive }) => {
                *is_recursive = true;
                return Ok(Some(name.clone()));
            }
            None => {}
        }
        if self.containers.len() == MOST_CONTAINERS {
            let fault = format!("more than {MOST_CONTAINERS} arrays and objects");
            return Err(Error::GrammarTooLarge(fault));
        }
        let name = self.rules.reserve();
        self.containers
            .insert(identity.clone(), Container::Open { name: name.clone(), is_recursive: false });
        let body = match kind {
            Kind::Array => self.json_array(shape)?,
            _ => self.json_object(shape, Setting::Value)?,
        };
        let written = body.map(|body| {
            self.rules.define(&name, &body);
            name
        });
        match self.containers.insert(identity, Container::Written(written.clone())) {
            // Other rules already count on this one.
            Some(Container::Open { is_recursive: true, .. }) if written.is_none() => {
                Err(unsatisfiable())
            }
            _ => Ok(written),
        }
    }

    fn json_array(&mut self, shape: &Shape<'a>) -> Result<Option<String>, Error> {
        let (least, mut most) = shape.counts("minItems", "maxItems");
        // The first item has no comma, so it is always written by itself. The last of these stands
        // for all that follow.
        let prefix = shape.prefix_length().max(1);
        let mut items = Vec::new();
        while items.len() <= prefix && items.len() < most {
            match self.json_value(&shape.item(items.len()))? {
                Some(item) => items.push(item),
                None => most = items.len(),
            }
        }
        if least > most.min(LARGEST_COUNT) {
            return Ok(None);
        }
        let comma = self.rules.lexeme(COMMA.into());
        let mut rest = String::new();
        for (at, item) in items.iter().enumerate().rev() {
            let comma = if at == 0 { "" } else { &comma };
            let rule = self.rules.rule(format!("{comma} {item} {rest}"));
            rest = match least.saturating_sub(at) {
                0 if at < prefix => format!("{rule}?"),
                _ if at < prefix => rule,
                least if most < LARGEST_COUNT => format!("{rule}{{{least},{}}}", most - at),
                least => format!("{rule}{{{least},}}"),
            };
        }
        Ok(Some(format!(r#""[" {rest} "]""#)))
    }

    pub(super) fn json_object(
        &mut self,
        shape: &Shape<'a>,
        setting: Setting,
    ) -> Result<Option<String>, Error> {
        let Some(members) = self.members(shape, setting)? else { return Ok(None) };
        let colon = self.rules.lexeme(COLON.into());
        let comma = self.rules.lexeme(COMMA.into());
        let close = self.rules.lexeme(literal("}"));
        let mut entries = Vec::new();
        for member in members {
            match self.json_value(&member.schema)? {
                Some(value) => {
                    let key = self.rules.lexeme(format!(r#""\"" {} "\"""#, member.key));
                    let head = format!("{key} {colon} {value}");
                    entries.push(Entry {
                        presence: member.presence,
                        head,
                        more: comma.clone(),
                        last: close.clone(),
                    });
                }
                None if member.presence == Presence::Required => return Ok(None),
                None => {}
            }
        }
        let counts = shape.counts("minProperties", "maxProperties");
        let sequence = order::sequence(&mut self.rules, entries, counts, self.ordered);
        let ways = sequence
            .and_then(|it| either(it.members.into_iter().chain(it.may_be_empty.then_some(close))));
        Ok(ways.map(|ways| format!(r#""{{" {ways}"#)))
    }
}

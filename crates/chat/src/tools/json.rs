//! Calls in the JSON style.

use std::sync::Arc;

use super::arguments::Arguments;
use super::literal::{Literal, Quotes};
use super::{Parsed, Tool, is_space};

/// The depth inside the object of arguments.
const ARGUMENTS: usize = 2;
const ARGUMENTS_KEYS: [&str; 2] = ["arguments", "parameters"];
/// The longest spelling of one character: a pair of surrogates.
const LONGEST_ESCAPE: usize = 12;

/// Collects one object.
#[derive(Clone, Debug, Default)]
pub(super) struct Call {
    text: String,
    depth: usize,
    quotes: Quotes,
    /// How many strings have ended.
    strings: usize,
    /// Where the tool's name ends, if it is the first member.
    name_end: Option<usize>,
    place: Place,
    /// How many members have been passed on to `arguments`.
    passed: usize,
    pub(super) arguments: Option<Arguments>,
}

/// How far the arguments have been passed on. Offsets say where the current one starts.
#[derive(Clone, Debug, Default)]
enum Place {
    #[default]
    Before,
    Key(usize),
    /// Its colon has come, and nothing else.
    Colon(usize),
    Value(usize),
    /// Its value is a string, which has been shown up to `shown`.
    Text {
        member: usize,
        key: String,
        mark: char,
        shown: usize,
    },
    /// The rest comes when the call is whole.
    After,
}

impl Call {
    /// Takes the next character, of which the first must be `{`.
    pub(super) fn push(&mut self, letter: char, tools: &Arc<[Tool]>) -> Parsed {
        let was_quoted = self.quotes.open.is_some();
        self.quotes.push(letter);
        self.text.push(letter);
        match letter {
            _ if was_quoted && self.quotes.open.is_none() => self.end_string(tools),
            _ if was_quoted => {}
            '{' | '[' | '(' => self.depth += 1,
            '}' | ']' | ')' => self.depth -= 1,
            '<' => return Parsed::Broken,
            _ => {}
        }
        if self.depth >= ARGUMENTS {
            self.place = self.next_place(letter, tools).unwrap_or(Place::After);
        } else if !matches!(self.place, Place::Before) {
            self.place = Place::After;
        }
        match self.depth {
            0 => self.finish(tools).unwrap_or(Parsed::Broken),
            _ => Parsed::Unfinished,
        }
    }

    /// What has followed the tool's name.
    pub(super) fn after_name(&self) -> Option<&str> {
        Some(&self.text[self.name_end?..])
    }

    fn end_string(&mut self, tools: &Arc<[Tool]>) {
        self.strings += 1;
        if self.strings == 2 && self.depth == 1 {
            self.arguments = members(&format!("{}}}", self.text)).and_then(|it| named(&it, tools));
            self.name_end = self.arguments.as_ref().map(|_| self.text.len());
        }
    }

    fn next_place(&mut self, letter: char, tools: &Arc<[Tool]>) -> Option<Place> {
        let (text, end) = (&self.text, self.text.len());
        let is_mark = self.depth == ARGUMENTS && self.quotes.open.is_none();
        Some(match std::mem::take(&mut self.place) {
            Place::Before => {
                let call = members(&format!("{text}}}}}"))?;
                ARGUMENTS_KEYS.contains(&call.last()?.0.as_str()).then_some(())?;
                self.arguments.insert(named(&call, tools)?).begun = true;
                Place::Key(end)
            }
            Place::Key(member) if is_mark && letter == ':' => Place::Colon(member),
            Place::Colon(member) if self.quotes.open.is_some() => {
                let (key, _) = members(&format!("{{{}{letter}}}", &text[member..]))?.pop()?;
                let arguments = self.arguments.as_ref()?;
                if arguments.may_show(&key) && arguments.expected(&key).admits_free_text() {
                    Place::Text { member, key, mark: letter, shown: end }
                } else {
                    Place::Value(member)
                }
            }
            Place::Colon(member) if !is_space(letter) => Place::Value(member),
            Place::Text { member, .. } if self.quotes.open.is_none() => Place::Value(member),
            Place::Text { member, key, mark, mut shown } => {
                (end - shown <= LONGEST_ESCAPE).then_some(())?;
                let unshown = Literal::parse(&format!("{mark}{}{mark}", &text[shown..]));
                if let Some(Literal::Text(more)) = unshown {
                    self.arguments.as_mut()?.extend(&key, &more);
                    shown = end;
                }
                Place::Text { member, key, mark, shown }
            }
            Place::Value(member) if is_mark && letter == ',' => {
                let (key, value) = members(&format!("{{{}}}", &text[member..]))?.pop()?;
                self.arguments.as_mut()?.add_value(&key, value);
                self.passed += 1;
                Place::Key(end)
            }
            place => place,
        })
    }

    fn finish(&mut self, tools: &Arc<[Tool]>) -> Option<Parsed> {
        let call = members(&self.text)?;
        let fresh = named(&call, tools)?;
        let arguments = self.arguments.get_or_insert(fresh);
        for (key, value) in arguments_of(call)?.into_iter().skip(self.passed) {
            arguments.add_value(&key, value);
        }
        Some(arguments.finish(0))
    }
}

fn members(text: &str) -> Option<Vec<(String, Literal)>> {
    let Literal::Map(members) = Literal::parse(text)? else { return None };
    Some(members)
}

/// The tool that a call names, if it names just one.
fn named(call: &[(String, Literal)], tools: &Arc<[Tool]>) -> Option<Arguments> {
    let mut names = call.iter().filter(|(key, _)| key == "name").map(|(_, name)| name);
    let first @ Literal::Text(name) = names.next()? else { return None };
    names.all(|other| other == first).then(|| Arguments::new(tools, name))?
}

fn arguments_of(call: Vec<(String, Literal)>) -> Option<Vec<(String, Literal)>> {
    let (mut given, others): (Vec<_>, Vec<_>) =
        call.into_iter().partition(|(key, _)| ARGUMENTS_KEYS.contains(&key.as_str()));
    match given.pop().map(|(_, value)| value) {
        _ if !given.is_empty() => None,
        Some(Literal::Map(arguments)) => Some(arguments),
        Some(Literal::Text(quoted)) => members(&quoted),
        Some(Literal::Null) => Some(Vec::new()),
        Some(_) => None,
        // Other members may be arguments in the wrong place, which a call must not lose.
        None => {
            others.iter().all(|(key, _)| ["name", "id", "type"].contains(&&**key)).then(Vec::new)
        }
    }
}

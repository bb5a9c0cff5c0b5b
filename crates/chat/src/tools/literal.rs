//! Values as models write them: in JSON, or as Python prints them.

use std::fmt;

use serde_json::Value;

use super::is_space;

/// Leaves room for a reply's own levels, within the 128 that JSON readers commonly take.
const MOST_DEPTH: usize = 100;

/// A JSON value whose numbers keep all their digits.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Literal {
    Null,
    Bool(bool),
    /// In JSON's spelling.
    Number(String),
    Text(String),
    List(Vec<Literal>),
    Map(Vec<(String, Literal)>),
}

impl Literal {
    /// The value that all of `text` spells.
    pub(super) fn parse(text: &str) -> Option<Self> {
        let mut reader = Reader { rest: text };
        let value = reader.value(0)?;
        reader.peek().is_none().then_some(value)
    }

    /// Equality as JSON Schema has it: `1.0` is `1`, and members have no order.
    pub(super) fn equals(&self, other: &Value) -> bool {
        match (self, other) {
            (Self::Null, Value::Null) => true,
            (Self::Bool(own), Value::Bool(other)) => own == other,
            (Self::Number(own), Value::Number(other)) => own.parse().ok() == other.as_f64(),
            (Self::Text(own), Value::String(other)) => own == other,
            (Self::List(own), Value::Array(other)) => {
                own.len() == other.len() && own.iter().zip(other).all(|(a, b)| a.equals(b))
            }
            (Self::Map(own), Value::Object(other)) => {
                let agrees =
                    |(key, a): &(String, Self)| other.get(key).is_some_and(|b| a.equals(b));
                own.len() == other.len() && own.iter().all(agrees)
            }
            _ => false,
        }
    }
}

impl From<&Value> for Literal {
    fn from(value: &Value) -> Self {
        match value {
            Value::Null => Self::Null,
            Value::Bool(value) => Self::Bool(*value),
            Value::Number(number) => Self::Number(number.to_string()),
            Value::String(text) => Self::Text(text.clone()),
            Value::Array(items) => Self::List(items.iter().map(Self::from).collect()),
            Value::Object(members) => {
                Self::Map(members.iter().map(|(key, value)| (key.clone(), value.into())).collect())
            }
        }
    }
}

/// Compact JSON.
impl fmt::Display for Literal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let comma = |at: usize| if at == 0 { "" } else { "," };
        match self {
            Self::Null => f.write_str("null"),
            Self::Bool(value) => write!(f, "{value}"),
            Self::Number(digits) => f.write_str(digits),
            Self::Text(text) => f.write_str(&quoted(text)),
            Self::List(items) => {
                f.write_str("[")?;
                for (at, item) in items.iter().enumerate() {
                    write!(f, "{}{item}", comma(at))?;
                }
                f.write_str("]")
            }
            Self::Map(members) => {
                f.write_str("{")?;
                for (at, (key, value)) in members.iter().enumerate() {
                    write!(f, "{}{}:{value}", comma(at), quoted(key))?;
                }
                f.write_str("}")
            }
        }
    }
}

/// `text` as a JSON string.
pub(crate) fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

/// `text` as it stands between the quotes of a JSON string.
pub(crate) fn escaped(text: &str) -> String {
    let quoted = quoted(text);
    quoted[1..quoted.len() - 1].into()
}

/// A whole number such as `5.0` or `1e3` in plain digits. Floats would round long ones.
pub(super) fn whole(number: &str) -> Option<String> {
    let (mantissa, exponent) = number.split_once(['e', 'E']).unwrap_or((number, "0"));
    let exponent: u8 = exponent.parse().ok()?;
    let (integer, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let fraction = fraction.trim_end_matches('0');
    let zeros = "0".repeat(usize::from(exponent).checked_sub(fraction.len())?);
    let (sign, integer) = integer.split_at(usize::from(integer.starts_with('-')));
    let digits = format!("{integer}{fraction}{zeros}");
    Some(match digits.trim_start_matches('0') {
        "" => "0".into(),
        digits => format!("{sign}{digits}"),
    })
}

/// Tells whether the text of a literal, which arrives letter by letter, is inside a string.
#[derive(Clone, Debug, Default)]
pub(super) struct Quotes {
    /// The mark that opened the string.
    pub(super) open: Option<char>,
    escaped: bool,
}

impl Quotes {
    pub(super) fn push(&mut self, letter: char) {
        if std::mem::take(&mut self.escaped) {
            return;
        }
        match (self.open, letter) {
            (None, '"' | '\'') => self.open = Some(letter),
            (Some(_), '\\') => self.escaped = true,
            (Some(mark), _) if mark == letter => self.open = None,
            _ => {}
        }
    }
}

struct Reader<'a> {
    rest: &'a str,
}

impl<'a> Reader<'a> {
    fn value(&mut self, depth: usize) -> Option<Literal> {
        if depth > MOST_DEPTH {
            return None;
        }
        let item = |reader: &mut Self| reader.value(depth + 1);
        match self.peek()? {
            '"' | '\'' => self.string().map(Literal::Text),
            '{' => self.sequence('}', |reader| reader.member(depth + 1)).map(Literal::Map),
            '[' => self.sequence(']', item).map(Literal::List),
            '(' => {
                let start = self.rest;
                let items = self.sequence(')', item)?;
                // One value in brackets is a tuple only with a comma.
                let inside = &start[..start.len() - self.rest.len() - 1];
                (items.len() != 1 || inside.trim_end().ends_with(','))
                    .then_some(Literal::List(items))
            }
            _ => match self.word() {
                "null" | "None" => Some(Literal::Null),
                word if word.eq_ignore_ascii_case("true") => Some(Literal::Bool(true)),
                word if word.eq_ignore_ascii_case("false") => Some(Literal::Bool(false)),
                word => number(word).map(Literal::Number),
            },
        }
    }

    /// Reads from an opening bracket to `close`. A comma may follow the last item.
    fn sequence<T>(
        &mut self,
        close: char,
        item: impl Fn(&mut Self) -> Option<T>,
    ) -> Option<Vec<T>> {
        self.next();
        let mut items = Vec::new();
        while !self.takes(close) {
            items.push(item(self)?);
            if !self.takes(',') && self.peek() != Some(close) {
                return None;
            }
        }
        Some(items)
    }

    fn member(&mut self, depth: usize) -> Option<(String, Literal)> {
        let key = match self.peek()? {
            '"' | '\'' => self.string()?,
            _ => Some(self.word()).filter(|word| !word.is_empty())?.into(),
        };
        self.takes(':').then_some(())?;
        Some((key, self.value(depth)?))
    }

    /// Models often break a line inside a string, so control characters count as themselves.
    fn string(&mut self) -> Option<String> {
        let mark = self.next()?;
        let mut text = String::new();
        loop {
            match self.next()? {
                '\\' => text.push(self.escape(mark)?),
                letter if letter == mark => return Some(text),
                letter => text.push(letter),
            }
        }
    }

    /// Between double quotes, JSON's escapes count, and between single ones, those that Python prints.
    /// Any other backslash may be meant as itself, as in `out\x64`, so the text spells nothing.
    fn escape(&mut self, mark: char) -> Option<char> {
        let is_json = mark == '"';
        match self.next()? {
            letter if letter == mark || letter == '\\' => Some(letter),
            '/' if is_json => Some('/'),
            'b' if is_json => Some('\u{8}'),
            'f' if is_json => Some('\u{c}'),
            'n' => Some('\n'),
            'r' => Some('\r'),
            't' => Some('\t'),
            // Python prints `\x80` to `\x9f` too, but `\x86` is far more often a folder.
            'x' if !is_json => char::from_u32(self.hex(2)?)
                .filter(|letter| letter.is_ascii_control() || "\u{a0}\u{ad}".contains(*letter)),
            'U' if !is_json => char::from_u32(self.hex(8)?).filter(|letter| *letter > '\u{ffff}'),
            'u' => {
                let unit = self.hex(4)?;
                char::from_u32(unit).or_else(|| {
                    self.rest = self.rest.strip_prefix("\\u")?;
                    char::decode_utf16([unit as u16, self.hex(4)? as u16]).next()?.ok()
                })
            }
            _ => None,
        }
    }

    fn hex(&mut self, digits: usize) -> Option<u32> {
        (0..digits).try_fold(0, |value, _| Some(value << 4 | self.next()?.to_digit(16)?))
    }

    fn word(&mut self) -> &'a str {
        let ends = |letter: char| !letter.is_alphanumeric() && !"_+-.".contains(letter);
        let (word, rest) = self.rest.split_at(self.rest.find(ends).unwrap_or(self.rest.len()));
        self.rest = rest;
        word
    }

    fn takes(&mut self, letter: char) -> bool {
        self.peek() == Some(letter) && self.next().is_some()
    }

    /// Passes white space, and gives the letter after it.
    fn peek(&mut self) -> Option<char> {
        self.rest = self.rest.trim_start_matches(is_space);
        self.rest.chars().next()
    }

    fn next(&mut self) -> Option<char> {
        let letter = self.rest.chars().next()?;
        self.rest = &self.rest[letter.len_utf8()..];
        Some(letter)
    }
}

/// Python's `+1`, `.5`, `5.` and `1_000` in JSON's spelling. `0644` is no number: it may be octal.
fn number(word: &str) -> Option<String> {
    let unsigned = word.strip_prefix(['+', '-']).unwrap_or(word);
    if !unsigned.starts_with(|letter: char| letter.is_ascii_digit() || letter == '.') {
        return None;
    }
    let digits = unsigned.replace('_', "");
    digits.parse::<f64>().ok()?;
    let sign = if word.starts_with('-') { "-" } else { "" };
    let before = if digits.starts_with('.') { "0" } else { "" };
    let after = if digits.ends_with('.') { "0" } else { "" };
    let spelled = format!("{sign}{before}{digits}{after}");
    spelled.parse::<serde_json::Number>().is_ok().then_some(spelled)
}

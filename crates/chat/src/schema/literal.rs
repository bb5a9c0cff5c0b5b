//! Values as models write them: in JSON, or as Python prints them.

use std::fmt;

use serde_json::Value;

/// JSON readers commonly take 128 levels, and the reply around a value needs some of those.
const MAX_DEPTH: usize = 100;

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
    /// The value that the whole of `text` spells, if it spells one.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let mut parser = LiteralParser { rest: text };
        let value = parser.value(0)?;
        parser.peek().is_none().then_some(value)
    }

    /// Equality as JSON Schema has it: `1.0` is `1`, and members have no order.
    pub(crate) fn equals(&self, other: &Value) -> bool {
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

/// JSON's white space, which is also what may stand between the tags of a call.
pub(crate) fn is_space(character: char) -> bool {
    matches!(character, ' ' | '\t' | '\r' | '\n')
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

/// A number such as `5.0` or `1e3` in plain digits, if it is an integer. This works on the text,
/// since a float would round a long one.
pub(crate) fn integer_digits(number: &str) -> Option<String> {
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

/// Tells whether the text of a literal, which arrives character by character, is inside a string.
#[derive(Clone, Debug, Default)]
pub(crate) struct QuoteTracker {
    /// The quote that opened the string, while one is open.
    pub(crate) open: Option<char>,
    /// The last character was a backslash, which escapes the next.
    escaped: bool,
}

impl QuoteTracker {
    pub(crate) fn push(&mut self, character: char) {
        if std::mem::take(&mut self.escaped) {
            return;
        }
        match (self.open, character) {
            (None, '"' | '\'') => self.open = Some(character),
            (Some(_), '\\') => self.escaped = true,
            (Some(quote), _) if quote == character => self.open = None,
            _ => {}
        }
    }
}

/// A recursive-descent parser. Its methods return `None` for text that is no literal.
struct LiteralParser<'a> {
    rest: &'a str,
}

impl<'a> LiteralParser<'a> {
    fn value(&mut self, depth: usize) -> Option<Literal> {
        if depth > MAX_DEPTH {
            return None;
        }
        let item = |parser: &mut Self| parser.value(depth + 1);
        match self.peek()? {
            '"' | '\'' => self.string().map(Literal::Text),
            '{' => self.sequence('}', |parser| parser.member(depth + 1)).map(Literal::Map),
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
        while !self.eat(close) {
            items.push(item(self)?);
            if !self.eat(',') && self.peek() != Some(close) {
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
        if !self.eat(':') {
            return None;
        }
        Some((key, self.value(depth)?))
    }

    /// Models often break a line inside a string, so control characters count as themselves.
    fn string(&mut self) -> Option<String> {
        let quote = self.next()?;
        let mut text = String::new();
        loop {
            match self.next()? {
                '\\' => text.push(self.escape(quote)?),
                character if character == quote => return Some(text),
                character => text.push(character),
            }
        }
    }

    /// Reads what follows a backslash. JSON's escapes count between double quotes, and those that
    /// Python prints between single ones. Any other backslash may be meant as itself, as in
    /// `out\x64`, so the text is no literal.
    fn escape(&mut self, quote: char) -> Option<char> {
        let is_json = quote == '"';
        match self.next()? {
            character if character == quote || character == '\\' => Some(character),
            '/' if is_json => Some('/'),
            'b' if is_json => Some('\u{8}'),
            'f' if is_json => Some('\u{c}'),
            'n' => Some('\n'),
            'r' => Some('\r'),
            't' => Some('\t'),
            // Python prints `\x80` to `\x9f` too, but `\x86` is far more often part of a path.
            'x' if !is_json => char::from_u32(self.hex(2)?).filter(|character| {
                character.is_ascii_control() || "\u{a0}\u{ad}".contains(*character)
            }),
            'U' if !is_json => {
                char::from_u32(self.hex(8)?).filter(|character| *character > '\u{ffff}')
            }
            'u' => {
                let unit = self.hex(4)?;
                char::from_u32(unit).or_else(|| {
                    // It is half of a surrogate pair.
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

    /// Reads a number, a keyword or a key without quotes.
    fn word(&mut self) -> &'a str {
        let ends = |character: char| !character.is_alphanumeric() && !"_+-.".contains(character);
        let (word, rest) = self.rest.split_at(self.rest.find(ends).unwrap_or(self.rest.len()));
        self.rest = rest;
        word
    }

    /// Skips white space, and then this character if it comes next.
    fn eat(&mut self, character: char) -> bool {
        self.peek() == Some(character) && self.next().is_some()
    }

    /// Skips white space, and returns the character after it without consuming that.
    fn peek(&mut self) -> Option<char> {
        self.rest = self.rest.trim_start_matches(is_space);
        self.rest.chars().next()
    }

    fn next(&mut self) -> Option<char> {
        let character = self.rest.chars().next()?;
        self.rest = &self.rest[character.len_utf8()..];
        Some(character)
    }
}

/// Python's `+1`, `.5`, `5.` and `1_000` in JSON's spelling. `0644` is no number: it may be octal.
fn number(word: &str) -> Option<String> {
    let unsigned = word.strip_prefix(['+', '-']).unwrap_or(word);
    if !unsigned.starts_with(|character: char| character.is_ascii_digit() || character == '.') {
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

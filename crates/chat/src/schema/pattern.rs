//! Translates a schema's pattern, from JavaScript's or Python's syntax into llguidance's.

use llguidance::derivre::RegexBuilder;

use super::fuel::spend;

const ANY_TEXT: &str = "(?s:.*)";
const MAX_DEPTH: usize = 64;
/// A longer text is not matched, since matching builds an automaton that may grow with the text.
const MAX_MATCHED_BYTES: usize = 4096;
/// The fuel that compiling a short pattern costs.
const PATTERN_FUEL: usize = 256;

/// A schema's pattern, translated.
pub(crate) struct SchemaPattern {
    /// A schema's pattern may match anywhere in a text, but llguidance matches whole texts. So this
    /// allows any text at each end that the pattern does not anchor.
    pub(crate) whole: String,
    /// False if a look-around or the like was left out, so that `whole` accepts more texts than the
    /// pattern does.
    pub(crate) exact: bool,
}

impl SchemaPattern {
    /// `None` if `source` is no regular expression.
    pub(crate) fn new(source: &str) -> Option<Self> {
        let (flags, rest) = leading_flags(source);
        if !flags.chars().all(|flag| "isu".contains(flag)) {
            return Some(Self { whole: ANY_TEXT.into(), exact: false });
        }
        let mut translator = Translator { rest, exact: true };
        let branches = translator.branches(0)?;
        if !translator.rest.is_empty() {
            return None;
        }
        let body = translator.write(&branches, true, true);
        Some(Self { whole: format!("(?{flags}:{body})"), exact: translator.exact })
    }

    /// True also if the text is too long or the pattern too complex to tell.
    fn matches(&self, text: &str) -> bool {
        if text.len() > MAX_MATCHED_BYTES {
            return true;
        }
        let mut builder = RegexBuilder::new();
        let regex = builder
            .mk_regex(&self.whole)
            .and_then(|expression| builder.to_regex_limited(expression, 10_000));
        regex.map_or(true, |mut regex| regex.is_match(text))
    }
}

/// Whether `text` matches a schema's `pattern`. True also if that cannot be told within the fuel,
/// or if `pattern` is no regular expression.
pub(super) fn matches(pattern: &str, text: &str, fuel: &mut usize) -> bool {
    spend(fuel, PATTERN_FUEL + pattern.len() / 4).is_none()
        || SchemaPattern::new(pattern).is_none_or(|pattern| pattern.matches(text))
}

/// Splits a pattern into the flags of a leading `(?i)`, as Python has, and the rest.
fn leading_flags(source: &str) -> (&str, &str) {
    let split = source.strip_prefix("(?").and_then(|rest| rest.split_once(')'));
    split.filter(|(flags, _)| flags.chars().all(char::is_alphabetic)).unwrap_or(("", source))
}

struct Term {
    atom: Atom,
    /// Empty if the atom comes just once.
    quantifier: String,
}

enum Atom {
    /// `^`
    Start,
    /// `$`
    End,
    /// A look-around or a word boundary.
    Assertion,
    Char(char),
    /// A class or the like, already translated.
    Set(String),
    Group {
        flags: String,
        branches: Vec<Vec<Term>>,
    },
}

/// Parses a pattern into terms, and writes those out again. Parsing returns `None` for a syntax
/// error.
struct Translator<'a> {
    rest: &'a str,
    exact: bool,
}

impl<'a> Translator<'a> {
    /// Reads alternatives, up to a closing bracket or the end.
    fn branches(&mut self, depth: usize) -> Option<Vec<Vec<Term>>> {
        if depth >= MAX_DEPTH {
            return None;
        }
        let mut branches = vec![Vec::new()];
        while !self.rest.is_empty() && !self.rest.starts_with(')') {
            if self.eat("|") {
                branches.push(Vec::new());
                continue;
            }
            let atom = self.atom(depth)?;
            let quantifier = self.quantifier();
            match atom {
                Atom::Assertion => self.exact = false,
                atom => branches.last_mut()?.push(Term { atom, quantifier }),
            }
        }
        Some(branches)
    }

    fn atom(&mut self, depth: usize) -> Option<Atom> {
        Some(match self.next()? {
            '^' => Atom::Start,
            '$' => Atom::End,
            '.' => Atom::Set(".".into()),
            '[' => Atom::Set(self.class()?),
            '(' => self.group(depth)?,
            '\\' if self.eat("A") => Atom::Start,
            '\\' if self.eat("z") || self.eat("Z") => Atom::End,
            '\\' if self.eat("b") || self.eat("B") => Atom::Assertion,
            '\\' if self.eat("k<") => self.until('>').map(|_| self.untranslatable())?,
            '\\' if self.rest.starts_with(|digit| matches!(digit, '1'..='9')) => {
                self.rest = self.rest.trim_start_matches(|digit: char| digit.is_ascii_digit());
                self.untranslatable()
            }
            '\\' => self.escape()?,
            '*' | '+' | '?' => return None,
            character => Atom::Char(character),
        })
    }

    /// Stands in for a back-reference, or for another construct that cannot be translated.
    fn untranslatable(&mut self) -> Atom {
        self.exact = false;
        Atom::Set(ANY_TEXT.into())
    }

    /// Reads what follows a `(`.
    fn group(&mut self, depth: usize) -> Option<Atom> {
        let is_look_around = ["?=", "?!", "?<=", "?<!"].iter().any(|opening| self.eat(opening));
        let mut flags = "";
        if !is_look_around {
            if self.eat("?P=") {
                return self.until(')').map(|_| self.untranslatable());
            } else if self.eat("?<") || self.eat("?P<") {
                self.until('>')?;
            } else if self.eat("?") {
                let length = self.rest.find(|flag: char| !flag.is_alphabetic() && flag != '-')?;
                (flags, self.rest) = self.rest.split_at(length);
                if !self.eat(":") {
                    // A comment, an atomic group, or flags for all that follows.
                    self.branches(depth + 1)?;
                    return self.eat(")").then(|| self.untranslatable());
                }
            }
        }
        let branches = self.branches(depth + 1)?;
        if !self.eat(")") {
            return None;
        }
        Some(if is_look_around {
            Atom::Assertion
        } else {
            Atom::Group { flags: flags.into(), branches }
        })
    }

    /// Reads a quantifier, if one comes. A brace that opens no count is an ordinary character.
    fn quantifier(&mut self) -> String {
        let count = self.rest.strip_prefix('{').and_then(|rest| {
            let length =
                rest.find(|character: char| !character.is_ascii_digit() && character != ',')?;
            (length > 0 && rest[length..].starts_with('}')).then_some(length + 2)
        });
        let length = count.unwrap_or(usize::from(self.rest.starts_with(['*', '+', '?'])));
        let (quantifier, rest) = self.rest.split_at(length);
        self.rest = rest;
        // A lazy quantifier (`*?`) matches the same texts, and a possessive one (`*+`) fewer.
        if length > 0 && !self.eat("?") && self.eat("+") {
            self.exact = false;
        }
        quantifier.replace("{,", "{0,")
    }

    /// Reads what follows a `[`.
    fn class(&mut self) -> Option<String> {
        let negation = if self.eat("^") { "^" } else { "" };
        let mut members = String::new();
        if self.eat("]") {
            // JavaScript ends an empty class here, and Python takes the bracket as a character.
            if self.rest.chars().find(|character| "[]".contains(*character)) != Some(']') {
                return Some(if negation.is_empty() { r"[^\s\S]" } else { "(?s:.)" }.into());
            }
            members += &escape_char(']');
        }
        while !self.eat("]") {
            let first = self.class_member()?;
            let is_range = matches!(first, Atom::Char(_)) && !self.rest.starts_with("-]");
            members += &self.write_atom(&first);
            if is_range && self.eat("-") {
                let last = self.class_member()?;
                members += if matches!(last, Atom::Char(_)) { "-" } else { r"\-" };
                members += &self.write_atom(&last);
            }
        }
        Some(format!("[{negation}{members}]"))
    }

    fn class_member(&mut self) -> Option<Atom> {
        // A POSIX class, such as `[:alpha:]`.
        if let Some(inside) = self.rest.strip_prefix("[:")
            && let Some(rest) = inside.trim_start_matches(char::is_lowercase).strip_prefix(":]")
        {
            let name = &self.rest[..self.rest.len() - rest.len()];
            self.rest = rest;
            return Some(Atom::Set(name.into()));
        }
        match self.next()? {
            '\\' => self.escape(),
            character => Some(Atom::Char(character)),
        }
    }

    /// Reads what follows a backslash. `\d` and `\w` are ASCII in a schema.
    fn escape(&mut self) -> Option<Atom> {
        Some(match self.next()? {
            'd' => Atom::Set("[0-9]".into()),
            'D' => Atom::Set("[^0-9]".into()),
            'w' => Atom::Set("[0-9A-Za-z_]".into()),
            'W' => Atom::Set("[^0-9A-Za-z_]".into()),
            class @ ('s' | 'S') => Atom::Set(format!("\\{class}")),
            class @ ('p' | 'P') => {
                let name =
                    if self.eat("{") { self.until('}')?.into() } else { self.next()?.to_string() };
                let is_plain = |character: char| {
                    character.is_ascii_alphanumeric() || "_= -".contains(character)
                };
                name.chars().all(is_plain).then(|| Atom::Set(format!("\\{class}{{{name}}}")))?
            }
            'x' => self.code_point(2)?,
            'u' => self.code_point(4)?,
            'U' => self.code_point(8)?,
            '0' => Atom::Char('\0'),
            'b' => Atom::Char('\u{8}'),
            'f' => Atom::Char('\u{c}'),
            'n' => Atom::Char('\n'),
            'r' => Atom::Char('\r'),
            't' => Atom::Char('\t'),
            'v' => Atom::Char('\u{b}'),
            character => Atom::Char(character),
        })
    }

    /// Reads a code point, as `length` hex digits or in braces. Half a surrogate pair passes here,
    /// and is refused when the result is compiled.
    fn code_point(&mut self, length: usize) -> Option<Atom> {
        let digits;
        if self.eat("{") {
            digits = self.until('}')?;
        } else {
            (digits, self.rest) = self.rest.split_at_checked(length)?;
        }
        let code = u32::from_str_radix(digits, 16).ok()?;
        Some(char::from_u32(code).map_or_else(|| Atom::Set(format!("\\x{{{code:x}}}")), Atom::Char))
    }

    /// `first` and `last` say that these branches begin or end the pattern. There, any text may
    /// come before or after a branch that is not anchored.
    fn write(&mut self, branches: &[Vec<Term>], first: bool, last: bool) -> String {
        let mut written = Vec::new();
        for terms in branches {
            let mut branch =
                String::from(if terms.is_empty() && (first || last) { ANY_TEXT } else { "" });
            for (at, term) in terms.iter().enumerate() {
                branch += &self.write_term(term, first && at == 0, last && at + 1 == terms.len());
            }
            written.push(branch);
        }
        written.join("|")
    }

    fn write_term(&mut self, term: &Term, first: bool, last: bool) -> String {
        let before = if first { ANY_TEXT } else { "" };
        let after = if last { ANY_TEXT } else { "" };
        match (&term.atom, term.quantifier.as_str()) {
            (Atom::Start, "") if first => after.into(),
            (Atom::End, "") if last => before.into(),
            (Atom::Group { flags, branches }, "") => {
                format!("(?{flags}:{})", self.write(branches, first, last))
            }
            (atom, quantifier) => format!("{before}{}{quantifier}{after}", self.write_atom(atom)),
        }
    }

    fn write_atom(&mut self, atom: &Atom) -> String {
        match atom {
            // An anchor that is not at an end of the pattern is left out.
            Atom::Start | Atom::End | Atom::Assertion => {
                self.exact = false;
                "(?:)".into()
            }
            Atom::Char(character) => escape_char(*character),
            Atom::Set(set) => set.clone(),
            Atom::Group { flags, branches } => {
                format!("(?{flags}:{})", self.write(branches, false, false))
            }
        }
    }

    /// Consumes `text` if it comes next.
    fn eat(&mut self, text: &str) -> bool {
        let Some(rest) = self.rest.strip_prefix(text) else { return false };
        self.rest = rest;
        true
    }

    /// Consumes the text up to `end`, and `end` too.
    fn until(&mut self, end: char) -> Option<&'a str> {
        let (text, rest) = self.rest.split_once(end)?;
        self.rest = rest;
        Some(text)
    }

    fn next(&mut self) -> Option<char> {
        let character = self.rest.chars().next()?;
        self.rest = &self.rest[character.len_utf8()..];
        Some(character)
    }
}

/// Writes a character so that it has no special meaning in a pattern, a class or a grammar.
fn escape_char(character: char) -> String {
    if character.is_ascii_alphanumeric() {
        character.into()
    } else {
        format!("\\x{{{:x}}}", character as u32)
    }
}

//! Translates a schema's pattern, from JavaScript's or Python's syntax into llguidance's.

use llguidance::derivre::RegexBuilder;

const ANY_TEXT: &str = "(?s:.*)";
const MOST_DEPTH: usize = 64;
/// Matching builds an automaton as it goes, which may grow with the text.
const MOST_MATCHED_BYTES: usize = 4096;

/// A regular expression for the whole of each text in which a schema's pattern finds a match.
pub(crate) struct Pattern {
    pub(crate) whole: String,
    /// If not, it takes more texts than the pattern: a look-around or the like was left out.
    pub(crate) exact: bool,
}

impl Pattern {
    /// `None` if `source` is no regular expression.
    pub(crate) fn new(source: &str) -> Option<Self> {
        let (flags, rest) = leading_flags(source);
        if !flags.chars().all(|flag| "isu".contains(flag)) {
            return Some(Self { whole: ANY_TEXT.into(), exact: false });
        }
        let mut translator = Translator { rest, exact: true };
        let branches = translator.branches(0)?;
        translator.rest.is_empty().then_some(())?;
        let body = translator.write(&branches, true, true);
        Some(Self { whole: format!("(?{flags}:{body})"), exact: translator.exact })
    }

    /// In doubt, it does.
    pub(crate) fn matches(&self, text: &str) -> bool {
        if text.len() > MOST_MATCHED_BYTES {
            return true;
        }
        let mut builder = RegexBuilder::new();
        let regex =
            builder.mk_regex(&self.whole).and_then(|it| builder.to_regex_limited(it, 10_000));
        regex.map_or(true, |mut regex| regex.is_match(text))
    }
}

/// Splits off Python's `(?i)`.
fn leading_flags(source: &str) -> (&str, &str) {
    let split = source.strip_prefix("(?").and_then(|rest| rest.split_once(')'));
    split.filter(|(flags, _)| flags.chars().all(char::is_alphabetic)).unwrap_or(("", source))
}

/// An atom and its quantifier, which may be empty.
type Term = (Atom, String);

enum Atom {
    Start,
    End,
    /// A look-around or a word boundary.
    Assertion,
    Letter(char),
    /// Already translated.
    Set(String),
    Group {
        flags: String,
        branches: Vec<Vec<Term>>,
    },
}

struct Translator<'a> {
    rest: &'a str,
    exact: bool,
}

impl<'a> Translator<'a> {
    /// Reads alternatives, up to a closing bracket or the end.
    fn branches(&mut self, depth: usize) -> Option<Vec<Vec<Term>>> {
        (depth < MOST_DEPTH).then_some(())?;
        let mut branches = vec![Vec::new()];
        while !self.rest.is_empty() && !self.rest.starts_with(')') {
            if self.takes("|") {
                branches.push(Vec::new());
                continue;
            }
            match (self.atom(depth)?, self.quantifier()) {
                (Atom::Assertion, _) => self.exact = false,
                term => branches.last_mut()?.push(term),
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
            '\\' if self.takes("A") => Atom::Start,
            '\\' if self.takes("z") || self.takes("Z") => Atom::End,
            '\\' if self.takes("b") || self.takes("B") => Atom::Assertion,
            '\\' if self.takes("k<") => self.until('>').map(|_| self.back_reference())?,
            '\\' if self.rest.starts_with(|digit| matches!(digit, '1'..='9')) => {
                self.rest = self.rest.trim_start_matches(|digit: char| digit.is_ascii_digit());
                self.back_reference()
            }
            '\\' => self.escape()?,
            '*' | '+' | '?' => return None,
            letter => Atom::Letter(letter),
        })
    }

    fn back_reference(&mut self) -> Atom {
        self.exact = false;
        Atom::Set(ANY_TEXT.into())
    }

    fn group(&mut self, depth: usize) -> Option<Atom> {
        let looks = ["?=", "?!", "?<=", "?<!"].iter().any(|opening| self.takes(opening));
        let mut flags = "";
        if !looks {
            if self.takes("?P=") {
                return self.until(')').map(|_| self.back_reference());
            } else if self.takes("?<") || self.takes("?P<") {
                self.until('>')?;
            } else if self.takes("?") {
                let length = self.rest.find(|flag: char| !flag.is_alphabetic() && flag != '-')?;
                (flags, self.rest) = self.rest.split_at(length);
                if !self.takes(":") {
                    // A comment, an atomic group, or flags for all that follows.
                    self.branches(depth + 1)?;
                    return self.takes(")").then(|| self.back_reference());
                }
            }
        }
        let branches = self.branches(depth + 1)?;
        self.takes(")").then_some(())?;
        Some(if looks { Atom::Assertion } else { Atom::Group { flags: flags.into(), branches } })
    }

    /// A brace that opens no count is a letter. Laziness does not change which texts match.
    fn quantifier(&mut self) -> String {
        let count = self.rest.strip_prefix('{').and_then(|rest| {
            let length = rest.find(|letter: char| !letter.is_ascii_digit() && letter != ',')?;
            (length > 0 && rest[length..].starts_with('}')).then_some(length + 2)
        });
        let length = count.unwrap_or(usize::from(self.rest.starts_with(['*', '+', '?'])));
        let (quantifier, rest) = self.rest.split_at(length);
        self.rest = rest;
        if length > 0 && !self.takes("?") && self.takes("+") {
            self.exact = false;
        }
        quantifier.replace("{,", "{0,")
    }

    fn class(&mut self) -> Option<String> {
        let negation = if self.takes("^") { "^" } else { "" };
        let mut members = String::new();
        if self.takes("]") {
            // JavaScript ends an empty class here, and Python takes the bracket as a letter.
            if self.rest.chars().find(|letter| "[]".contains(*letter)) != Some(']') {
                return Some(if negation.is_empty() { r"[^\s\S]" } else { "(?s:.)" }.into());
            }
            members += &spelled(']');
        }
        while !self.takes("]") {
            let first = self.class_member()?;
            let is_range = matches!(first, Atom::Letter(_)) && !self.rest.starts_with("-]");
            members += &self.write_atom(&first);
            if is_range && self.takes("-") {
                let last = self.class_member()?;
                members += if matches!(last, Atom::Letter(_)) { "-" } else { r"\-" };
                members += &self.write_atom(&last);
            }
        }
        Some(format!("[{negation}{members}]"))
    }

    fn class_member(&mut self) -> Option<Atom> {
        if let Some(inside) = self.rest.strip_prefix("[:")
            && let Some(rest) = inside.trim_start_matches(char::is_lowercase).strip_prefix(":]")
        {
            let name = &self.rest[..self.rest.len() - rest.len()];
            self.rest = rest;
            return Some(Atom::Set(name.into()));
        }
        match self.next()? {
            '\\' => self.escape(),
            letter => Some(Atom::Letter(letter)),
        }
    }

    /// `\d` and `\w` are ASCII in a schema.
    fn escape(&mut self) -> Option<Atom> {
        Some(match self.next()? {
            'd' => Atom::Set("[0-9]".into()),
            'D' => Atom::Set("[^0-9]".into()),
            'w' => Atom::Set("[0-9A-Za-z_]".into()),
            'W' => Atom::Set("[^0-9A-Za-z_]".into()),
            class @ ('s' | 'S') => Atom::Set(format!("\\{class}")),
            class @ ('p' | 'P') => {
                let name = if self.takes("{") {
                    self.until('}')?.into()
                } else {
                    self.next()?.to_string()
                };
                let is_plain =
                    |letter: char| letter.is_ascii_alphanumeric() || "_= -".contains(letter);
                name.chars().all(is_plain).then(|| Atom::Set(format!("\\{class}{{{name}}}")))?
            }
            'x' => self.code(2)?,
            'u' => self.code(4)?,
            'U' => self.code(8)?,
            '0' => Atom::Letter('\0'),
            'b' => Atom::Letter('\u{8}'),
            'f' => Atom::Letter('\u{c}'),
            'n' => Atom::Letter('\n'),
            'r' => Atom::Letter('\r'),
            't' => Atom::Letter('\t'),
            'v' => Atom::Letter('\u{b}'),
            letter => Atom::Letter(letter),
        })
    }

    /// Half a surrogate pair passes here, and is refused when the result is compiled.
    fn code(&mut self, length: usize) -> Option<Atom> {
        let digits;
        if self.takes("{") {
            digits = self.until('}')?;
        } else {
            (digits, self.rest) = self.rest.split_at_checked(length)?;
        }
        let code = u32::from_str_radix(digits, 16).ok()?;
        Some(
            char::from_u32(code)
                .map_or_else(|| Atom::Set(format!("\\x{{{code:x}}}")), Atom::Letter),
        )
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

    fn write_term(&mut self, (atom, quantifier): &Term, first: bool, last: bool) -> String {
        let (body, first, last) = match (atom, quantifier.as_str()) {
            (Atom::Start, "") if first => (String::new(), false, last),
            (Atom::End, "") if last => (String::new(), first, false),
            (Atom::Group { flags, branches }, "") => {
                return format!("(?{flags}:{})", self.write(branches, first, last));
            }
            _ => (self.write_atom(atom) + quantifier, first, last),
        };
        let padding = |is_open| if is_open { ANY_TEXT } else { "" };
        format!("{}{body}{}", padding(first), padding(last))
    }

    fn write_atom(&mut self, atom: &Atom) -> String {
        match atom {
            Atom::Start | Atom::End | Atom::Assertion => {
                self.exact = false;
                "(?:)".into()
            }
            Atom::Letter(letter) => spelled(*letter),
            Atom::Set(set) => set.clone(),
            Atom::Group { flags, branches } => {
                format!("(?{flags}:{})", self.write(branches, false, false))
            }
        }
    }

    fn takes(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    fn until(&mut self, end: char) -> Option<&'a str> {
        let (text, rest) = self.rest.split_once(end)?;
        self.rest = rest;
        Some(text)
    }

    fn next(&mut self) -> Option<char> {
        let letter = self.rest.chars().next()?;
        self.rest = &self.rest[letter.len_utf8()..];
        Some(letter)
    }
}

/// A letter that has no special meaning in a pattern, in a class or in a grammar.
fn spelled(letter: char) -> String {
    if letter.is_ascii_alphanumeric() {
        letter.into()
    } else {
        format!("\\x{{{:x}}}", letter as u32)
    }
}

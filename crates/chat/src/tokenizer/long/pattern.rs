//! What a pre-tokenizer splits a text at.

use std::ops::Range;

use fancy_regex::Regex;
use tokenizers::Result;

/// How nearly every byte-level pattern ends: a run of white space, less its last character if more
/// follows. This look-ahead is all that makes them need a backtracking engine, with its limits.
const SPACES: &str = r"|\s+(?!\S)|\s+";
/// The name of the plain `\s+` group that replaces it.
const SPACES_GROUP: &str = "spaces";

pub(super) enum DelimiterPattern {
    Literal(String),
    Digit,
    Regex(Regex),
    /// A regex that ended in [`SPACES`].
    Words(Regex),
}

impl DelimiterPattern {
    pub(super) fn regex(source: &str) -> Result<Self> {
        Ok(match source.strip_suffix(SPACES).filter(|rest| !rest.ends_with('\\')) {
            Some(rest) => Self::Words(Regex::new(&format!(r"{rest}|(?<{SPACES_GROUP}>\s+)"))?),
            None => Self::Regex(Regex::new(source)?),
        })
    }

    /// The first match at `from` or later.
    pub(super) fn find(&self, text: &str, from: usize) -> Result<Option<Range<usize>>> {
        let range = |(at, found): (usize, &str)| from + at..from + at + found.len();
        Ok(match self {
            Self::Literal(literal) => text[from..].match_indices(literal).next().map(range),
            Self::Digit => text[from..].match_indices(char::is_numeric).next().map(range),
            Self::Regex(regex) => regex.find_from_pos(text, from)?.map(|found| found.range()),
            Self::Words(regex) => match regex.find_from_pos(text, from)? {
                Some(found) => Some(found.start()..word_end(regex, text, found.range())?),
                None => None,
            },
        })
    }
}

/// Does what the look-ahead in [`SPACES`] would have done to a match.
fn word_end(regex: &Regex, text: &str, found: Range<usize>) -> Result<usize> {
    let word = &text[found.clone()];
    let last = word.floor_char_boundary(word.len().saturating_sub(1));
    if last == 0 || found.end == text.len() || !word.chars().all(char::is_whitespace) {
        return Ok(found.end);
    }
    // Another branch may match white space too, as those for line ends do.
    let groups = regex.captures_from_pos(text, found.start)?;
    let is_spaces = groups.is_some_and(|groups| groups.name(SPACES_GROUP).is_some());
    Ok(if is_spaces { found.start + last } else { found.end })
}

//! A tokenizer's pre-tokenizer, which hands on each word as soon as it has it.

use std::borrow::Cow;

use tokenizers::pre_tokenizers::PreTokenizerWrapper;
use tokenizers::pre_tokenizers::metaspace::PrependScheme;
use tokenizers::pre_tokenizers::split::SplitPattern;
use tokenizers::{
    OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer as _, Result,
    SplitDelimiterBehavior as Behavior,
};

use super::check_whole;
use super::pattern::Pattern;
use crate::tokenizer::spelling::letter_of_byte;

/// The pattern that the byte-level pre-tokenizer has built in.
const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";

pub(super) struct PreTokenizer(Vec<Step>);

enum Step {
    Split(Split),
    /// Writes each space as this character.
    Spaces(char),
    /// Puts a character before a piece that does not begin with it.
    Prefix(char, PrependScheme),
    /// Writes each byte as its letter in the byte-level alphabet.
    Bytes,
    Library(PreTokenizerWrapper),
}

struct Split {
    pattern: Pattern,
    behavior: Behavior,
    /// The delimiters are what the pattern does not match.
    invert: bool,
}

type EachWord<'a> = &'a mut dyn FnMut(&str) -> Result<()>;

impl PreTokenizer {
    pub(super) fn new(library: Option<&PreTokenizerWrapper>) -> Result<Self> {
        let mut this = Self(Vec::new());
        if let Some(library) = library {
            this.add(library)?;
        }
        Ok(this)
    }

    /// `is_first` says that nothing came before `text`, not even an added token.
    pub(super) fn split(&self, text: &str, is_first: bool, each_word: EachWord<'_>) -> Result<()> {
        run(&self.0, text, is_first, each_word)
    }

    fn add(&mut self, library: &PreTokenizerWrapper) -> Result<()> {
        let split = |pattern, behavior| Step::Split(Split { pattern, behavior, invert: false });
        match library {
            PreTokenizerWrapper::Sequence(all) => {
                for step in all.as_ref() {
                    self.add(step)?;
                }
            }
            PreTokenizerWrapper::Split(given) => {
                let pattern = match &given.pattern {
                    SplitPattern::String(literal) => Pattern::Literal(literal.clone()),
                    SplitPattern::Regex(source) => Pattern::regex(source)?,
                };
                let split = Split { pattern, behavior: given.behavior, invert: given.invert };
                self.0.push(Step::Split(split));
            }
            PreTokenizerWrapper::Digits(digits) => {
                let each = digits.individual_digits;
                let behavior = if each { Behavior::Isolated } else { Behavior::Contiguous };
                self.0.push(split(Pattern::Digit, behavior));
            }
            PreTokenizerWrapper::ByteLevel(bytes) => {
                if bytes.add_prefix_space {
                    self.0.push(Step::Prefix(' ', PrependScheme::Always));
                }
                if bytes.use_regex {
                    self.0.push(split(Pattern::regex(GPT2)?, Behavior::Isolated));
                }
                self.0.push(Step::Bytes);
            }
            PreTokenizerWrapper::Metaspace(metaspace) => {
                let mark = metaspace.get_replacement();
                self.0.extend([Step::Spaces(mark), Step::Prefix(mark, metaspace.prepend_scheme)]);
                if metaspace.split {
                    self.0.push(split(Pattern::Literal(mark.into()), Behavior::MergedWithNext));
                }
            }
            other => self.0.push(Step::Library(other.clone())),
        }
        Ok(())
    }
}

fn run(steps: &[Step], text: &str, is_first: bool, each_word: EachWord<'_>) -> Result<()> {
    if text.is_empty() {
        return Ok(());
    }
    let Some((step, later)) = steps.split_first() else { return each_word(text) };
    // Takes a piece, and the byte of `text` at which it begins.
    let mut pass_on = |piece: &str, at: usize| run(later, piece, is_first && at == 0, each_word);
    match step {
        Step::Split(split) => split.run(text, pass_on),
        Step::Spaces(mark) => pass_on(&text.replace(' ', mark.encode_utf8(&mut [0; 4])), 0),
        Step::Prefix(mark, scheme) => {
            let wanted = match scheme {
                PrependScheme::Always => true,
                PrependScheme::First => is_first,
                PrependScheme::Never => false,
            };
            let mut text = Cow::from(text);
            if wanted && !text.starts_with(*mark) {
                text = format!("{mark}{text}").into();
            }
            pass_on(&text, 0)
        }
        Step::Bytes => pass_on(&text.bytes().map(letter_of_byte).collect::<String>(), 0),
        Step::Library(library) => {
            check_whole(text, "pre-tokenizer")?;
            let mut pieces = PreTokenizedString::from(text);
            library.pre_tokenize(&mut pieces)?;
            let pieces = pieces.get_splits(OffsetReferential::Original, OffsetType::Byte);
            for (piece, (at, _), _) in pieces {
                pass_on(piece, at)?;
            }
            Ok(())
        }
    }
}

impl Split {
    fn run(&self, text: &str, mut pass_on: impl FnMut(&str, usize) -> Result<()>) -> Result<()> {
        // The piece that is being gathered, and whether it ends in a delimiter.
        let mut start = 0;
        let mut ends_in_delimiter = None;
        let mut end_piece = |start: usize, end: usize, is_delimiter: bool| {
            let is_removed = is_delimiter && self.behavior == Behavior::Removed;
            if is_removed { Ok(()) } else { pass_on(&text[start..end], start) }
        };
        self.stretches(text, |at, is_delimiter| {
            if let Some(before) = ends_in_delimiter.replace(is_delimiter)
                && !self.joins(before, is_delimiter)
            {
                end_piece(start, at, before)?;
                start = at;
            }
            Ok(())
        })?;
        end_piece(start, text.len(), ends_in_delimiter == Some(true))
    }

    /// Visits each match, and each gap between matches, with its start and whether it is a delimiter.
    fn stretches(
        &self,
        text: &str,
        mut visit: impl FnMut(usize, bool) -> Result<()>,
    ) -> Result<()> {
        let mut done = 0;
        let mut from = 0;
        while from < text.len()
            && let Some(found) = self.pattern.find(text, from)?
        {
            if done < found.start {
                visit(done, self.invert)?;
            }
            visit(found.start, !self.invert)?;
            done = found.end;
            // An empty match would be found again and again.
            from = text.ceil_char_boundary(found.end.max(found.start + 1));
        }
        if done < text.len() {
            visit(done, self.invert)?;
        }
        Ok(())
    }

    /// Whether two stretches in a row are one piece, given which of them are delimiters.
    fn joins(&self, first: bool, second: bool) -> bool {
        match self.behavior {
            Behavior::Isolated | Behavior::Removed => false,
            Behavior::Contiguous => first == second,
            Behavior::MergedWithPrevious => !first && second,
            Behavior::MergedWithNext => first && !second,
        }
    }
}

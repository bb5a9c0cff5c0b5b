//! A tokenizer's pre-tokenizer, which hands on each word as soon as it has it.

use std::borrow::Cow;

use tokenizers::pre_tokenizers::PreTokenizerWrapper;
use tokenizers::pre_tokenizers::metaspace::PrependScheme;
use tokenizers::pre_tokenizers::split::SplitPattern;
use tokenizers::{
    OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer as _, Result,
    SplitDelimiterBehavior as Behavior,
};

use super::limit::check_library_input;
use super::pattern::DelimiterPattern;
use crate::tokenizer::spelling::char_of_byte;

/// The pattern that the byte-level pre-tokenizer has built in.
const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";

pub(super) struct PreTokenizer(Vec<PreTokenizerStep>);

enum PreTokenizerStep {
    Split(Split),
    /// Writes each space as this character.
    Spaces(char),
    /// Puts a character before a piece that does not begin with it.
    Prefix(char, PrependScheme),
    /// Writes each byte as its character in the byte-level alphabet.
    Bytes,
    /// Any other step, which the library runs.
    Library(PreTokenizerWrapper),
}

struct Split {
    pattern: DelimiterPattern,
    behavior: Behavior,
    /// The delimiters are what the pattern does not match.
    invert: bool,
}

type EachWord<'a> = &'a mut dyn FnMut(&str) -> Result<()>;

impl PreTokenizer {
    pub(super) fn new(library: Option<&PreTokenizerWrapper>) -> Result<Self> {
        let mut pre_tokenizer = Self(Vec::new());
        if let Some(library) = library {
            pre_tokenizer.add(library)?;
        }
        Ok(pre_tokenizer)
    }

    /// `is_first` says that nothing came before `text`, not even an added token.
    pub(super) fn split(&self, text: &str, is_first: bool, each_word: EachWord<'_>) -> Result<()> {
        run(&self.0, text, is_first, each_word)
    }

    fn add(&mut self, library: &PreTokenizerWrapper) -> Result<()> {
        let split =
            |pattern, behavior| PreTokenizerStep::Split(Split { pattern, behavior, invert: false });
        match library {
            PreTokenizerWrapper::Sequence(all) => {
                for step in all.as_ref() {
                    self.add(step)?;
                }
            }
            PreTokenizerWrapper::Split(config) => {
                let pattern = match &config.pattern {
                    SplitPattern::String(literal) => DelimiterPattern::Literal(literal.clone()),
                    SplitPattern::Regex(source) => DelimiterPattern::regex(source)?,
                };
                let split = Split { pattern, behavior: config.behavior, invert: config.invert };
                self.0.push(PreTokenizerStep::Split(split));
            }
            PreTokenizerWrapper::Digits(digits) => {
                let is_individual = digits.individual_digits;
                let behavior =
                    if is_individual { Behavior::Isolated } else { Behavior::Contiguous };
                self.0.push(split(DelimiterPattern::Digit, behavior));
            }
            PreTokenizerWrapper::ByteLevel(bytes) => {
                if bytes.add_prefix_space {
                    self.0.push(PreTokenizerStep::Prefix(' ', PrependScheme::Always));
                }
                if bytes.use_regex {
                    self.0.push(split(DelimiterPattern::regex(GPT2)?, Behavior::Isolated));
                }
                self.0.push(PreTokenizerStep::Bytes);
            }
            PreTokenizerWrapper::Metaspace(metaspace) => {
                let marker = metaspace.get_replacement();
                self.0.extend([
                    PreTokenizerStep::Spaces(marker),
                    PreTokenizerStep::Prefix(marker, metaspace.prepend_scheme),
                ]);
                if metaspace.split {
                    self.0.push(split(
                        DelimiterPattern::Literal(marker.into()),
                        Behavior::MergedWithNext,
                    ));
                }
            }
            other => self.0.push(PreTokenizerStep::Library(other.clone())),
        }
        Ok(())
    }
}

/// Applies the first step to `text`, and the later steps to each piece that it makes.
fn run(
    steps: &[PreTokenizerStep],
    text: &str,
    is_first: bool,
    each_word: EachWord<'_>,
) -> Result<()> {
    if text.is_empty() {
        return Ok(());
    }
    let Some((step, later)) = steps.split_first() else { return each_word(text) };
    // Takes a piece, and the byte of `text` at which it begins.
    let mut pass_on = |piece: &str, at: usize| run(later, piece, is_first && at == 0, each_word);
    match step {
        PreTokenizerStep::Split(split) => split.run(text, pass_on),
        PreTokenizerStep::Spaces(marker) => {
            pass_on(&text.replace(' ', marker.encode_utf8(&mut [0; 4])), 0)
        }
        PreTokenizerStep::Prefix(marker, scheme) => {
            let wanted = match scheme {
                PrependScheme::Always => true,
                PrependScheme::First => is_first,
                PrependScheme::Never => false,
            };
            let mut text = Cow::from(text);
            if wanted && !text.starts_with(*marker) {
                text = format!("{marker}{text}").into();
            }
            pass_on(&text, 0)
        }
        PreTokenizerStep::Bytes => pass_on(&text.bytes().map(char_of_byte).collect::<String>(), 0),
        PreTokenizerStep::Library(library) => {
            check_library_input(text, "pre-tokenizer")?;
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
        // Where the piece that is being gathered starts, and whether it ends in a delimiter.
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

    /// Visits each match, and each gap between matches, with its start and whether it is a
    /// delimiter.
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

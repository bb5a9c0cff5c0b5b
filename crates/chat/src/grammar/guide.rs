//! Leads one answer from grammar to grammar.

use std::fmt;
use std::sync::Arc;

use llguidance::Matcher;
use llguidance::toktrie::{SimpleVob, TokEnv, TokTrie};
use serde_json::Value;

use super::Grammars;
use super::calls::Calls;
use super::keys::JsonKeys;
use super::matcher::failure;
use super::repeats::{KeyEnds, Used, limits_keys};
use crate::tools::Position;
use crate::{CallStream, Error, Phase, Segment};

/// One answer's way through its grammar. Reasoning is not constrained.
pub struct Guide {
    vocabulary: TokEnv,
    /// `None` while any token may come.
    matcher: Option<Matcher>,
    watch: Option<Watch>,
    /// Those of the JSON that a grammar is holding, if one is.
    keys: Option<JsonKeys>,
    key_ends: Arc<KeyEnds>,
    /// The schema that is being followed may run out of new keys.
    limits_keys: bool,
    /// The token with which the model may open its reasoning.
    think_open: Option<u32>,
    line_breaks: Arc<[u32]>,
    /// How many more tokens of line breaks may follow the reasoning.
    breaks_left: usize,
}

/// Reads the answer with the parser that the reply is read with, so that whatever will count as a
/// call is held to its tool's grammar.
#[derive(Clone)]
struct Watch {
    calls: Arc<Calls>,
    parser: CallStream,
    /// Bytes that end in the middle of a character.
    unread: Vec<u8>,
    stage: Stage,
    /// Where in the call the JSON starts whose keys are kept.
    json_start: Option<usize>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// An answer in some format, or the opening of a call.
    Start,
    /// Free text, or a call that is not held to its schema.
    Free,
    Name,
    Arguments,
    /// A call that one token took past its name and out of its grammar. The parser leaves it as text
    /// unless it follows its schema.
    Astray,
}

impl Guide {
    pub(super) fn new(
        grammars: &Grammars,
        start: Option<Matcher>,
        calls: Option<Calls>,
        schema: Option<&Value>,
        thinking: bool,
    ) -> Self {
        let watch = calls.map(|calls| {
            let mut parser = CallStream::new(calls.tools.clone());
            parser.hold_calls();
            let stage = if start.is_some() { Stage::Start } else { Stage::Free };
            Watch { calls: Arc::new(calls), parser, unread: Vec::new(), stage, json_start: None }
        });
        Self {
            vocabulary: grammars.factory.tok_env().clone(),
            matcher: start,
            watch,
            keys: schema.map(|_| JsonKeys::default()),
            limits_keys: schema.is_some_and(limits_keys),
            key_ends: grammars.key_ends.clone(),
            think_open: grammars.think_open.filter(|_| thinking),
            line_breaks: grammars.line_breaks.clone(),
            breaks_left: 0,
        }
    }

    /// Whether [`allowed`](Self::allowed) would give a mask. Unlike the mask, this costs nothing.
    pub fn constrains(&self, phase: Phase) -> bool {
        self.matcher.is_some() && phase != Phase::Reasoning
    }

    /// A bit for each token that may come next, or `None` if any may.
    pub fn allowed(&mut self, phase: Phase) -> Result<Option<Vec<u32>>, Error> {
        let Some(matcher) = self.matcher.as_mut().filter(|_| phase != Phase::Reasoning) else {
            return Ok(None);
        };
        let mut mask = matcher.compute_mask_or_eos().map_err(failure)?;
        self.ban_repeated_keys(&mut mask);
        if let Some(open) = self.think_open.filter(|_| phase == Phase::Start) {
            mask.allow_token(open);
        }
        if self.breaks_left > 0 {
            self.line_breaks.iter().for_each(|&id| mask.allow_token(id));
        }
        Ok(Some(mask.as_slice().to_vec()))
    }

    fn ban_repeated_keys(&mut self, mask: &mut SimpleVob) {
        let call = self.watch.as_ref().filter(|watch| watch.stage == Stage::Arguments);
        let used = Used {
            trie: self.vocabulary.tok_trie(),
            json: self.keys.as_ref(),
            call: call.map(|watch| &watch.parser),
            unread: call.map_or(&[], |watch| &watch.unread),
        };
        used.ban_repeats(mask, &self.key_ends);
        if let Some(matcher) = self.matcher.as_mut().filter(|_| self.limits_keys) {
            used.ban_dead_ends(mask, matcher);
        }
    }

    /// Takes a token that was drawn in `phase`.
    pub fn push(&mut self, phase: Phase, id: u32) -> Result<(), Error> {
        let opens = self.think_open.take() == Some(id) && phase == Phase::Start;
        if phase == Phase::Reasoning || opens {
            self.breaks_left = 2;
        } else if self.breaks_left > 0 && self.line_breaks.contains(&id) {
            self.breaks_left -= 1;
        } else {
            self.breaks_left = 0;
            if let Some(matcher) = &mut self.matcher {
                matcher.consume_token(id).map_err(failure)?;
            }
            self.follow(id)?;
            self.note_keys(id);
        }
        Ok(())
    }

    fn note_keys(&mut self, id: u32) {
        let Some(watch) = self.watch.as_mut().filter(|watch| watch.stage != Stage::Start) else {
            let bytes = self.vocabulary.tok_trie().token(id);
            return self.keys.iter_mut().for_each(|keys| keys.read(bytes));
        };
        let json = watch.parser.open_json().filter(|_| watch.stage == Stage::Arguments);
        let start = json.map(|(start, _)| start);
        if std::mem::replace(&mut watch.json_start, start) != start || start.is_none() {
            self.keys = None;
        }
        if let Some((_, text)) = json {
            let keys = self.keys.get_or_insert_default();
            keys.read(text.as_bytes().get(keys.offset()..).unwrap_or_default());
        }
    }

    /// Changes the grammar if this token opens a call, or ends a tool's name.
    fn follow(&mut self, id: u32) -> Result<(), Error> {
        let Some(watch) = &mut self.watch else { return Ok(()) };
        let trie = self.vocabulary.tok_trie();
        let was_opening = matches!(watch.parser.position(), Position::Opening(_));
        let has_text = watch.read(trie.token(id));
        if has_text && watch.stage == Stage::Start {
            // The answer is in its format, and any tag within it is part of that.
            self.watch = None;
            return Ok(());
        }
        match watch.parser.position() {
            Position::Opening(text) if !was_opening => {
                // This fails only if free text has run on past the tag, in a way that is no call yet.
                self.matcher = catch_up(watch.calls.names(), text, trie).ok();
                watch.stage = if self.matcher.is_some() { Stage::Name } else { Stage::Free };
            }
            Position::Named { .. } if matches!(watch.stage, Stage::Arguments | Stage::Astray) => {}
            Position::Named { tool, style, after_name } => {
                let matcher = watch.calls.arguments(tool, style)?;
                self.limits_keys =
                    matcher.is_some() && limits_keys(&watch.calls.tools[tool].parameters);
                (self.matcher, watch.stage) = match matcher.map(|it| catch_up(it, after_name, trie))
                {
                    Some(Ok(matcher)) => (Some(matcher), Stage::Arguments),
                    Some(Err(_)) => (None, Stage::Astray),
                    None => (None, Stage::Free),
                };
            }
            Position::Outside if watch.stage == Stage::Astray => watch.stage = Stage::Free,
            _ => {}
        }
        Ok(())
    }
}

impl Watch {
    /// Passes a token's bytes to the parser, and says whether it has found text outside a call.
    fn read(&mut self, bytes: &[u8]) -> bool {
        if bytes.first() == Some(&TokTrie::SPECIAL_TOKEN_MARKER) {
            return false;
        }
        self.unread.extend(bytes);
        if str::from_utf8(&self.unread).is_err_and(|error| error.error_len().is_none()) {
            return false;
        }
        let segments = self.parser.push(&String::from_utf8_lossy(&self.unread));
        self.unread.clear();
        segments.iter().any(|segment| matches!(segment, Segment::Text(_)))
    }
}

/// Gives a new grammar the part of the last token that is already within it.
fn catch_up(mut matcher: Matcher, text: &str, trie: &TokTrie) -> Result<Matcher, Error> {
    // To the parser, any white space here is as good as one line break.
    let rest = text.trim_start();
    let line_break = if rest.len() < text.len() { "\n" } else { "" };
    let tokens = trie.greedy_tokenize(format!("{line_break}{rest}").as_bytes());
    matcher.consume_tokens(&tokens).map_err(failure)?;
    Ok(matcher)
}

impl Clone for Guide {
    fn clone(&self) -> Self {
        Self {
            vocabulary: self.vocabulary.clone(),
            matcher: self.matcher.as_ref().map(Matcher::deep_clone),
            watch: self.watch.clone(),
            keys: self.keys.clone(),
            key_ends: self.key_ends.clone(),
            line_breaks: self.line_breaks.clone(),
            ..*self
        }
    }
}

impl fmt::Debug for Guide {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Guide").finish_non_exhaustive()
    }
}

//! A sequence's content: tokens, the pictures among them, and where each stands for RoPE.

use std::ops::Range;
use std::sync::Arc;

use ninfer_program::{InputEmbeds, Picture};

use crate::Prompt;

/// What the cache compares at one position: a token's id, or part of a picture's digest.
pub(crate) type Key = u64;

/// Set in the keys of pictures, so that none equals a token's.
const PICTURE_BIT: Key = 1 << 63;

/// The positions that one sheet of a picture fills.
pub(crate) struct Run {
    pub(crate) positions: Range<usize>,
    pub(crate) picture: Arc<dyn Picture>,
    pub(crate) sheet: usize,
    /// The tower's output, kept only while steps need it.
    pub(crate) rows: Option<Arc<[f32]>>,
}

/// Tower output for consecutive tokens of a span.
pub(crate) struct Rows {
    first: usize,
    all: Arc<[f32]>,
    part: Range<usize>,
}

#[derive(Default)]
pub(crate) struct Text {
    tokens: Vec<u32>,
    keys: Vec<Key>,
    /// The prompt's, if it has any.
    coordinates: Vec<[u32; 3]>,
    /// The coordinate of the first token after those.
    following: u32,
    runs: Vec<Run>,
}

pub(crate) fn keys(prompt: &Prompt<'_>) -> Vec<Key> {
    let mut keys: Vec<Key> = prompt.tokens.iter().copied().map(Key::from).collect();
    for placed in prompt.placed {
        let words = placed.digest.as_chunks().0.iter().map(|&word| Key::from_le_bytes(word));
        for (position, word) in placed.placeholders.iter().cloned().flatten().zip(words.cycle()) {
            keys[position] = word | PICTURE_BIT;
        }
    }
    keys
}

impl Text {
    pub(crate) fn new(prompt: &Prompt<'_>) -> Self {
        let runs = prompt.placed.iter().flat_map(|placed| {
            placed.placeholders.iter().cloned().enumerate().map(|(sheet, positions)| Run {
                positions,
                picture: placed.picture.clone(),
                sheet,
                rows: None,
            })
        });
        Self {
            tokens: prompt.tokens.to_vec(),
            keys: keys(prompt),
            coordinates: prompt.coordinates.to_vec(),
            following: prompt.coordinates.as_flattened().iter().max().map_or(0, |most| most + 1),
            runs: runs.collect(),
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.tokens.len()
    }

    pub(crate) fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub(crate) fn keys(&self) -> &[Key] {
        &self.keys
    }

    /// The tokens that are not the placeholders of pictures.
    pub(crate) fn written(&self) -> impl Iterator<Item = u32> {
        self.keys.iter().filter_map(|&key| key.try_into().ok())
    }

    pub(crate) fn push(&mut self, token: u32) {
        self.tokens.push(token);
        self.keys.push(token.into());
    }

    /// The coordinates of any positions, also past the end, unless they equal the positions.
    pub(crate) fn coordinates(&self, positions: Range<usize>) -> Option<Vec<[u32; 3]>> {
        let known = self.coordinates.len();
        let at = |position: usize| match self.coordinates.get(position) {
            Some(&coordinate) => coordinate,
            None => [self.following + (position - known) as u32; 3],
        };
        (known > 0).then(|| positions.map(at).collect())
    }

    /// The runs that `positions` touch and that the tower has yet to encode. Earlier ones give up
    /// their rows.
    pub(crate) fn unencoded(&mut self, positions: Range<usize>) -> impl Iterator<Item = &mut Run> {
        let touched = self.touched(&positions);
        let passed = self.runs[..touched.start].iter_mut().rev();
        passed.map_while(|run| run.rows.take()).for_each(drop);
        self.runs[touched].iter_mut().filter(|run| run.rows.is_none())
    }

    /// The encoded rows among `positions`.
    pub(crate) fn rows(&self, positions: Range<usize>) -> Vec<Rows> {
        let rows = self.runs[self.touched(&positions)].iter().filter_map(|run| {
            let all = run.rows.clone()?;
            let offset =
                |position| (position - run.positions.start) * (all.len() / run.positions.len());
            let (from, to) =
                (positions.start.max(run.positions.start), positions.end.min(run.positions.end));
            Some(Rows { first: from - positions.start, part: offset(from)..offset(to), all })
        });
        rows.collect()
    }

    fn touched(&self, positions: &Range<usize>) -> Range<usize> {
        let first = self.runs.partition_point(|run| run.positions.end <= positions.start);
        first..self.runs.partition_point(|run| run.positions.start < positions.end).max(first)
    }
}

impl Rows {
    pub(crate) fn given(&self) -> InputEmbeds<'_> {
        InputEmbeds { first: self.first, values: &self.all[self.part.clone()] }
    }
}

//! What a sequence is asked to do.

use ninfer_program::PlacedPicture;

use crate::{Error, Sampling};

/// What to do with a prompt.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Task {
    /// Continue it, a token each step, until it is stopped or fills the context.
    Generate(Sampling),
    /// Report the log-probability of each of its tokens from this index on. Token 0 has none.
    Score(usize),
}

/// A sequence's whole text so far, and what to do with it.
#[derive(Clone, Copy, Debug)]
pub struct Prompt<'a> {
    /// Any part that the sequence has already run is reused.
    pub tokens: &'a [u32],
    /// See [`ninfer_program::Prompt::coordinates`].
    pub coordinates: &'a [[u32; 3]],
    /// The pictures among the tokens, in order. They need a [`Tower`](crate::Tower).
    pub placed: &'a [PlacedPicture],
    /// What to do.
    pub task: Task,
    /// How many leading tokens the next prompt is expected to share. Recurrent state cannot be cut
    /// back, so a snapshot is taken there, if the engine was sized for snapshots.
    pub checkpoint: Option<usize>,
    /// Only prompts with the same salt reuse, or wait for, what each other have run.
    pub cache_salt: u64,
    /// Asks a generating sequence for each prompt token's log-probability too, with this many
    /// alternatives: see [`Engine::take_prompt_log_probs`](crate::Engine::take_prompt_log_probs).
    /// The cache holds no logits, so all of such a prompt is run.
    pub prompt_log_probs: Option<usize>,
}

impl<'a> Prompt<'a> {
    /// A prompt of text, without a checkpoint.
    pub fn new(tokens: &'a [u32], task: Task) -> Self {
        Self {
            tokens,
            coordinates: &[],
            placed: &[],
            task,
            checkpoint: None,
            cache_salt: 0,
            prompt_log_probs: None,
        }
    }

    /// A prompt that may hold pictures, without a checkpoint.
    pub fn of(input: &'a ninfer_program::Prompt, task: Task) -> Self {
        Self {
            coordinates: &input.coordinates,
            placed: &input.pictures,
            ..Self::new(&input.tokens, task)
        }
    }

    /// Refuses pictures that overlap or lie outside the tokens, and a wrong number of coordinates.
    pub(crate) fn check_places(&self) -> Result<(), Error> {
        let mut runs = self.placed.iter().flat_map(|placed| &placed.placeholders);
        let end =
            runs.try_fold(0, |end, run| (end <= run.start && !run.is_empty()).then_some(run.end));
        let located = [0, self.tokens.len()].contains(&self.coordinates.len());
        if located && end.is_some_and(|end| end <= self.tokens.len()) {
            Ok(())
        } else {
            Err(Error::Misplaced)
        }
    }

    /// The position whose logits are the first that the task needs.
    pub(crate) fn first_pick(&self) -> usize {
        match self.task {
            Task::Generate(_) if self.prompt_log_probs.is_some() => 0,
            Task::Generate(_) => self.tokens.len() - 1,
            Task::Score(first) => first.clamp(1, self.tokens.len()) - 1,
        }
    }
}

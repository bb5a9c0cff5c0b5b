//! One sequence: its tokens, how many of them the back end holds, and what it is doing.

mod drafts;

use std::ops::Range;

use ninfer_program::{PAGE_TOKENS, Pick, Selection};

pub use drafts::Drafts;

use self::drafts::Drafting;
use crate::cache::State;
use crate::leg::Leg;
use crate::sampling::Sampler;
use crate::scheduler::Work;
use crate::text::{Key, Text};
use crate::{Error, Prompt, Task};

#[derive(Debug, Default)]
enum Activity {
    #[default]
    Idle,
    Generating(Box<Sampler>),
    Scoring {
        first_pick: usize,
    },
}

/// A position at which a snapshot is due.
#[derive(Clone, Copy, Debug)]
struct Checkpoint {
    at: usize,
    shared: bool,
}

#[derive(Default)]
pub(crate) struct Sequence {
    /// Whose cached pages it may reuse.
    pub(crate) realm: u64,
    pub(crate) text: Text,
    /// How many of its tokens the next prompt is expected to share.
    pub(crate) asked: usize,
    /// How many of its tokens are in the pages and the state slot.
    pub(crate) cached: usize,
    pub(crate) pages: Vec<u32>,
    /// `None` before its first prompt, and while it is pre-empted.
    pub(crate) slot: Option<u32>,
    /// How many of the cached tokens are still in the slot's journal.
    pub(crate) accepted: usize,
    pub(crate) drafting: Drafting,
    checkpoints: Vec<Checkpoint>,
    activity: Activity,
}

impl Sequence {
    pub(crate) fn new(realm: u64) -> Self {
        Self { realm, ..Self::default() }
    }

    /// Takes a non-empty prompt. The sequence must hold no pages.
    pub(crate) fn start(&mut self, prompt: &Prompt<'_>) {
        self.text = Text::new(prompt);
        self.drafting = Drafting::default();
        self.asked = prompt.checkpoint.unwrap_or(usize::MAX).min(prompt.tokens.len());
        self.checkpoints.clear();
        self.activity = match prompt.task {
            Task::Generate(sampling) => Activity::Generating(Box::new(Sampler::new(sampling))),
            Task::Score(_) => Activity::Scoring { first_pick: prompt.first_pick() },
        };
    }

    pub(crate) fn stop(&mut self) {
        self.activity = Activity::Idle;
    }

    /// Hands over its pages, its slot and the number of tokens in them.
    pub(crate) fn vacate(&mut self) -> Option<(Vec<u32>, State, usize)> {
        let state = State { slot: self.slot.take()?, accepted: self.accepted };
        self.drafting.guessed.clear();
        self.drafting.reject();
        if let Activity::Scoring { first_pick } = &mut self.activity {
            *first_pick = self.cached.max(*first_pick);
        }
        Some((std::mem::take(&mut self.pages), state, std::mem::take(&mut self.cached)))
    }

    /// Asks for a snapshot, unless the position is behind or outside the sequence.
    pub(crate) fn add_checkpoint(&mut self, at: usize, shared: bool) {
        if (self.cached.max(1)..=self.text.len()).contains(&at) {
            self.checkpoints.push(Checkpoint { at, shared });
        }
    }

    /// If a snapshot is due now, whether it is a shared one.
    pub(crate) fn take_due_checkpoint(&mut self) -> Option<bool> {
        let passed = self.checkpoints.extract_if(.., |checkpoint| checkpoint.at <= self.cached);
        let due = passed.filter(|checkpoint| checkpoint.at == self.cached);
        due.map(|checkpoint| checkpoint.shared).max()
    }

    /// The position of the next logits that it needs, and the end of what it has to run.
    fn task(&self, context: usize) -> Option<(usize, usize)> {
        let length = self.text.len();
        match self.activity {
            Activity::Generating(_) if length < context => Some((length - 1, length)),
            // The last token is only a target.
            Activity::Scoring { first_pick } if first_pick.max(self.cached) + 1 < length => {
                Some((first_pick, length - 1))
            }
            _ => None,
        }
    }

    pub(crate) fn is_busy(&self, context: usize) -> bool {
        self.task(context).is_some()
    }

    /// Whether it has work, but was pre-empted.
    pub(crate) fn is_paused(&self, context: usize) -> bool {
        self.slot.is_none() && self.is_busy(context)
    }

    /// The tokens whose logits it does not need, which may therefore come from the cache.
    pub(crate) fn reusable(&self) -> &[Key] {
        match self.activity {
            Activity::Scoring { first_pick } => &self.text.keys()[..first_pick],
            _ => &self.text.keys()[..self.text.len() - 1],
        }
    }

    /// The pages that it still needs in order to run the tokens that it has.
    pub(crate) fn missing_pages(&self) -> usize {
        self.text.len().div_ceil(PAGE_TOKENS).saturating_sub(self.pages.len())
    }

    pub(crate) fn work(&self, context: usize) -> Work {
        let task = self.task(context).filter(|_| self.slot.is_some());
        let (first_pick, end) = task.unwrap_or((0, self.cached));
        let end = self.checkpoints.iter().fold(end, |end, checkpoint| end.min(checkpoint.at));
        Work { tokens: end - self.cached, unpicked: first_pick.saturating_sub(self.cached) }
    }

    pub(crate) fn sampler(&mut self) -> Option<&mut Sampler> {
        match &mut self.activity {
            Activity::Generating(sampler) => Some(sampler),
            _ => None,
        }
    }

    /// The span that runs its next `tokens`, and then its guesses.
    pub(crate) fn main_leg(&self, tokens: usize) -> Leg {
        let (positions, guessed) = (self.cached..self.cached + tokens, &self.drafting.guessed);
        let tokens = [&self.text.tokens()[positions.clone()], guessed].concat();
        Leg {
            rows: self.text.rows(positions),
            drafts: guessed.len(),
            accepted: self.accepted,
            ..self.leg(self.cached, tokens)
        }
    }

    fn leg(&self, start: usize, tokens: Vec<u32>) -> Leg {
        let end = start + tokens.len();
        Leg {
            tokens,
            start,
            pages: self.pages[..end.div_ceil(PAGE_TOKENS)].to_vec(),
            slot: self.slot.expect("only a sequence with a slot has work"),
            coordinates: self.text.coordinates(start..end),
            ..Leg::default()
        }
    }

    /// What to ask about the logits at these positions, and after each guess.
    pub(crate) fn picks(&self, positions: Range<usize>) -> Vec<Pick<'_>> {
        let score = |position: usize| Pick {
            target: Some(self.text.tokens()[position + 1]),
            ..Pick::default()
        };
        match &self.activity {
            Activity::Generating(sampler) if !positions.is_empty() => {
                sampler.picks(self.drafting.guessed.len()).collect()
            }
            _ => positions.map(score).collect(),
        }
    }

    /// Gets ready for [`picks`](Self::picks).
    pub(crate) fn anticipate(&mut self) {
        if let Activity::Generating(sampler) = &mut self.activity {
            sampler.anticipate(&self.drafting.guessed);
        }
    }

    /// The next token, if this sequence is generating; `selection` answers its pick.
    pub(crate) fn draw(&mut self, selection: Selection) -> Result<Option<u32>, Error> {
        let position = self.text.len();
        self.sampler().map(|sampler| sampler.draw(selection, position)).transpose()
    }

    /// Adds a token to the output.
    pub(crate) fn append(&mut self, token: u32) {
        self.text.push(token);
        if let Activity::Generating(sampler) = &mut self.activity {
            sampler.record(token);
        }
    }
}

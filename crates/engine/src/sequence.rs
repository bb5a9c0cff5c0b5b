//! One sequence: its tokens, how many of them the back end holds, and what it is doing.

use ninfer_program::{Pick, Selection};

use crate::sampling::Sampler;
use crate::scheduler::Work;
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
    /// What to do.
    pub task: Task,
    /// How many leading tokens the next prompt is expected to share. Recurrent state cannot be cut
    /// back, so a snapshot is taken there, if the engine was sized for snapshots.
    pub checkpoint: Option<usize>,
}

impl<'a> Prompt<'a> {
    /// A prompt without a checkpoint.
    pub fn new(tokens: &'a [u32], task: Task) -> Self {
        Self { tokens, task, checkpoint: None }
    }

    /// The position whose logits are the first that the task needs.
    fn first_pick(&self) -> usize {
        match self.task {
            Task::Generate(_) => self.tokens.len() - 1,
            Task::Score(first) => first.clamp(1, self.tokens.len()) - 1,
        }
    }
}

#[derive(Debug, Default)]
enum Activity {
    #[default]
    Idle,
    Generating(Sampler),
    Scoring {
        first_pick: usize,
    },
}

#[derive(Debug, Default)]
pub(crate) struct Sequence {
    pub(crate) tokens: Vec<u32>,
    /// How many of `tokens` are in the pages and the state slot.
    pub(crate) cached: usize,
    pub(crate) pages: Vec<u32>,
    /// How many of `tokens` the snapshot slot has seen, if it holds anything.
    snapshot: Option<usize>,
    /// Where the next snapshot is due.
    checkpoint: Option<usize>,
    activity: Activity,
}

/// How far back a sequence's cache can be taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rewind {
    /// To any position: the model has only KV pages.
    Anywhere,
    /// To the snapshot or the start.
    ToSnapshot,
    /// Only to the start.
    ToStart,
}

impl Sequence {
    /// Takes a non-empty prompt, keeping as much of the cache as it can. Returns whether the state
    /// slot must now be restored from the snapshot.
    pub(crate) fn start(&mut self, prompt: &Prompt<'_>, rewind: Rewind) -> bool {
        let cached = self.tokens[..self.cached].iter().zip(&prompt.tokens[..prompt.first_pick()]);
        let shared = cached.take_while(|(old, new)| old == new).count();
        self.snapshot = self.snapshot.filter(|&snapshot| snapshot <= shared);
        let goes_back = rewind != Rewind::Anywhere && shared < self.cached;
        self.cached = if goes_back { self.snapshot.unwrap_or(0) } else { shared };

        let reachable = self.cached.max(1)..=prompt.tokens.len();
        self.checkpoint =
            prompt.checkpoint.filter(|at| rewind == Rewind::ToSnapshot && reachable.contains(at));
        self.tokens = prompt.tokens.to_vec();
        self.activity = match prompt.task {
            Task::Generate(sampling) => Activity::Generating(Sampler::new(sampling)),
            Task::Score(_) => Activity::Scoring { first_pick: prompt.first_pick() },
        };
        goes_back && self.snapshot.is_some()
    }

    pub(crate) fn stop(&mut self) {
        self.activity = Activity::Idle;
    }

    /// Whether the state slot must now be copied to the snapshot.
    pub(crate) fn take_due_snapshot(&mut self) -> bool {
        let due = self.checkpoint.take_if(|at| *at == self.cached).is_some();
        due && self.snapshot.replace(self.cached) != Some(self.cached)
    }

    pub(crate) fn work(&self, context: usize) -> Work {
        let length = self.tokens.len();
        let (first_pick, end) = match self.activity {
            Activity::Generating(_) if length < context => (length - 1, length),
            // The last token is only a target.
            Activity::Scoring { first_pick } if first_pick + 1 < length => (first_pick, length - 1),
            _ => (0, self.cached),
        };
        let end = self.checkpoint.map_or(end, |checkpoint| end.min(checkpoint));
        Work { tokens: end - self.cached, unpicked: first_pick.saturating_sub(self.cached) }
    }

    /// What to ask about the logits at `position`.
    pub(crate) fn pick(&self, position: usize) -> Pick<'_> {
        match &self.activity {
            Activity::Generating(sampler) => sampler.pick(),
            _ => Pick { target: Some(self.tokens[position + 1]), ..Pick::default() },
        }
    }

    /// The next token, if this sequence is generating; `selection` answers its pick.
    pub(crate) fn draw(&self, selection: Selection) -> Result<Option<u32>, Error> {
        match &self.activity {
            Activity::Generating(sampler) => sampler.draw(selection, self.tokens.len()).map(Some),
            _ => Ok(None),
        }
    }

    /// Adds a token to the output.
    pub(crate) fn append(&mut self, token: u32) {
        self.tokens.push(token);
        if let Activity::Generating(sampler) = &mut self.activity {
            sampler.record(token);
        }
    }
}

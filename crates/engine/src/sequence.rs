//! One sequence: its tokens, how many of them the back end holds, and what it is doing.

use ninfer_program::{PAGE_TOKENS, Pick, Selection};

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

/// A position at which a snapshot is due.
#[derive(Clone, Copy, Debug)]
struct Checkpoint {
    at: usize,
    shared: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Sequence {
    /// Whose cached pages it may reuse.
    pub(crate) realm: u64,
    pub(crate) tokens: Vec<u32>,
    /// How many of `tokens` the next prompt is expected to share.
    pub(crate) asked: usize,
    /// How many of `tokens` are in the pages and the state slot.
    pub(crate) cached: usize,
    pub(crate) pages: Vec<u32>,
    /// `None` before its first prompt, and while it is pre-empted.
    pub(crate) slot: Option<u32>,
    checkpoints: Vec<Checkpoint>,
    activity: Activity,
}

impl Sequence {
    pub(crate) fn new(realm: u64) -> Self {
        Self { realm, ..Self::default() }
    }

    /// Takes a non-empty prompt. The sequence must hold no pages.
    pub(crate) fn start(&mut self, prompt: &Prompt<'_>) {
        self.tokens = prompt.tokens.to_vec();
        self.asked = prompt.checkpoint.unwrap_or(usize::MAX).min(prompt.tokens.len());
        self.checkpoints.clear();
        self.activity = match prompt.task {
            Task::Generate(sampling) => Activity::Generating(Sampler::new(sampling)),
            Task::Score(_) => Activity::Scoring { first_pick: prompt.first_pick() },
        };
    }

    pub(crate) fn stop(&mut self) {
        self.activity = Activity::Idle;
    }

    /// Hands over its pages, its slot and the number of tokens in them.
    pub(crate) fn vacate(&mut self) -> Option<(Vec<u32>, u32, usize)> {
        let slot = self.slot.take()?;
        if let Activity::Scoring { first_pick } = &mut self.activity {
            *first_pick = self.cached.max(*first_pick);
        }
        Some((std::mem::take(&mut self.pages), slot, std::mem::take(&mut self.cached)))
    }

    /// Asks for a snapshot, unless the position is behind or outside the sequence.
    pub(crate) fn add_checkpoint(&mut self, at: usize, shared: bool) {
        if (self.cached.max(1)..=self.tokens.len()).contains(&at) {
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
        let length = self.tokens.len();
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
    pub(crate) fn reusable(&self) -> &[u32] {
        match self.activity {
            Activity::Scoring { first_pick } => &self.tokens[..first_pick],
            _ => &self.tokens[..self.tokens.len() - 1],
        }
    }

    /// The pages that it still needs in order to run the tokens that it has.
    pub(crate) fn missing_pages(&self) -> usize {
        self.tokens.len().div_ceil(PAGE_TOKENS).saturating_sub(self.pages.len())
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

    /// What to ask about the logits at `position`.
    pub(crate) fn pick(&self, position: usize) -> Pick<'_> {
        match &self.activity {
            Activity::Generating(sampler) => sampler.pick(),
            _ => Pick { target: Some(self.tokens[position + 1]), ..Pick::default() },
        }
    }

    /// The next token, if this sequence is generating; `selection` answers its pick.
    pub(crate) fn draw(&mut self, selection: Selection) -> Result<Option<u32>, Error> {
        let position = self.tokens.len();
        self.sampler().map(|sampler| sampler.draw(selection, position)).transpose()
    }

    /// Adds a token to the output.
    pub(crate) fn append(&mut self, token: u32) {
        self.tokens.push(token);
        if let Activity::Generating(sampler) = &mut self.activity {
            sampler.record(token);
        }
    }
}

//! One sequence: its tokens, how many of them the back end holds, and what it is doing.

mod drafts;
mod prompt_scores;

use std::ops::Range;

use ninfer_program::{LogitsOutput, LogitsRequest, PAGE_TOKENS};

pub use drafts::Drafts;

use self::drafts::Drafting;
use self::prompt_scores::PromptScores;
use crate::cache::{Purpose, Realm, State};
use crate::leg::Leg;
use crate::sampling::Sampler;
use crate::scheduler::Work;
use crate::text::{Key, Text};
use crate::{Error, Event, Prompt, SequenceId, Task};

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
    purpose: Purpose,
}

#[derive(Default)]
pub(crate) struct Sequence {
    /// Whose cached pages it may reuse.
    pub(crate) realm: Realm,
    pub(crate) text: Text,
    /// How many of its tokens the next prompt is expected to share.
    pub(crate) asked: usize,
    /// How many of its tokens an earlier prompt shared, before it went on differently.
    pub(crate) parted: usize,
    /// How many of its tokens are in the pages and the state slot.
    pub(crate) cached: usize,
    pub(crate) pages: Vec<u32>,
    /// `None` before its first prompt, and while it is pre-empted.
    pub(crate) slot: Option<u32>,
    /// How many of the cached tokens are still in the slot's journal.
    pub(crate) accepted: usize,
    pub(crate) drafting: Drafting,
    pub(crate) prompt_scores: PromptScores,
    checkpoints: Vec<Checkpoint>,
    activity: Activity,
}

impl Sequence {
    pub(crate) fn new(realm: Realm) -> Self {
        Self { realm, ..Self::default() }
    }

    /// Takes a non-empty prompt. The sequence must hold no pages.
    pub(crate) fn start(&mut self, prompt: &Prompt<'_>) {
        self.realm.salt = prompt.cache_salt;
        self.text = Text::new(prompt);
        self.prompt_scores = PromptScores::new(prompt);
        self.drafting = Drafting::default();
        self.asked = prompt.checkpoint.unwrap_or(usize::MAX).min(prompt.tokens.len());
        self.checkpoints.clear();
        self.activity = match prompt.task {
            Task::Generate(sampling) => {
                Activity::Generating(Box::new(Sampler::new(sampling, self.text.written())))
            }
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
    pub(crate) fn add_checkpoint(&mut self, at: usize, purpose: Purpose) {
        if (self.cached.max(1)..=self.text.len()).contains(&at) {
            self.checkpoints.push(Checkpoint { at, purpose });
        }
    }

    /// If a snapshot is due now, its purpose.
    pub(crate) fn take_due_checkpoint(&mut self) -> Option<Purpose> {
        let passed = self.checkpoints.extract_if(.., |checkpoint| checkpoint.at <= self.cached);
        let due = passed.filter(|checkpoint| checkpoint.at == self.cached);
        due.map(|checkpoint| checkpoint.purpose).max()
    }

    /// The position of the next logits that it needs, and the end of what it has to run.
    fn task(&self, context: usize) -> Option<(usize, usize)> {
        let length = self.text.len();
        match self.activity {
            Activity::Generating(_) if length < context => Some((self.first_pick(), length)),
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
        &self.text.keys()[..self.first_pick()]
    }

    fn first_pick(&self) -> usize {
        match self.activity {
            Activity::Scoring { first_pick } => first_pick,
            _ => self.prompt_scores.next().unwrap_or(self.text.len() - 1),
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
    pub(crate) fn picks(&self, positions: Range<usize>) -> Vec<LogitsRequest<'_>> {
        let mut picks = Vec::new();
        for position in positions {
            match (&self.activity, self.text.tokens().get(position + 1)) {
                (Activity::Generating(sampler), None) => {
                    picks.extend(sampler.picks(self.drafting.guessed.len()));
                }
                (Activity::Generating(_), Some(&next)) => {
                    picks.push(self.prompt_scores.pick(position, next));
                }
                (_, next) => {
                    picks.push(LogitsRequest { target: next.copied(), ..LogitsRequest::default() })
                }
            }
        }
        picks
    }

    /// Gets ready for [`picks`](Self::picks).
    pub(crate) fn anticipate(&mut self) {
        if let Activity::Generating(sampler) = &mut self.activity {
            sampler.anticipate(&self.drafting.guessed);
        }
    }

    /// Takes the answer to its pick at `position`.
    pub(crate) fn answer(
        &mut self,
        id: SequenceId,
        position: usize,
        selection: LogitsOutput,
    ) -> Result<Option<Event>, Error> {
        match (&mut self.activity, self.text.tokens().get(position + 1)) {
            (Activity::Generating(sampler), None) => {
                let token = sampler.draw(selection, position + 1)?;
                self.append(token);
                Ok(Some(Event::Token(id, token)))
            }
            (Activity::Generating(_), Some(&next)) => {
                self.prompt_scores.record(&selection, next)?;
                Ok(None)
            }
            _ => {
                let log_prob = selection.target_logprob.filter(|log_prob| log_prob.is_finite());
                Ok(Some(Event::Scored(id, log_prob.ok_or(Error::NotFinite)?)))
            }
        }
    }

    /// Adds a token to the output.
    pub(crate) fn append(&mut self, token: u32) {
        self.text.push(token);
        if let Activity::Generating(sampler) = &mut self.activity {
            sampler.record(token);
        }
    }
}

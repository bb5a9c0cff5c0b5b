//! Owns the executor, and the sequences that run on it.

mod drafting;
mod room;
mod steering;
mod step;
mod suspension;

use ninfer_program::{Backend, Capacity, Executor, PAGE_TOKENS, Program};

pub use drafting::Drafter;
pub use room::{Admission, Usage};
pub use step::Outcome;

use self::drafting::Head;
use crate::cache::{Cache, Purpose, Realm};
use crate::sequence::Sequence;
use crate::{Error, LogProbs, Prompt, Task, Tower};

/// Names an open sequence. Using one after it is closed is a bug, and may panic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SequenceId(u64);

/// One result of a step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Event {
    /// A generating sequence gained this token.
    Token(SequenceId, u32),
    /// The log-probability of a scoring sequence's next token.
    Scored(SequenceId, f32),
}

/// A loaded model and the sequences that run on it.
pub struct Engine {
    executor: Box<dyn Executor>,
    capacity: Capacity,
    vocab: usize,
    /// The model is recurrent, and there are slots to spare.
    takes_snapshots: bool,
    /// Oldest first.
    sequences: Vec<(SequenceId, Sequence)>,
    /// Open sequences that hold no place, and that no step looks at.
    suspended: Vec<(SequenceId, Sequence)>,
    cache: Cache,
    /// The id that the next sequence will have.
    next_id: SequenceId,
    shares_prefixes: bool,
    preemptions: u64,
    tower: Option<Tower>,
    head: Option<Head>,
    drafter: Option<Drafter>,
}

impl Engine {
    /// Loads `program` with a capacity from [`Demand::fit`](crate::Demand::fit).
    pub fn load(
        backend: &dyn Backend,
        program: &Program,
        capacity: Capacity,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Self, Error> {
        let recurrent = program.slot_bytes() > 0;
        Ok(Self {
            executor: backend.load(program, &capacity, progress)?,
            capacity,
            vocab: program.vocab().min(program.embedded_tokens()),
            takes_snapshots: recurrent && capacity.slots > capacity.spans,
            sequences: Vec::new(),
            suspended: Vec::new(),
            cache: Cache::new(&capacity, recurrent),
            next_id: SequenceId(0),
            shares_prefixes: false,
            preemptions: 0,
            tower: None,
            head: Head::of(program),
            drafter: None,
        })
    }

    /// From now on, new sequences reuse what each other have run, even after those are closed.
    /// Otherwise each reuses only its own.
    pub fn share_prefixes(&mut self) {
        self.shares_prefixes = true;
    }

    /// Lets prompts hold pictures. The program must take the tower's rows.
    pub fn attach(&mut self, tower: Tower) {
        self.tower = Some(tower);
    }

    /// The number of token ids that can be both fed in and drawn.
    pub fn vocab(&self) -> usize {
        self.vocab
    }

    /// What the engine was loaded with.
    pub fn capacity(&self) -> &Capacity {
        &self.capacity
    }

    /// KV pages that no sequence holds.
    pub fn free_pages(&self) -> usize {
        self.cache.free_pages()
    }

    /// Opens an empty sequence.
    pub fn open(&mut self) -> Result<SequenceId, Error> {
        if self.sequences.len() == self.capacity.spans {
            return Err(Error::Exhausted("sequence"));
        }
        let id = self.next_id;
        self.sequences.push((id, Sequence::new(self.next_realm(0))));
        self.next_id.0 += 1;
        Ok(id)
    }

    /// Gives back a sequence's pages and slot.
    pub fn close(&mut self, id: SequenceId) {
        if let Some(index) = self.suspended.iter().position(|&(suspended, _)| suspended == id) {
            self.suspended.remove(index);
            return;
        }
        let index = self.index(id);
        // A snapshot costs a slot, which is too much for saving less than a page.
        self.vacate(index, PAGE_TOKENS);
        self.sequences.remove(index);
    }

    /// Gives a sequence a new prompt, and returns how many of its tokens were already cached. A
    /// prompt that is refused changes nothing.
    pub fn start(&mut self, id: SequenceId, prompt: &Prompt<'_>) -> Result<usize, Error> {
        if prompt.tokens.is_empty() {
            return Err(Error::EmptyPrompt);
        }
        let context = self.capacity.context;
        let generates = matches!(prompt.task, Task::Generate(_));
        if prompt.tokens.len() + usize::from(generates) > context {
            return Err(Error::PromptTooLong { tokens: prompt.tokens.len(), context });
        }
        self.check_tokens(prompt.tokens)?;
        self.check_pictures(prompt)?;

        let index = self.index(id);
        self.vacate(index, 0);
        self.sequences[index].1.start(prompt);
        self.resume(index)?;
        if let Some(at) = prompt.checkpoint {
            self.add_checkpoint(index, at, Purpose::History)?;
        }
        Ok(self.cached(id))
    }

    /// Says that other conversations are expected to share this many tokens of a sequence's prompt,
    /// as they do a system prompt. A recurrent model then takes a snapshot there.
    pub fn expect_sharing(&mut self, id: SequenceId, tokens: usize) -> Result<(), Error> {
        self.add_checkpoint(self.index(id), tokens, Purpose::Shared)
    }

    /// How many of a sequence's tokens have been run.
    pub fn cached(&self, id: SequenceId) -> usize {
        self.sequences[self.index(id)].1.cached
    }

    /// The log-probabilities that [`Prompt::prompt_log_probs`] asked for and that have come since
    /// the last call, in order. The prompt's first token has none. All have come by the time of the
    /// sequence's first [`Event::Token`].
    pub fn take_prompt_log_probs(&mut self, id: SequenceId) -> Vec<LogProbs> {
        let index = self.index(id);
        self.sequences[index].1.prompt_scores.take()
    }

    /// Adds tokens to a generating sequence's output as if it had chosen them.
    pub fn force(&mut self, id: SequenceId, tokens: &[u32]) -> Result<(), Error> {
        self.check_tokens(tokens)?;
        let index = self.index(id);
        tokens.iter().for_each(|&token| self.sequences[index].1.append(token));
        Ok(())
    }

    /// Ends a sequence's task, and keeps its cache for the next prompt.
    pub fn stop(&mut self, id: SequenceId) {
        let index = self.index(id);
        self.sequences[index].1.stop();
    }

    /// Whether any sequence has work for [`step`](Self::step).
    pub fn is_busy(&self) -> bool {
        self.sequences.iter().any(|(_, sequence)| sequence.is_busy(self.capacity.context))
    }

    /// The realm that the next sequence to be opened would have.
    fn next_realm(&self, salt: u64) -> Realm {
        Realm { owner: (!self.shares_prefixes).then_some(self.next_id), salt }
    }

    fn add_checkpoint(&mut self, index: usize, at: usize, purpose: Purpose) -> Result<(), Error> {
        if self.takes_snapshots {
            let sequence = &mut self.sequences[index].1;
            // Only whole pages can have several users.
            let at = if purpose >= Purpose::Shared { at - at % PAGE_TOKENS } else { at };
            let forked = purpose == Purpose::Shared && at <= sequence.parted;
            sequence.add_checkpoint(at, if forked { Purpose::Fork } else { purpose });
        }
        self.snapshot_if_due(index)
    }

    fn snapshot_if_due(&mut self, index: usize) -> Result<(), Error> {
        let sequence = &mut self.sequences[index].1;
        if let Some(slot) = sequence.slot
            && let Some(purpose) = sequence.take_due_checkpoint()
            && let Some(copy) = self.cache.add_snapshot(
                &sequence.pages,
                sequence.cached,
                sequence.accepted,
                purpose,
            )
        {
            self.transfer()?;
            self.executor.copy_state(slot, copy)?;
        }
        Ok(())
    }

    fn check_tokens(&self, tokens: &[u32]) -> Result<(), Error> {
        match tokens.iter().find(|&&token| token as usize >= self.vocab) {
            Some(&token) => Err(Error::UnknownToken { token, vocab: self.vocab }),
            None => Ok(()),
        }
    }

    fn check_pictures(&self, prompt: &Prompt<'_>) -> Result<(), Error> {
        prompt.check_places()?;
        let runs = prompt.placed.iter().flat_map(|placed| &placed.placeholders);
        let Some(tokens) = runs.map(ExactSizeIterator::len).max() else { return Ok(()) };
        let most = self.tower.as_ref().ok_or(Error::NoTower)?.most_tokens();
        if tokens > most { Err(Error::PictureTooLarge { tokens, most }) } else { Ok(()) }
    }

    fn index(&self, id: SequenceId) -> usize {
        self.sequences.iter().position(|&(open, _)| open == id).expect("the sequence is open")
    }
}

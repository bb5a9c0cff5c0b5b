//! Owns the executor, and turns sequences into steps.

mod room;
mod steering;

use ninfer_program::{Backend, Capacity, Executor, PAGE_TOKENS, Pick, Program, Selection, Span};

pub use room::{Admission, Usage};

use crate::cache::Cache;
use crate::scheduler::{Grant, schedule};
use crate::sequence::Sequence;
use crate::{Error, Prompt, Task};

/// Names an open sequence. Using one after it is closed is a bug, and may panic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SequenceId(u32);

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
    cache: Cache,
    /// The realm of the sequence that was opened last.
    realm: u64,
    shares_prefixes: bool,
    preemptions: u64,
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
            cache: Cache::new(&capacity, recurrent),
            realm: 0,
            shares_prefixes: false,
            preemptions: 0,
        })
    }

    /// From now on, new sequences reuse what each other have run, even after those are closed.
    /// Otherwise each reuses only its own.
    pub fn share_prefixes(&mut self) {
        self.shares_prefixes = true;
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
        let mut ids = (0..self.capacity.spans as u32).map(SequenceId);
        let unused = ids.find(|id| self.sequences.iter().all(|(open, _)| open != id));
        let id = unused.ok_or(Error::Exhausted("sequence"))?;
        self.realm += u64::from(!self.shares_prefixes);
        self.sequences.push((id, Sequence::new(self.realm)));
        Ok(id)
    }

    /// Gives back a sequence's pages and slot.
    pub fn close(&mut self, id: SequenceId) {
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

        let index = self.index(id);
        self.vacate(index, 0);
        self.sequences[index].1.start(prompt);
        self.resume(index)?;
        if let Some(at) = prompt.checkpoint {
            self.add_checkpoint(index, at, false)?;
        }
        Ok(self.cached(id))
    }

    /// Says that other conversations are expected to share this many tokens of a sequence's prompt,
    /// as they do a system prompt. A recurrent model then takes a snapshot there.
    pub fn expect_sharing(&mut self, id: SequenceId, tokens: usize) -> Result<(), Error> {
        self.add_checkpoint(self.index(id), tokens, true)
    }

    /// How many of a sequence's tokens have been run.
    pub fn cached(&self, id: SequenceId) -> usize {
        self.sequences[self.index(id)].1.cached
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

    /// Runs one batch: a token for each decoding sequence, and as much of the waiting prompts as
    /// fits beside them. A step that only prefills has no events. When pages run out, the youngest
    /// sequences give theirs up, and go on when there is room. After an error, close the sequences
    /// that were running.
    pub fn step(&mut self) -> Result<Vec<Event>, Error> {
        let grants = self.plan()?;
        if grants.is_empty() {
            return Ok(Vec::new());
        }
        let mut selections = self.run(&grants)?.into_iter();
        // Every slot has moved on, so this must be noted before anything can fail.
        for grant in &grants {
            let Sequence { tokens, asked, cached, pages, .. } = &mut self.sequences[grant.index].1;
            self.cache.record(pages, *cached, &tokens[*cached..][..grant.tokens], *asked);
            *cached += grant.tokens;
        }

        let mut events = Vec::new();
        for grant in &grants {
            self.snapshot_if_due(grant.index)?;
            let (id, sequence) = &mut self.sequences[grant.index];
            for selection in selections.by_ref().take(grant.picks) {
                events.push(answer(*id, sequence, selection)?);
            }
        }
        Ok(events)
    }

    /// The spans of the next step, with their pages reserved.
    fn plan(&mut self) -> Result<Vec<Grant>, Error> {
        self.resume_paused()?;
        loop {
            let context = self.capacity.context;
            let work: Vec<_> = self.sequences.iter().map(|(_, seq)| seq.work(context)).collect();
            let grants = schedule(&work, &self.capacity);
            if self.reserve_pages(&grants) {
                return Ok(grants);
            }
            self.preempt()?;
        }
    }

    fn run(&mut self, grants: &[Grant]) -> Result<Vec<Selection>, Error> {
        let picks = grants.iter().flat_map(|grant| {
            let sequence = &self.sequences[grant.index].1;
            let end = sequence.cached + grant.tokens;
            (end - grant.picks..end).map(|position| sequence.pick(position))
        });
        let picks: Vec<Pick<'_>> = picks.collect();
        let mut picks = picks.as_slice();
        let spans = grants.iter().map(|grant| {
            let sequence = &self.sequences[grant.index].1;
            let (start, end) = (sequence.cached, sequence.cached + grant.tokens);
            Span {
                tokens: &sequence.tokens[start..end],
                start,
                pages: &sequence.pages[..end.div_ceil(PAGE_TOKENS)],
                slot: sequence.slot.expect("only a sequence with a slot has work"),
                coordinates: None,
                picks: picks.split_off(..grant.picks).unwrap_or_default(),
            }
        });
        Ok(self.executor.run(&spans.collect::<Vec<_>>())?)
    }

    fn add_checkpoint(&mut self, index: usize, at: usize, shared: bool) -> Result<(), Error> {
        if self.takes_snapshots {
            // Only whole pages can have several users.
            let at = if shared { at - at % PAGE_TOKENS } else { at };
            self.sequences[index].1.add_checkpoint(at, shared);
        }
        self.snapshot_if_due(index)
    }

    fn snapshot_if_due(&mut self, index: usize) -> Result<(), Error> {
        let sequence = &mut self.sequences[index].1;
        if let Some(slot) = sequence.slot
            && let Some(shared) = sequence.take_due_checkpoint()
            && let Some(copy) = self.cache.add_snapshot(&sequence.pages, sequence.cached, shared)
        {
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

    fn index(&self, id: SequenceId) -> usize {
        self.sequences.iter().position(|&(open, _)| open == id).expect("the sequence is open")
    }
}

fn answer(id: SequenceId, sequence: &mut Sequence, selection: Selection) -> Result<Event, Error> {
    let log_prob = selection.target_log_prob;
    if let Some(token) = sequence.draw(selection)? {
        sequence.append(token);
        return Ok(Event::Token(id, token));
    }
    let log_prob = log_prob.filter(|log_prob| log_prob.is_finite());
    Ok(Event::Scored(id, log_prob.ok_or(Error::NotFinite)?))
}

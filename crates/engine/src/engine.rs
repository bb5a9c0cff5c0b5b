//! Owns the executor and the page and slot numbers, and turns sequences into steps.

use ninfer_program::{Backend, Capacity, Executor, PAGE_TOKENS, Pick, Program, Selection, Span};

use crate::scheduler::{Grant, schedule};
use crate::sequence::{Rewind, Sequence};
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
    rewind: Rewind,
    /// Oldest first. An id is the sequence's state slot; its snapshot is `capacity.spans` further.
    sequences: Vec<(SequenceId, Sequence)>,
    free_pages: Vec<u32>,
}

impl Engine {
    /// Loads `program` with a capacity from [`Demand::fit`](crate::Demand::fit).
    pub fn load(
        backend: &dyn Backend,
        program: &Program,
        capacity: Capacity,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Self, Error> {
        let rewind = match program.slot_bytes() {
            0 => Rewind::Anywhere,
            _ if capacity.slots >= 2 * capacity.spans => Rewind::ToSnapshot,
            _ => Rewind::ToStart,
        };
        Ok(Self {
            executor: backend.load(program, &capacity, progress)?,
            capacity,
            vocab: program.vocab().min(program.embedded_tokens()),
            rewind,
            sequences: Vec::new(),
            free_pages: (0..capacity.pages as u32).rev().collect(),
        })
    }

    /// What the engine was loaded with.
    pub fn capacity(&self) -> &Capacity {
        &self.capacity
    }

    /// KV pages that no sequence holds.
    pub fn free_pages(&self) -> usize {
        self.free_pages.len()
    }

    /// Opens an empty sequence.
    pub fn open(&mut self) -> Result<SequenceId, Error> {
        let mut ids = (0..self.capacity.spans as u32).map(SequenceId);
        let unused = ids.find(|id| self.sequences.iter().all(|(open, _)| open != id));
        let id = unused.ok_or(Error::Exhausted("sequence"))?;
        self.sequences.push((id, Sequence::default()));
        Ok(id)
    }

    /// Gives back a sequence's pages and slot.
    pub fn close(&mut self, id: SequenceId) {
        let (_, sequence) = self.sequences.remove(self.index(id));
        self.free_pages.extend(sequence.pages.iter().rev());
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
        if self.sequences[index].1.start(prompt, self.rewind) {
            self.executor.copy_state(self.snapshot_slot(id), id.0)?;
        }
        self.snapshot_if_due(index)?;
        Ok(self.sequences[index].1.cached)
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
        self.sequences.iter().any(|(_, sequence)| sequence.work(self.capacity.context).tokens > 0)
    }

    /// Runs one batch: a token for each decoding sequence, and as much of the waiting prompts as
    /// fits beside them. A step that only prefills has no events. After an error, close the
    /// sequences that were running.
    pub fn step(&mut self) -> Result<Vec<Event>, Error> {
        let context = self.capacity.context;
        let work: Vec<_> = self.sequences.iter().map(|(_, seq)| seq.work(context)).collect();
        let grants = schedule(&work, &self.capacity);
        if grants.is_empty() {
            return Ok(Vec::new());
        }
        grants.iter().try_for_each(|grant| self.reserve_pages(grant))?;
        let mut selections = self.run(&grants)?.into_iter();

        let mut events = Vec::new();
        for grant in &grants {
            self.sequences[grant.index].1.cached += grant.tokens;
            self.snapshot_if_due(grant.index)?;
            let (id, sequence) = &mut self.sequences[grant.index];
            for selection in selections.by_ref().take(grant.picks) {
                events.push(answer(*id, sequence, selection)?);
            }
        }
        Ok(events)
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
            let (id, sequence) = &self.sequences[grant.index];
            let (start, end) = (sequence.cached, sequence.cached + grant.tokens);
            Span {
                tokens: &sequence.tokens[start..end],
                start,
                pages: &sequence.pages[..end.div_ceil(PAGE_TOKENS)],
                slot: id.0,
                coordinates: None,
                picks: picks.split_off(..grant.picks).unwrap_or_default(),
            }
        });
        Ok(self.executor.run(&spans.collect::<Vec<_>>())?)
    }

    fn reserve_pages(&mut self, grant: &Grant) -> Result<(), Error> {
        let sequence = &mut self.sequences[grant.index].1;
        while sequence.pages.len() * PAGE_TOKENS < sequence.cached + grant.tokens {
            sequence.pages.push(self.free_pages.pop().ok_or(Error::Exhausted("KV page"))?);
        }
        Ok(())
    }

    fn snapshot_if_due(&mut self, index: usize) -> Result<(), Error> {
        let id = self.sequences[index].0;
        if self.sequences[index].1.take_due_snapshot() {
            self.executor.copy_state(id.0, self.snapshot_slot(id))?;
        }
        Ok(())
    }

    fn snapshot_slot(&self, id: SequenceId) -> u32 {
        id.0 + self.capacity.spans as u32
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

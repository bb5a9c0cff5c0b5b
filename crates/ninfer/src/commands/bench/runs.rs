//! A fixed batch, whose sequences all prefill or all decode.

use std::time::{Duration, Instant};

use anyhow::Result;
use ninfer_engine::{Drafts, Engine, Event, Prompt, Sampling, SequenceId, Task};
use ninfer_program::limits;

use crate::speed::Timed;

const WARM_UP_STEPS: usize = 8;
/// Tokens of a repeating text, after which the n-gram drafter makes all the guesses it may.
pub(super) const LEAD_IN: usize = 2 * limits::DRAFTS + 4;
/// Added to a logit, it leaves no other token a chance.
const CERTAIN: f32 = 1e4;

/// Sequences that each go back to their first `depth` tokens for every run.
pub(super) struct Runs<'a> {
    engine: &'a mut Engine,
    sequences: Vec<(SequenceId, Vec<u32>)>,
    pub(super) depth: usize,
    sampling: Sampling,
    random: fastrand::Rng,
}

/// Decoding steps that verified drafts.
#[derive(Default)]
pub(super) struct Drafted {
    pub(super) steps: u32,
    pub(super) time: Duration,
    pub(super) drafts: usize,
}

impl<'a> Runs<'a> {
    pub(super) fn new(engine: &'a mut Engine, batch: usize, sampling: Sampling) -> Result<Self> {
        let sequences = (0..batch).map(|_| Ok((engine.open()?, Vec::new())));
        let sequences = sequences.collect::<Result<_>>()?;
        Ok(Self { engine, sequences, depth: 0, sampling, random: fastrand::Rng::with_seed(0) })
    }

    /// Times runs of `prompt` tokens in and `output` tokens out. The warm-up before them also
    /// fills the sequences to their depth.
    pub(super) fn measure(&mut self, repeat: usize, prompt: usize, output: usize) -> Result<Timed> {
        let mut total = Timed::default();
        if prompt > 0 && output > 0 {
            self.run(prompt, output.min(WARM_UP_STEPS))?;
            for _ in 0..repeat {
                total += self.run(prompt, output)?;
            }
        }
        Ok(total)
    }

    /// Times the steps in which the first sequence gains `output` tokens. With `repeating`, the
    /// model is made to say one token over and over, so that n-grams always guess, and guess right.
    pub(super) fn drafted(
        &mut self,
        repeat: usize,
        output: usize,
        repeating: bool,
    ) -> Result<Drafted> {
        let mut total = Drafted::default();
        for _ in 0..repeat {
            self.start(1)?;
            for (&(id, _), token) in self.sequences.iter().zip(0..).filter(|_| repeating) {
                self.engine.bias(id, &[(token % self.engine.vocab() as u32, CERTAIN)])?;
            }
            self.advance(LEAD_IN, &mut Drafted::default())?;
            self.advance(output, &mut total)?;
        }
        self.sequences.iter().for_each(|&(id, _)| self.engine.stop(id));
        Ok(total)
    }

    fn advance(&mut self, tokens: usize, total: &mut Drafted) -> Result<()> {
        let first = self.sequences[0].0;
        let end = self.engine.cached(first).max(self.depth) + tokens;
        let (mut before, started) = (self.tally(), Instant::now());
        while self.engine.cached(first) < end {
            self.engine.step()?;
            let now = self.tally();
            // A call that hands out accepted drafts runs nothing.
            total.steps += u32::from(now.accepted == before.accepted);
            total.drafts += now.drafted - before.drafted;
            before = now;
        }
        total.time += started.elapsed();
        Ok(())
    }

    fn tally(&self) -> Drafts {
        let each = self.sequences.iter().map(|&(id, _)| self.engine.drafts(id));
        each.fold(Drafts::default(), |sum, one| Drafts {
            drafted: sum.drafted + one.drafted,
            accepted: sum.accepted + one.accepted,
        })
    }

    /// Gives each sequence `prompt` new tokens after its depth, and counts those that must be run.
    fn start(&mut self, prompt: usize) -> Result<usize> {
        let (mut tokens, vocab) = (0, self.engine.vocab() as u32);
        for (id, text) in &mut self.sequences {
            text.truncate(self.depth);
            text.resize_with(self.depth + prompt, || self.random.u32(..vocab));
            let mut prompt = Prompt::new(text, Task::Generate(self.sampling));
            prompt.checkpoint = (self.depth > 0).then_some(self.depth);
            tokens += text.len() - self.engine.start(*id, &prompt)?;
        }
        Ok(tokens)
    }

    /// Counts the tokens that really pass through the model.
    fn run(&mut self, prompt: usize, output: usize) -> Result<Timed> {
        let tokens = self.start(prompt)? + self.sequences.len() * (output - 1);
        let mut left: Vec<_> = self.sequences.iter().map(|&(id, _)| (id, output)).collect();
        let started = Instant::now();
        while self.engine.is_busy() {
            for event in self.engine.step()? {
                let Event::Token(id, _) = event else { continue };
                let (_, left) = left.iter_mut().find(|(open, _)| *open == id).expect("it is ours");
                *left -= 1;
                if *left == 0 {
                    self.engine.stop(id);
                }
            }
        }
        Ok(Timed { tokens, time: started.elapsed() })
    }
}

impl Drop for Runs<'_> {
    fn drop(&mut self) {
        self.sequences.iter().for_each(|&(id, _)| self.engine.close(id));
    }
}

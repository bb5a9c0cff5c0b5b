//! A fixed batch, whose sequences all prefill or all decode.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ninfer_engine::{
    DraftStats, Engine, SamplingParams, SequenceEvent, SequenceId, SequenceRequest, Task,
};
use ninfer_generation::random;
use ninfer_program::{ExpertCacheStats, limits};

use crate::speed::TimedTokens;

const WARM_UP_STEPS: usize = 8;
/// Tokens of a repeating text, after which the n-gram drafter proposes all that it may.
pub(super) const LEAD_IN: usize = 2 * limits::DRAFTS + 4;
/// Added to a logit, it leaves no other token a chance.
const CERTAIN: f32 = 1e4;

/// Conversations that each go back to their first `depth` tokens for every run.
pub(super) struct BatchRunner<'a> {
    engine: &'a mut Engine,
    texts: Vec<RandomText>,
    pub(super) depth: usize,
    sampling: SamplingParams,
    rng: fastrand::Rng,
}

struct RandomText {
    tokens: Vec<u32>,
    /// Lets it reuse the cached prefix of its own earlier runs, and no other text's.
    cache_salt: u128,
}

/// The sequences of one run.
struct StartedBatch {
    ids: Vec<SequenceId>,
    /// The tokens of their prompts that did not come from the cache.
    uncached_tokens: usize,
}

/// Decoding steps that verified draft tokens.
#[derive(Default)]
pub(super) struct SpeculativeSteps {
    pub(super) steps: u32,
    pub(super) time: Duration,
    pub(super) drafts: usize,
}

/// The expert cache's counts so far: zero, if there is none.
pub(super) fn cache_stats(engine: &Engine) -> ExpertCacheStats {
    engine.stats().expert_cache.unwrap_or_default()
}

/// Has a sequence read a random token in place of the one that it has drawn. A model that reads its
/// own draws soon repeats itself, which keeps to a few experts and flatters their cache.
pub(super) fn feed_random(
    engine: &mut Engine,
    id: SequenceId,
    rng: &mut fastrand::Rng,
) -> Result<()> {
    let token = rng.u32(..engine.vocab() as u32);
    Ok(engine.replace_drawn(id, token)?)
}

impl<'a> BatchRunner<'a> {
    pub(super) fn new(engine: &'a mut Engine, batch: usize, sampling: SamplingParams) -> Self {
        let text =
            |_| RandomText { tokens: Vec::new(), cache_salt: u128::from_le_bytes(random::bytes()) };
        let texts = (0..batch).map(text).collect();
        Self { engine, texts, depth: 0, sampling, rng: fastrand::Rng::with_seed(0) }
    }

    /// The rate of runs of `prompt` tokens in and `output` tokens out, and how they used the expert
    /// cache. The warm-up before them also fills the sequences to their depth.
    pub(super) fn measure(
        &mut self,
        repeat: usize,
        prompt: usize,
        output: usize,
    ) -> Result<(Option<f64>, ExpertCacheStats)> {
        if prompt == 0 || output == 0 {
            return Ok(Default::default());
        }
        self.run(prompt, output.min(WARM_UP_STEPS))?;
        let before = cache_stats(self.engine);
        let mut total = TimedTokens::default();
        for _ in 0..repeat {
            total += self.run(prompt, output)?;
        }
        Ok((total.rate(), cache_stats(self.engine) - before))
    }

    /// Times the steps in which the first sequence gains `output` tokens. With `repeating`, the
    /// model is made to say one token over and over, so that n-grams always propose, and are right.
    pub(super) fn measure_speculation(
        &mut self,
        repeat: usize,
        output: usize,
        repeating: bool,
    ) -> Result<SpeculativeSteps> {
        let mut total = SpeculativeSteps::default();
        for _ in 0..repeat {
            let ids = self.start(1, repeating)?.ids;
            let mut stats = HashMap::new();
            self.advance(ids[0], LEAD_IN, &mut stats, &mut SpeculativeSteps::default())?;
            self.advance(ids[0], output, &mut stats, &mut total)?;
            for id in ids {
                self.engine.finish(id);
            }
        }
        Ok(total)
    }

    /// Steps until `first` has gained `tokens`. `stats` has each sequence's figures so far.
    fn advance(
        &mut self,
        first: SequenceId,
        tokens: usize,
        stats: &mut HashMap<SequenceId, DraftStats>,
        total: &mut SpeculativeSteps,
    ) -> Result<()> {
        let end = self.engine.computed_tokens(first).max(self.depth) + tokens;
        let started = Instant::now();
        while self.engine.computed_tokens(first) < end {
            let mut has_accepted = false;
            for event in self.engine.step()? {
                let SequenceEvent::Token(id, _) = event else { continue };
                let now = self.engine.draft_stats(id);
                let before = stats.insert(id, now).unwrap_or_default();
                has_accepted |= now.accepted > before.accepted;
                total.drafts += now.drafted - before.drafted;
            }
            // A step that hands out an accepted draft token does not use the device, so it is
            // not counted.
            if !has_accepted {
                total.steps += 1;
            }
        }
        total.time += started.elapsed();
        Ok(())
    }

    /// Starts each text with `prompt` new tokens after its depth.
    fn start(&mut self, prompt: usize, repeating: bool) -> Result<StartedBatch> {
        let vocab = self.engine.vocab() as u32;
        let mut ids = Vec::new();
        for (index, text) in (0..).zip(&mut self.texts) {
            text.tokens.truncate(self.depth);
            text.tokens.resize_with(self.depth + prompt, || self.rng.u32(..vocab));
            ids.push(self.engine.add(SequenceRequest {
                logit_bias: repeating.then_some((index % vocab, CERTAIN)).into_iter().collect(),
                cache_salt: Some(text.cache_salt),
                history_tokens: (self.depth > 0).then_some(self.depth),
                is_sole_conversation: true,
                ..SequenceRequest::new(text.tokens.clone(), Task::Generate(self.sampling))
            })?);
        }
        let started = self.engine.admit()?.started;
        ensure!(started.len() == ids.len(), "the engine has no room for the whole batch");
        let uncached = started.iter().map(|sequence| self.depth + prompt - sequence.cached_tokens);
        Ok(StartedBatch { ids, uncached_tokens: uncached.sum() })
    }

    /// Times one run, and counts the tokens that it computes rather than takes from the cache.
    fn run(&mut self, prompt: usize, output: usize) -> Result<TimedTokens> {
        let StartedBatch { ids, uncached_tokens } = self.start(prompt, false)?;
        let mut left: HashMap<_, _> = ids.iter().map(|&id| (id, output)).collect();
        let started = Instant::now();
        while self.engine.is_busy() {
            for event in self.engine.step()? {
                let SequenceEvent::Token(id, _) = event else { continue };
                let left = left.get_mut(&id).expect("only this run's sequences are in the engine");
                *left -= 1;
                if *left == 0 {
                    self.engine.finish(id);
                } else {
                    feed_random(self.engine, id, &mut self.rng)?;
                }
            }
        }
        Ok(TimedTokens {
            tokens: uncached_tokens + ids.len() * (output - 1),
            time: started.elapsed(),
        })
    }
}

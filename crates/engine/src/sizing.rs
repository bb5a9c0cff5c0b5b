//! Fits a workload to the memory that is free, before any weight is read.

use ninfer_program::{Backend, Capacity, KvDtype, PAGE_TOKENS, Program};

use crate::Error;

/// Left to other programs when the context is chosen automatically.
const HEADROOM_BYTES: u64 = 1 << 30;
/// Steps shrink to this many tokens before a workload is refused.
const LEAST_STEP_TOKENS: usize = 128;
/// Rows of logits in a scoring step. Each is as wide as the vocabulary.
const SCORING_PICKS: usize = 256;

/// The most tokens in one sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Context {
    /// This many, or fail.
    Exactly(usize),
    /// As many as fit.
    Largest {
        /// Fail if fewer fit.
        least: usize,
        /// Take no more.
        most: usize,
    },
}

/// What an engine will be asked to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Demand {
    /// The most tokens in one sequence.
    pub context: Context,
    /// Sequences open at once. The KV pool gives each a whole context.
    pub sequences: usize,
    /// Whether prompts have checkpoints.
    pub snapshots: bool,
    /// Whether prompts are scored.
    pub scoring: bool,
    /// Tokens in a step, if not the back end's choice.
    pub step_tokens: Option<usize>,
    /// How keys and values are stored.
    pub kv: KvDtype,
}

impl Demand {
    /// One generating sequence.
    pub fn new(context: Context) -> Self {
        let kv = KvDtype::default();
        Self { context, sequences: 1, snapshots: false, scoring: false, step_tokens: None, kv }
    }

    /// The capacity to load `program` with, or how far the free memory falls short.
    pub fn fit(&self, backend: &dyn Backend, program: &Program) -> Result<Capacity, Error> {
        let (least, most) = match self.context {
            Context::Exactly(context) => (context, context),
            Context::Largest { least, most } => (least, most),
        };
        let free = backend.free_memory()?;
        let mut step = self.step_tokens.unwrap_or(backend.preferred_step_tokens());
        let bytes = |context, step| backend.footprint(program, &self.capacity(context, step));
        while self.step_tokens.is_none() && step > LEAST_STEP_TOKENS && bytes(least, step) > free {
            step /= 2;
        }

        let needed = bytes(least, step);
        if needed > free {
            let fits = |context| bytes(context, step) <= free;
            return Err(Error::TooLittleMemory {
                device: backend.description(),
                context: least,
                needed,
                weights: program.weight_bytes(),
                free,
                largest: fits(PAGE_TOKENS).then(|| largest(PAGE_TOKENS, least, fits)),
            });
        }
        let budget = free - HEADROOM_BYTES.min((free - needed) / 2);
        Ok(self.capacity(largest(least, most, |context| bytes(context, step) <= budget), step))
    }

    fn capacity(&self, context: usize, step_tokens: usize) -> Capacity {
        let sequences = self.sequences.max(1);
        let tokens = step_tokens.min(context.saturating_mul(sequences)).max(sequences);
        Capacity {
            tokens,
            spans: sequences,
            picks: if self.scoring { SCORING_PICKS.min(tokens).max(sequences) } else { sequences },
            context,
            pages: context.div_ceil(PAGE_TOKENS).saturating_mul(sequences),
            slots: if self.snapshots { 2 * sequences } else { sequences },
            kv: self.kv,
        }
    }
}

/// The largest context up to `most` that fits, given that `least` does.
fn largest(mut least: usize, mut most: usize, fits: impl Fn(usize) -> bool) -> usize {
    if fits(most) {
        return most.max(least);
    }
    while least < most {
        let middle = least + (most - least).div_ceil(2);
        if fits(middle) { least = middle } else { most = middle - 1 }
    }
    least
}

//! A back end that keeps token ids in its pages and a hash in each slot.

use std::hash::{DefaultHasher, Hash, Hasher};

use ninfer_program::{
    Backend, Builder, Candidate, Capacity, DeltaNet, Error, Executor, HeadOrder, Op, PAGE_TOKENS,
    Program, RmsNorm, Rows, Selection, Span, StepRules,
};
use ninfer_weights::Matrix;

pub(crate) const VOCAB: usize = 4;

/// A program that is only looked at for its vocabulary and whether it is recurrent.
pub(crate) fn program(recurrent: bool) -> Program {
    let mut builder = Builder::default();
    let input = builder.embed(Matrix::from_values(VOCAB, vec![0.0; VOCAB * VOCAB]));
    if recurrent {
        let (part, output) = (input.columns(0), builder.buffer(Rows::Tokens, 1));
        builder.push(Op::DeltaNet(DeltaNet {
            qkv: part,
            z: part,
            a: part,
            b: part,
            key_heads: 1,
            value_heads: 1,
            key_dim: 1,
            value_dim: 1,
            head_order: HeadOrder::Grouped,
            convolution: vec![1.0; 3].into(),
            decay: vec![-1.0].into(),
            dt_bias: vec![0.0].into(),
            norm: RmsNorm { weight: vec![1.0].into(), epsilon: 1e-6 },
            output,
        }));
    }
    let logits = builder.gather(input);
    builder.finish(logits, VOCAB).unwrap()
}

fn fold(state: u64, token: u32) -> u64 {
    let mut hasher = DefaultHasher::new();
    (state, token).hash(&mut hasher);
    hasher.finish()
}

fn hash(tokens: impl IntoIterator<Item = u32>) -> u64 {
    tokens.into_iter().fold(0, fold)
}

/// The token that follows `tokens`.
pub(crate) fn next_token(tokens: &[u32]) -> u32 {
    (hash(tokens.iter().copied()) % VOCAB as u64) as u32
}

/// The log-probability of the last of `tokens`.
pub(crate) fn log_prob(tokens: &[u32]) -> f32 {
    -((hash(tokens.iter().copied()) % 1_000_000) as f32)
}

/// Weights take a mebibyte, and so do each page and every 128 tokens of a step.
pub(crate) struct Hashing {
    pub(crate) free_mib: u64,
}

struct Caches {
    rules: StepRules,
    pages: Vec<[u32; PAGE_TOKENS]>,
    states: Option<Vec<u64>>,
}

impl Backend for Hashing {
    fn description(&self) -> String {
        "the test device".into()
    }

    fn free_memory(&self) -> Result<u64, Error> {
        Ok(self.free_mib << 20)
    }

    fn footprint(&self, _: &Program, capacity: &Capacity) -> u64 {
        ((1 + capacity.pages + capacity.tokens / 128) as u64) << 20
    }

    fn preferred_step_tokens(&self) -> usize {
        1024
    }

    fn load(
        &self,
        program: &Program,
        capacity: &Capacity,
        _: &(dyn Fn(u64) + Sync),
    ) -> Result<Box<dyn Executor>, Error> {
        Ok(Box::new(Caches {
            rules: StepRules::new(program, capacity),
            pages: vec![[u32::MAX; PAGE_TOKENS]; capacity.pages],
            states: (program.slot_bytes() > 0).then(|| vec![1; capacity.slots]),
        }))
    }
}

impl Executor for Caches {
    fn run(&mut self, spans: &[Span<'_>]) -> Result<Vec<Selection>, Error> {
        self.rules.check(spans)?;
        let mut selections = Vec::new();
        for span in spans {
            let page = |position: usize| span.pages[position / PAGE_TOKENS] as usize;
            for (position, &token) in (span.start..).zip(span.tokens) {
                self.pages[page(position)][position % PAGE_TOKENS] = token;
            }
            let seen: Vec<u32> =
                (0..span.end()).map(|p| self.pages[page(p)][p % PAGE_TOKENS]).collect();
            if let Some(states) = &mut self.states {
                let state = &mut states[span.slot as usize];
                *state = span
                    .tokens
                    .iter()
                    .copied()
                    .fold(if span.start == 0 { 0 } else { *state }, fold);
                assert_eq!(*state, hash(seen.iter().copied()), "the state and the pages disagree");
            }
            for (length, pick) in (span.end() - span.picks.len() + 1..).zip(span.picks) {
                let seen = &seen[..length];
                selections.push(Selection {
                    candidates: vec![Candidate { token: next_token(seen), logit: 0.0 }],
                    target_log_prob: pick
                        .target
                        .map(|target| log_prob(&[seen, &[target]].concat())),
                    logits: Vec::new(),
                });
            }
        }
        Ok(selections)
    }

    fn copy_state(&mut self, from: u32, to: u32) -> Result<(), Error> {
        let states = self.states.as_mut().expect("only recurrent models take snapshots");
        states[to as usize] = states[from as usize];
        Ok(())
    }
}

//! How fast a back end reads a prompt and writes a reply, on a made-up model.

use std::time::Duration;

use ninfer_program::{
    Backend, Builder, Capacity, Epilogue, Error, KvDtype, LogitsRequest, PAGE_TOKENS, Program,
    RmsNorm, Span,
};
use ninfer_weights::{Format, Matrix};
use serde::{Deserialize, Serialize};

/// Enough rows for every back end's large tiles.
const PROMPT_TOKENS: usize = 128;
/// A turn is taken to read this many tokens for each that it writes: more than in a chat, and fewer
/// than for an agent.
const READ_PER_WRITTEN: f64 = 4.0;
/// A step is repeated for this long, so that the device's clocks have risen.
const REPEAT_FOR: Duration = Duration::from_millis(400);

const CAPACITY: Capacity = Capacity {
    tokens: PROMPT_TOKENS,
    spans: 1,
    logit_rows: 1,
    context: PROMPT_TOKENS,
    pages: PROMPT_TOKENS / PAGE_TOKENS,
    window_pages: 0,
    slots: 1,
    drafts: 0,
    kv: KvDtype::Bf16,
};

/// Gives the time since some fixed moment.
pub(super) type Clock<'a> = &'a dyn Fn() -> Duration;

/// Seconds for each token.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Timing {
    pub(super) prefill: f64,
    pub(super) decode: f64,
}

impl Timing {
    /// The seconds of a typical turn, for each token of its reply.
    pub(super) fn turn(self) -> f64 {
        READ_PER_WRITTEN * self.prefill + self.decode
    }
}

/// MLPs in the format of most downloads. They are where a real model spends most of its time.
pub(super) struct TimedModel(Program);

impl TimedModel {
    /// Four MLPs of a 7B model. Their 290 MiB fit no desktop's cache, and they take so few launches
    /// that decoding is bound by memory.
    pub(super) fn realistic() -> Self {
        Self::new(4096, 11_008, 4)
    }

    pub(super) fn new(width: usize, inner: usize, layers: usize) -> Self {
        let mut seed = 0;
        let mut matrix = |rows, cols| {
            seed += 1;
            Matrix::random(Format::Q4K, rows, cols, seed, (cols as f32).sqrt().recip())
        };
        let mut builder = Builder::default();
        let residual = builder.embed(Matrix::random(Format::Bf16, PROMPT_TOKENS, width, 0, 1.0));
        for _ in 0..layers {
            let norm = RmsNorm { weight: vec![1.0; width].into(), epsilon: 1e-6 };
            let gate_and_up = vec![matrix(inner, width), matrix(inner, width)];
            let hidden = builder.project(residual, Some(norm), gate_and_up, Epilogue::SwiGlu);
            builder.project_onto(hidden, matrix(width, inner), residual);
        }
        let logits = builder.gather(residual);
        Self(builder.finish(logits, width).expect("the shapes agree"))
    }

    pub(super) fn footprint(&self, backend: &dyn Backend) -> u64 {
        backend.footprint(&self.0, &CAPACITY)
    }

    pub(super) fn time(&self, backend: &dyn Backend, now: Clock<'_>) -> Result<Timing, Error> {
        let mut executor = backend.load(&self.0, &CAPACITY, &|_| ())?;
        let prompt: Vec<u32> = (0..PROMPT_TOKENS as u32).collect();
        let pages: Vec<u32> = (0..CAPACITY.pages as u32).collect();
        let request = [LogitsRequest { top_k: 1, ..LogitsRequest::default() }];
        let mut per_token = |tokens: &[u32]| {
            let span =
                Span { tokens, block_table: &pages, logit_rows: &request, ..Span::default() };
            let step = [span];
            // A driver may compile a kernel only when it is first used.
            executor.run(&step)?;
            // Other programs only ever add time, so the quickest run is the truest.
            let (began, mut quickest) = (now(), Duration::MAX);
            while quickest == Duration::MAX || now() - began < REPEAT_FOR {
                let start = now();
                executor.run(&step)?;
                quickest = quickest.min(now() - start);
            }
            Ok::<_, Error>(quickest.as_secs_f64() / tokens.len() as f64)
        };
        Ok(Timing { prefill: per_token(&prompt)?, decode: per_token(&prompt[..1])? })
    }
}

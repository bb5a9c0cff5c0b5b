//! Times prefill, decode and the verifying of drafts, straight on the executor.

use std::time::Instant;

use anyhow::{Context, Result};
use ninfer_cuda::Cuda;
use ninfer_program::{Backend, Capacity, Executor, LogitsRequest, PAGE_TOKENS, Span};

use crate::programs;

const DECODE_STEPS: usize = 32;
const WARM_STEPS: usize = 3;

struct Work<'a> {
    name: &'a str,
    /// Zero for decode.
    prefill: usize,
    sequences: usize,
    /// In each span of a decode step. The next step accepts them all.
    drafts: usize,
    depth: usize,
    profile: bool,
}

impl<'a> Work<'a> {
    fn parse(name: &'a str) -> Option<Self> {
        let sizes = name.trim_end_matches('+');
        let (size, depth) = sizes.split_once('@').unwrap_or((sizes, "0"));
        let (size, drafts) = size.split_once('x').unwrap_or((size, "0"));
        let (prefill, sequences) = match size.split_at_checked(1)? {
            ("p", tokens) => (tokens.parse().ok()?, 1),
            ("d", sequences) => (0, sequences.parse().ok()?),
            _ => return None,
        };
        let (drafts, depth) = (drafts.parse().ok()?, depth.parse().ok()?);
        Some(Self { name, prefill, sequences, drafts, depth, profile: sizes != name })
    }

    fn pages(&self) -> usize {
        let decoded = (DECODE_STEPS + 2 * WARM_STEPS) * (1 + self.drafts);
        (1 + self.depth + self.prefill + decoded).div_ceil(PAGE_TOKENS)
    }
}

pub(crate) fn run(cuda: &Cuda, model: &str, work: &[&str]) -> Result<()> {
    let parse = |name| Work::parse(name).with_context(|| format!("{name} is no kind of work"));
    let work = work.iter().copied().map(parse).collect::<Result<Vec<_>>>()?;
    let most = |size: &dyn Fn(&Work) -> usize| work.iter().map(size).max().unwrap_or(1);
    let (program, kv) = programs::named(model)?;

    let picks = most(&|work| work.sequences * (1 + work.drafts));
    let capacity = Capacity {
        tokens: cuda.preferred_step_tokens().max(picks),
        spans: most(&|work| work.sequences),
        logit_rows: picks,
        context: most(&|work| work.pages() * PAGE_TOKENS),
        // Only as many as the largest work needs, so that one load serves deep and wide work.
        pages: most(&|work| work.sequences * work.pages()),
        slots: most(&|work| work.sequences),
        drafts: most(&|work| work.drafts),
        kv,
    };
    let (start, free) = (Instant::now(), cuda.free_memory()?);
    let mut executor = cuda.load(&program, &capacity, &|_| {})?;
    let loaded = cuda.free_memory()?;
    let (taken, estimate) = (free.saturating_sub(loaded), cuda.footprint(&program, &capacity));
    println!(
        "{model}: {} MiB of {} estimated, in {:.1?}",
        taken >> 20,
        estimate >> 20,
        start.elapsed()
    );

    for work in &work {
        let mut run = Run {
            executor: &mut *executor,
            work,
            step_tokens: capacity.tokens,
            vocab: program.vocab() as u32,
            random: fastrand::Rng::with_seed(1),
            position: 0,
            journalled: 0,
        };
        let seconds = run.time(cuda)?;
        let tokens = work.prefill.max(work.sequences * (1 + work.drafts));
        let (rate, step) = (tokens as f64 / seconds, 1e3 * seconds);
        println!("{model} {}: {rate:.1} tokens/s, {step:.3} ms", work.name);
        print!("{}", cuda.profiler().finish());
    }
    println!("{model}: steps took {} bytes more", loaded.saturating_sub(cuda.free_memory()?));
    Ok(())
}

struct Run<'a> {
    executor: &'a mut dyn Executor,
    work: &'a Work<'a>,
    step_tokens: usize,
    vocab: u32,
    random: fastrand::Rng,
    /// Of every sequence.
    position: usize,
    journalled: usize,
}

impl Run<'_> {
    /// The seconds of one round of the work.
    fn time(&mut self, cuda: &Cuda) -> Result<f64> {
        let Work { prefill, depth, profile, .. } = *self.work;
        self.prefill(if prefill > 0 { depth } else { depth.max(1) })?;
        let (warm, timed) = if prefill > 0 { (1, 1) } else { (WARM_STEPS, DECODE_STEPS) };
        self.rounds(warm)?;
        let start = Instant::now();
        self.rounds(timed)?;
        let seconds = start.elapsed().as_secs_f64() / timed as f64;
        if profile {
            cuda.profiler().start();
            self.rounds(warm)?;
        }
        Ok(seconds)
    }

    fn rounds(&mut self, count: usize) -> Result<()> {
        let Work { prefill, drafts, depth, .. } = *self.work;
        (0..count).try_for_each(|_| {
            if prefill == 0 {
                return self.step(1 + drafts, drafts);
            }
            self.position = depth;
            self.prefill(prefill)
        })
    }

    fn prefill(&mut self, tokens: usize) -> Result<()> {
        let most = self.step_tokens / self.work.sequences;
        (0..tokens).step_by(most).try_for_each(|done| self.step(most.min(tokens - done), 0))
    }

    /// Gives each sequence `length` random tokens.
    fn step(&mut self, length: usize, drafts: usize) -> Result<()> {
        let (sequences, depth) = (self.work.sequences, self.work.pages());
        let tokens: Vec<_> =
            (0..sequences * length).map(|_| self.random.u32(..self.vocab)).collect();
        let pages: Vec<_> = (0..(sequences * depth) as u32).collect();
        // Qwen's own settings rank 20 candidates.
        let picks = &vec![LogitsRequest { top_k: 20, ..LogitsRequest::default() }; 1 + drafts];
        let common = Span {
            start: self.position,
            logit_rows: picks,
            drafts,
            accepted: self.journalled,
            ..Span::default()
        };
        let own = tokens.chunks(length).zip(pages.chunks(depth)).zip(0..);
        let spans =
            own.map(|((tokens, pages), slot)| Span { tokens, block_table: pages, slot, ..common });
        self.executor.run(&spans.collect::<Vec<_>>())?;
        (self.position, self.journalled) = (self.position + length, drafts);
        Ok(())
    }
}

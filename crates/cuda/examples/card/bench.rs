//! Times prefill and decode through the engine.

use std::time::Instant;

use anyhow::{Context as _, Result};
use ninfer_cuda::Cuda;
use ninfer_engine::{Context, Demand, Engine, Prompt, Sampling, SequenceId, Task};
use ninfer_program::{Backend, PAGE_TOKENS};

use crate::programs;

const DECODE_STEPS: usize = 32;
const WARM_STEPS: usize = 3;

struct Work<'a> {
    name: &'a str,
    /// Zero for decode.
    prefill: usize,
    sequences: usize,
    depth: usize,
    profile: bool,
}

impl<'a> Work<'a> {
    fn parse(name: &'a str) -> Option<Self> {
        let sizes = name.trim_end_matches('+');
        let (size, depth) = sizes.split_once('@').unwrap_or((sizes, "0"));
        let (prefill, sequences) = match size.split_at_checked(1)? {
            ("p", tokens) => (tokens.parse().ok()?, 1),
            ("d", sequences) => (0, sequences.parse().ok()?),
            _ => return None,
        };
        Some(Self { name, prefill, sequences, depth: depth.parse().ok()?, profile: sizes != name })
    }

    fn context(&self) -> usize {
        self.depth + 2 * self.prefill + 4 * DECODE_STEPS
    }
}

pub(crate) fn run(cuda: &Cuda, model: &str, work: &[&str]) -> Result<()> {
    let parse = |name| Work::parse(name).with_context(|| format!("{name} is no kind of work"));
    let work = work.iter().copied().map(parse).collect::<Result<Vec<_>>>()?;
    let most = |size: &dyn Fn(&Work) -> usize| work.iter().map(size).max().unwrap_or(1);
    let (program, kv) = programs::named(model)?;

    let start = Instant::now();
    let mut demand = Demand::new(Context::Exactly(most(&|work| work.context())));
    demand.kv = kv;
    let mut capacity = demand.fit(cuda, &program)?;
    // Only as many pages as the largest work needs, so that one load serves deep and wide work.
    capacity.spans = most(&|work| work.sequences);
    (capacity.picks, capacity.slots) = (capacity.spans, capacity.spans);
    capacity.tokens = capacity.tokens.max(capacity.spans);
    capacity.pages = most(&|work| work.sequences * work.context().div_ceil(PAGE_TOKENS));
    let free = cuda.free_memory()?;
    let mut engine = Engine::load(cuda, &program, capacity, &|_| {})?;
    let loaded = cuda.free_memory()?;
    let (taken, estimate) = (free.saturating_sub(loaded), cuda.footprint(&program, &capacity));
    println!(
        "{model}: {} MiB of {} estimated, in {:.1?}",
        taken >> 20,
        estimate >> 20,
        start.elapsed()
    );

    for work in &work {
        let ids = (0..work.sequences).map(|_| engine.open()).collect::<Result<Vec<_>, _>>()?;
        let mut run = Run { engine: &mut engine, ids, vocab: program.vocab() };
        let (tokens, seconds) = run.time(work, cuda)?;
        let (rate, step) = (tokens as f64 / seconds, 1e3 * seconds);
        println!("{model} {}: {rate:.1} tokens/s, {step:.3} ms", work.name);
        print!("{}", cuda.profiler().finish());
        run.ids.into_iter().for_each(|id| engine.close(id));
    }
    println!("{model}: steps took {} bytes more", loaded.saturating_sub(cuda.free_memory()?));
    Ok(())
}

struct Run<'a> {
    engine: &'a mut Engine,
    ids: Vec<SequenceId>,
    vocab: usize,
}

impl Run<'_> {
    /// The tokens in one round of the work, and its seconds.
    fn time(&mut self, work: &Work, cuda: &Cuda) -> Result<(usize, f64)> {
        // At depth 0, the round before warms up, and its cache is then of no use.
        let rounds =
            if work.depth == 0 { [(0, 1), (1, 1), (2, 1)] } else { [(0, 0), (0, 1), (0, 2)] };
        let seconds;
        if work.prefill > 0 {
            let [warm, timed, profiled] =
                rounds.map(|(seed, n)| (seed, work.depth + n * work.prefill));
            self.prefill(warm)?;
            let start = Instant::now();
            self.prefill(timed)?;
            seconds = start.elapsed().as_secs_f64();
            if work.profile {
                cuda.profiler().start();
                self.prefill(profiled)?;
            }
        } else {
            self.prefill((0, work.depth.max(1)))?;
            self.decode(WARM_STEPS)?;
            let start = Instant::now();
            self.decode(DECODE_STEPS)?;
            seconds = start.elapsed().as_secs_f64() / DECODE_STEPS as f64;
            if work.profile {
                cuda.profiler().start();
                self.decode(WARM_STEPS)?;
            }
        }
        Ok((work.prefill.max(work.sequences), seconds))
    }

    /// Brings each sequence to `length` tokens. Prompts with one seed begin alike.
    fn prefill(&mut self, (seed, length): (u64, usize)) -> Result<()> {
        let prompts = (0..self.ids.len() as u64).map(|sequence| {
            let mut random = fastrand::Rng::with_seed(seed << 32 | sequence);
            (0..length).map(|_| random.u32(..self.vocab as u32)).collect::<Vec<_>>()
        });
        let prompts: Vec<_> = prompts.collect();
        for (&id, tokens) in self.ids.iter().zip(&prompts) {
            // Qwen's own settings rank 20 candidates.
            let sampling = Sampling { top_k: 20, temperature: 1.0, ..Sampling::GREEDY };
            self.engine.start(id, &Prompt::new(tokens, Task::Generate(sampling)))?;
        }
        while self.engine.step()?.len() < self.ids.len() {}
        Ok(())
    }

    fn decode(&mut self, steps: usize) -> Result<()> {
        (0..steps).try_for_each(|_| self.engine.step().map(drop))?;
        Ok(())
    }
}

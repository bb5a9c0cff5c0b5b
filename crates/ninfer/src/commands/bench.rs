//! `ninfer bench`: times the engine that answers users, sampling included, on random tokens.

use std::io::{self, Write};
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Args;
use ninfer_chat::SamplingDefaults;
use ninfer_engine::{Context, Engine, Event, Prompt, Sampling, SequenceId, Task};
use serde_json::json;

use crate::backends::BackendOptions;
use crate::load;
use crate::options::parse::within;
use crate::options::{CacheOptions, MOST_TOKENS, ModelOptions, SamplingOptions, Unavailable};
use crate::speed::{Timed, decode_gb_s};

const MOST_SEQUENCES: usize = 1024;
const WARM_UP_STEPS: usize = 8;

#[derive(Args)]
pub(crate) struct Bench {
    #[command(flatten)]
    model: ModelOptions,
    /// Prompt tokens for each sequence; 0 skips the run
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = within(0..=MOST_TOKENS))]
    prefill: usize,
    /// Generated tokens for each sequence; 0 skips the run
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = within(0..=MOST_TOKENS))]
    decode: usize,
    /// Sequences that run together; rates are their sum
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = within(1..=MOST_SEQUENCES))]
    batch: usize,
    /// Tokens already in each sequence when either run starts
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = within(0..=MOST_TOKENS))]
    depth: usize,
    /// Timed runs of each kind, after the warm-up
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = within(1..=1000usize))]
    repeat: usize,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    cache: CacheOptions,
    #[command(flatten)]
    backend: BackendOptions,
    #[command(flatten)]
    unavailable: Unavailable,
}

impl Bench {
    pub(crate) fn run(self) -> Result<()> {
        let Self { prefill, decode, batch, depth, repeat, .. } = self;
        self.unavailable.refuse()?;
        ensure!(
            prefill + decode > 0,
            "--prefill and --decode are both 0, so there is nothing to time"
        );
        let backend = self.backend.open()?;
        let model = self.model.open()?;
        let mut demand = self.cache.demand(Context::Exactly(depth + prefill.max(decode) + 1));
        (demand.sequences, demand.snapshots) = (batch, depth > 0);
        let mut loaded = load::engine(&*backend, &model, self.model.quantize, &demand)?;

        let sampling =
            SamplingOptions::default().settle(&model, SamplingDefaults::default(), false);
        let vocab = loaded.program.vocab().min(loaded.program.embedded_tokens()) as u32;
        let mut runs = Runs::new(&mut loaded.engine, batch, depth, vocab, sampling)?;
        let prefill_rate = runs.measure(repeat, (prefill, 1), 1)?.rate();
        let decode_rate = runs.measure(repeat, (1, decode), decode.min(WARM_UP_STEPS))?.rate();
        let traffic = decode_rate.map(|rate| decode_gb_s(&loaded, rate, batch, depth + decode / 2));

        let mut stdout = io::stdout();
        if self.json {
            let report = json!({
                "model": model.name(),
                "quantize": self.model.quantize.map(|format| format.name()),
                "kv_dtype": self.cache.kv_dtype.name(),
                "backend": backend.description(),
                "prefill": prefill,
                "decode": decode,
                "batch": batch,
                "depth": depth,
                "repeat": repeat,
                "prefill_tok_s": prefill_rate,
                "decode_tok_s": decode_rate,
                "decode_gb_s": traffic,
                "weight_bytes": loaded.program.weight_bytes(),
                "memory_bytes": loaded.bytes,
                "load_seconds": loaded.seconds,
            });
            return Ok(writeln!(stdout, "{report}")?);
        }
        if let Some(rate) = prefill_rate {
            writeln!(stdout, "prefill {batch} x {prefill} at depth {depth}: {rate:.1} tok/s")?;
        }
        if let Some((rate, traffic)) = decode_rate.zip(traffic) {
            let run = format!("decode {batch} x {decode} at depth {depth}");
            writeln!(stdout, "{run}: {rate:.1} tok/s, {traffic:.1} GB/s")?;
        }
        Ok(())
    }
}

/// Sequences that each go back to their first `depth` tokens for every run.
struct Runs<'a> {
    engine: &'a mut Engine,
    sequences: Vec<(SequenceId, Vec<u32>)>,
    depth: usize,
    vocab: u32,
    sampling: Sampling,
    random: fastrand::Rng,
}

impl<'a> Runs<'a> {
    fn new(
        engine: &'a mut Engine,
        batch: usize,
        depth: usize,
        vocab: u32,
        sampling: Sampling,
    ) -> Result<Self> {
        let sequences = (0..batch).map(|_| Ok((engine.open()?, Vec::new())));
        let sequences = sequences.collect::<Result<_>>()?;
        Ok(Self { engine, sequences, depth, vocab, sampling, random: fastrand::Rng::with_seed(0) })
    }

    /// Times runs of `prompt` tokens in and `output` tokens out. The warm-up before them also
    /// fills the sequences to their depth.
    fn measure(
        &mut self,
        repeat: usize,
        (prompt, output): (usize, usize),
        warm_up_output: usize,
    ) -> Result<Timed> {
        let mut total = Timed::default();
        if prompt > 0 && output > 0 {
            self.run(prompt, warm_up_output)?;
            for _ in 0..repeat {
                total += self.run(prompt, output)?;
            }
        }
        Ok(total)
    }

    /// Counts the tokens that really pass through the model.
    fn run(&mut self, prompt: usize, output: usize) -> Result<Timed> {
        let mut tokens = 0;
        for (id, text) in &mut self.sequences {
            text.truncate(self.depth);
            text.resize_with(self.depth + prompt, || self.random.u32(..self.vocab));
            let mut prompt = Prompt::new(text, Task::Generate(self.sampling));
            prompt.checkpoint = (self.depth > 0).then_some(self.depth);
            tokens += text.len() - self.engine.start(*id, &prompt)? + output - 1;
        }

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

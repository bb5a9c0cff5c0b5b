//! Checks and times the kernels on one device. It links nothing that a bare GPU host lacks.

use std::env;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use ninfer_conformance::Outcome;
use ninfer_models::Model;
use ninfer_opencl::OpenCl;
use ninfer_program::{Backend, Capacity, KvDtype, LogitsRequest, PAGE_TOKENS, Span};
use ninfer_weights::Format;
use ninfer_wgpu::{Api, Wgpu};
use rayon::prelude::*;

const USAGE: &str = "\
usage: device API check [PART]...             run the conformance cases whose names hold any PART
       device API bench MODEL FORMAT WORK...  quantise MODEL to FORMAT, and time each WORK

API is vulkan, metal, opengl, opencl, or opencl-as-gpu for a GPU's kernels even on a processor.
FORMAT may be - for the file's own.
WORK is pTOKENS (prefill) or dSEQUENCES (decode), then @DEPTH if not 0.";

const DECODE_STEPS: usize = 24;
const WARM_UP: Duration = Duration::from_millis(500);

fn main() -> Result<()> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    let [api, command @ ..] = &arguments[..] else { bail!(USAGE) };
    let device: Box<dyn Backend> = match *api {
        "opencl" | "opencl-as-gpu" => {
            let options = ninfer_opencl::Options { as_gpu: *api != "opencl", ..Default::default() };
            Box::new(OpenCl::open_with(None, options)?)
        }
        name => {
            let api = Api::BUILT.iter().find(|api| api.name() == name).context(USAGE)?;
            Box::new(Wgpu::open(*api, 0)?)
        }
    };
    println!("{}", device.description());
    match command {
        ["check", parts @ ..] => check(&*device, parts),
        ["bench", model, format, work @ ..] => bench(&*device, model, format, work),
        _ => bail!(USAGE),
    }
}

fn check(device: &dyn Backend, parts: &[&str]) -> Result<()> {
    let mut cases = ninfer_conformance::cases();
    cases.retain(|case| parts.is_empty() || parts.iter().any(|part| case.name().contains(part)));
    let passes = |case: &&ninfer_conformance::Case| {
        let name = case.name();
        let start = Instant::now();
        let result = case.run(device);
        match &result {
            Ok(Outcome::Skipped(refusal)) => println!("skip {name}: {refusal}"),
            Ok(Outcome::Passed(share)) => {
                println!("ok   {name}: {share:.2} of the bound, {:.1?}", start.elapsed())
            }
            Err(failure) => println!("FAIL {name}: {:.2000}", failure.to_string()),
        }
        result.is_ok()
    };
    let passed = cases.par_iter().filter(passes).count();
    println!("{passed} of {} cases passed or were skipped", cases.len());
    ensure!(passed == cases.len() && passed > 0, "some cases failed");
    Ok(())
}

#[derive(Clone, Copy)]
struct TimedWork {
    sequences: usize,
    /// Of each sequence in each step.
    tokens: usize,
    depth: usize,
}

impl TimedWork {
    fn parse(name: &str) -> Option<Self> {
        let (size, depth) = name.split_once('@').unwrap_or((name, "0"));
        let (sequences, tokens) = match size.split_at_checked(1)? {
            ("p", tokens) => (1, tokens.parse().ok()?),
            ("d", sequences) => (sequences.parse().ok()?, 1),
            _ => return None,
        };
        Some(Self { sequences, tokens, depth: depth.parse().ok()? })
    }

    /// Timed steps. One more comes before them.
    fn steps(self) -> usize {
        if self.tokens == 1 { DECODE_STEPS } else { 1 }
    }

    fn pages(self) -> usize {
        (self.depth + (1 + self.steps()) * self.tokens).div_ceil(PAGE_TOKENS)
    }
}

/// The cache below the depth is left as zeros, which take as long to read as anything else.
fn bench(device: &dyn Backend, model: &str, format: &str, names: &[&str]) -> Result<()> {
    let parse = |name: &&str| TimedWork::parse(name).with_context(|| format!("{name} is no work"));
    let work: Vec<TimedWork> = names.iter().map(parse).collect::<Result<_>>()?;
    let named = Format::ALL.into_iter().find(|it| it.name() == format);
    ensure!(named.is_some() || format == "-", "there is no format {format}");
    let program = Model::open(Path::new(model))?.program(named, None)?;
    let most = |size: fn(&TimedWork) -> usize| work.iter().map(size).max().unwrap_or(1);
    let spans = most(|work| work.sequences);
    let capacity = Capacity {
        tokens: most(|work| work.sequences * work.tokens),
        spans,
        logit_rows: spans,
        context: most(|work| work.pages() * PAGE_TOKENS),
        pages: most(|work| work.sequences * work.pages()),
        window_pages: most(|work| work.sequences * work.pages()),
        slots: spans,
        drafts: 0,
        kv: KvDtype::Bf16,
    };
    let start = Instant::now();
    let mut executor = device.load(&program, &capacity, &|_| {})?;
    println!("{model} loaded in {:.1?}", start.elapsed());

    let pages = Vec::from_iter(0..capacity.pages as u32);
    let requests = [LogitsRequest { top_k: 20, ..LogitsRequest::default() }];
    for (name, work) in names.iter().zip(work) {
        let mut step = |index: usize| {
            let token = |row| ((index * capacity.tokens + row) * 7919 % program.vocab()) as u32;
            let tokens: Vec<u32> = (0..work.sequences * work.tokens).map(token).collect();
            let sequences = (0..).zip(tokens.chunks(work.tokens).zip(pages.chunks(work.pages())));
            let spans = sequences.map(|(slot, (tokens, block_table))| Span {
                tokens,
                start: work.depth + index * work.tokens,
                block_table,
                window_table: block_table,
                slot,
                logit_rows: &requests,
                ..Span::default()
            });
            executor.run(&spans.collect::<Vec<_>>()).map(drop)
        };
        // An idle card takes a few tenths of a second to raise its clock.
        let start = Instant::now();
        while start.elapsed() < WARM_UP {
            step(0)?;
        }
        let start = Instant::now();
        for index in 1..=work.steps() {
            step(index)?;
        }
        let seconds = start.elapsed().as_secs_f64() / work.steps() as f64;
        let rate = (work.sequences * work.tokens) as f64 / seconds;
        print!("{name}: {rate:.1} tokens/s, {:.3} ms", 1e3 * seconds);
        if work.tokens == 1 {
            let read = program.decode_weight_bytes(work.sequences) as f64 / seconds;
            print!(", weights at {:.0} GB/s", read / 1e9);
        }
        println!();
    }
    Ok(())
}

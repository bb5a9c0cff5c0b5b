//! What the conformance suite does not reach on a device's own settings, through each API: split
//! allocations and launches, the plain twins of kernels, and the memory's accounts.

use std::fs;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use libtest_mimic::{Arguments, Completion, Failed, Trial};
use ninfer_opencl::OpenCl;
use ninfer_program::{
    Attention, Backend, Builder, Capacity, Epilogue, KvDtype, LogitsRequest, Op, Program, Rope,
    Rows, Span,
};
use ninfer_reference::Reference;
use ninfer_weights::{Format, Matrix};
use ninfer_wgpu::{Api, Options, Wgpu};

const CAPACITY: Capacity = Capacity {
    tokens: 1,
    spans: 1,
    logit_rows: 1,
    context: 1,
    pages: 1,
    window_pages: 0,
    slots: 1,
    drafts: 0,
    kv: KvDtype::Bf16,
};

/// The best of wgpu's APIs on this system.
const WGPU: Api = Api::BUILT[0];

type Outcome = Result<(), Failed>;
/// Opens a device with a limit on one allocation.
type Open = fn(u64) -> Result<Box<dyn Backend>, Failed>;
type SharedTest = (&'static str, fn(Open) -> Outcome);
type WgpuTest = (&'static str, fn() -> Outcome);

fn main() {
    let shared: [SharedTest; 4] = [
        ("a_cache_that_cannot_be_loaded_fits_no_memory", large_cache),
        ("tensors_past_the_allocation_limit_are_split", split),
        ("what_cannot_be_split_is_refused_with_a_remedy", too_large),
        ("tied_weights_are_stored_and_reported_once", tied_once),
    ];
    let of_wgpu: [WgpuTest; 6] = [
        ("attention_follows_scores_that_rise_steeply", steep_scores),
        ("the_plain_twins_conform", plain),
        ("launches_past_the_limit_on_groups_are_split", many_groups),
        ("a_footprint_never_falls_as_the_capacity_grows", growing),
        ("a_cap_counts_what_is_loaded_until_it_is_dropped", capped),
        ("pipelines_are_cached_and_a_damaged_entry_is_replaced", cached),
    ];
    let opencl = || ninfer_opencl::devices().map(drop).map_err(|error| error.to_string());
    let wgpu = || ninfer_wgpu::devices(WGPU).map(drop).map_err(|error| error.to_string());
    let mut trials = vec![trial("opencl", "swaps_keep_their_place_among_the_steps", opencl, swaps)];
    for (name, test) in shared {
        trials.push(trial("opencl", name, opencl, move || test(open_opencl)));
        trials.push(trial(WGPU.name(), name, wgpu, move || test(open_wgpu)));
    }
    trials.extend(of_wgpu.map(|(name, test)| trial(WGPU.name(), name, wgpu, test)));
    libtest_mimic::run(&Arguments::from_args(), trials).exit()
}

fn trial(
    api: &str,
    name: &str,
    find_device: fn() -> Result<(), String>,
    test: impl FnOnce() -> Outcome + Send + 'static,
) -> Trial {
    Trial::ignorable_test(format!("{api}::{name}"), move || match find_device() {
        Ok(()) => test().map(|()| Completion::Completed),
        Err(reason) => Ok(Completion::ignored_with(reason)),
    })
}

fn open_opencl(max_allocation: u64) -> Result<Box<dyn Backend>, Failed> {
    let options = ninfer_opencl::Options { max_allocation, ..Default::default() };
    Ok(Box::new(OpenCl::open_with(None, options)?))
}

fn open_wgpu(max_allocation: u64) -> Result<Box<dyn Backend>, Failed> {
    Ok(Box::new(Wgpu::open_with(WGPU, 0, Options { max_allocation, ..Options::default() })?))
}

fn conform(device: &dyn Backend, names: &[&str]) -> Outcome {
    let cases = ninfer_conformance::cases();
    for name in names {
        let case = cases.iter().find(|case| case.name() == *name).ok_or(format!("no {name}"))?;
        case.run(device).map_err(|failure| format!("{name}: {failure}"))?;
    }
    Ok(())
}

/// Each limit is below the case's largest tensor, and above its activations.
fn split(open: Open) -> Outcome {
    conform(&*open(5_000_000)?, &["linear/bf16/deep"])?;
    conform(&*open(2_000_000)?, &["experts/many"])?;
    conform(&*open(850_000)?, &["attention/bf16/9x3x64"])
}

fn too_large(open: Open) -> Outcome {
    let capacity = Capacity { tokens: 4096, ..CAPACITY };
    let refusal = open(1 << 20)?.load(&tied(), &capacity, &|_| {}).err().ok_or("it loaded")?;
    let message = refusal.to_string();
    assert!(message.contains("allows 1 MiB in one piece; lower --prefill-chunk"), "{message}");
    Ok(())
}

fn large_cache(open: Open) -> Outcome {
    let device = open(1 << 20)?;
    let mut builder = Builder::default();
    let input = builder.embed(Matrix::random(Format::F32, 1, 64, 0, 1.0));
    let output = builder.buffer(Rows::Tokens, 64);
    builder.push(Op::Attention(Attention::new(
        [input.columns(0); 3],
        1,
        1,
        64,
        Rope::none(),
        output,
    )));
    let gathered = builder.gather(output);
    let program = builder.finish(gathered, 64)?;
    // A page's keys take 8 KiB.
    for (pages, loads) in [(128, true), (129, false)] {
        let capacity = Capacity { pages, ..CAPACITY };
        assert_eq!(device.footprint(&program, &capacity) <= device.free_memory()?, loads);
        assert_eq!(device.load(&program, &capacity, &|_| {}).is_ok(), loads);
    }
    Ok(())
}

fn tied_once(open: Open) -> Outcome {
    let device = open(u64::MAX)?;
    let bytes = table(0).bytes();
    let apart = with_head(|_| table(1));
    let saved = device.footprint(&apart, &CAPACITY) - device.footprint(&tied(), &CAPACITY);
    assert!((bytes - bytes / 8..bytes + bytes / 8).contains(&saved), "{saved} for {bytes}");
    let reported = AtomicU64::new(0);
    open(8 << 20)?.load(&tied(), &CAPACITY, &|bytes| {
        reported.fetch_add(bytes, Relaxed);
    })?;
    assert_eq!(reported.into_inner(), bytes);
    Ok(())
}

/// OpenCL on a processor has no swap, so the suite alone may never reach it.
fn swaps() -> Outcome {
    let options = ninfer_opencl::Options { as_gpu: true, ..Default::default() };
    let cases = ["delta-net/3x21-6x35/drafts", "attention/fp8/2x2x75/drafts"];
    conform(&OpenCl::open_with(None, options)?, &cases)
}

fn plain() -> Outcome {
    let device = Wgpu::open_with(WGPU, 0, Options { extensions: false, ..Options::default() })?;
    assert_eq!(device.description(), format!("{} ({})", WGPU.name(), device.device().name));
    let cases = [
        "linear/q4_k/ragged",
        "linear/iq3_s/swiglu",
        "experts/unshared",
        "attention/k8v4/2x2x75",
        "delta-net/3x21-6x35",
        "select/1000",
    ];
    conform(&device, &cases)
}

fn many_groups() -> Outcome {
    let device = Wgpu::open_with(WGPU, 0, Options { max_groups: 3, ..Options::default() })?;
    let cases =
        ["linear/q4/ragged", "attention/bf16/9x3x64", "delta-net/3x21-6x35/drafts", "gather"];
    conform(&device, &cases)
}

/// The matrix units' softmax rescales only when a score is far above all earlier ones, which no case
/// of the suite has. Here the first head's scores jump by 9 in each page, and the second's by 3.
fn steep_scores() -> Outcome {
    const TOKENS: usize = 300;
    const DIM: usize = 80;
    let row = |token: usize| {
        let mut row = vec![0.0; 4 * DIM];
        (row[0], row[DIM], row[2 * DIM]) = (9.0, 3.0, (token / 64) as f32);
        for (col, value) in row[3 * DIM..].iter_mut().enumerate() {
            *value = ((token / 64 + 3 * col) % 7) as f32 - 3.0;
        }
        row
    };
    let mut builder = Builder::default();
    let input = builder.embed(Matrix::from_values(4 * DIM, (0..TOKENS).flat_map(row).collect()));
    let output = builder.buffer(Rows::Tokens, 2 * DIM);
    let parts = [0, 2 * DIM, 3 * DIM].map(|start| input.columns(start));
    let plain = Attention::new(parts, 2, 1, DIM, Rope::none(), output);
    builder.push(Op::Attention(Attention { scale: 1.0, ..plain }));
    let gathered = builder.gather(output);
    let program = builder.finish(gathered, 2 * DIM)?;

    let capacity =
        Capacity { tokens: TOKENS, logit_rows: TOKENS, context: TOKENS, pages: 5, ..CAPACITY };
    let span = Span {
        tokens: &Vec::from_iter(0..TOKENS as u32),
        block_table: &[0, 1, 2, 3, 4],
        logit_rows: &[LogitsRequest { all_logits: true, ..LogitsRequest::default() }; TOKENS],
        ..Span::default()
    };
    let run = |backend: &dyn Backend| backend.load(&program, &capacity, &|_| {})?.run(&[span]);
    let found = run(&Wgpu::open(WGPU, 0)?)?;
    for (token, expected) in run(&Reference::default())?.iter().enumerate() {
        for (col, expected) in expected.logits.iter().enumerate() {
            // Weights are rounded to halves, and values reach 3.
            let found = found[token].logits[col];
            assert!((found - expected).abs() < 3e-3, "{token}, {col}: {found}, not {expected}");
        }
    }
    Ok(())
}

/// Buffers pass the sizes where the allocator changes its ways.
fn growing() -> Outcome {
    let device = open_wgpu(u64::MAX)?;
    let program = tied();
    let footprint = |tokens| device.footprint(&program, &Capacity { tokens, ..CAPACITY });
    let footprints = Vec::from_iter((1..3000).step_by(37).map(footprint));
    assert!(footprints.is_sorted() && footprints[0] < footprints[80], "{footprints:?}");
    Ok(())
}

fn capped() -> Outcome {
    const CAP: u64 = 100 << 20;
    let device = Wgpu::open(WGPU, 0)?.with_memory_cap(CAP);
    let executor = device.load(&tied(), &CAPACITY, &|_| {})?;
    assert_eq!(device.free_memory()?, CAP - device.footprint(&tied(), &CAPACITY));
    drop(executor);
    assert_eq!(device.free_memory()?, CAP);
    Ok(())
}

fn cached() -> Outcome {
    let folder = tempfile::tempdir()?;
    let run = || -> Result<_, Failed> {
        let options = Options { cache: Some(folder.path().into()), ..Options::default() };
        conform(&Wgpu::open_with(WGPU, 0, options)?, &["gather"])?;
        Ok(fs::read_dir(&folder)?.collect::<Result<Vec<_>, _>>()?)
    };
    let entries = run()?;
    // Other APIs' drivers keep caches of their own.
    assert_eq!(entries.len(), usize::from(WGPU == Api::Vulkan));
    for entry in entries {
        let first = entry.metadata()?;
        assert_eq!(run()?[0].metadata()?.modified()?, first.modified()?);
        fs::write(entry.path(), &fs::read(entry.path())?[..40])?;
        assert_eq!(run()?[0].metadata()?.len(), first.len());
    }
    Ok(())
}

fn tied() -> Program {
    with_head(Matrix::clone)
}

fn table(seed: u64) -> Matrix {
    Matrix::random(Format::Q4, 32_768, 1024, seed, 1.0)
}

fn with_head(head: fn(&Matrix) -> Matrix) -> Program {
    let mut builder = Builder::default();
    let table = table(0);
    let embedded = builder.embed(table.clone());
    let gathered = builder.gather(embedded);
    let logits = builder.project(gathered, None, vec![head(&table)], Epilogue::Store);
    builder.finish(logits, table.rows()).expect("the shapes agree")
}

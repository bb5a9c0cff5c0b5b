//! Loading a model and stepping it.

use ninfer_engine::{ContextLength, EngineConfig};
use ninfer_models::Model;
use ninfer_program::{
    Backend, Capacity, Error, Executor, KvDtype, LogitsRequest, Program, Span, SwapSpace,
};
use ninfer_weights::Format;

use super::mock::{Mock, refuses};
use crate::{Capabilities, Cuda, CudaArch, Sm};

const CAPACITY: Capacity = Capacity {
    tokens: 64,
    spans: 4,
    logit_rows: 4,
    context: 640,
    pages: 40,
    slots: 4,
    drafts: 0,
    kv: KvDtype::Bf16,
};

fn program(name: &str) -> Program {
    Model::open(name.as_ref()).unwrap().program(Some(Format::Q4), None).unwrap()
}

fn open(mock: &Mock) -> Cuda {
    mock.open(0, "86", "13.1").unwrap()
}

fn decode(executor: &mut dyn Executor, sequences: u32, start: usize) -> Result<(), Error> {
    let pages: Vec<u32> = (0..40).collect();
    let picks = [LogitsRequest { top_k: 20, ..LogitsRequest::default() }];
    let span = |(pages, slot)| Span {
        tokens: &[7],
        start,
        block_table: pages,
        slot,
        logit_rows: &picks,
        ..Span::default()
    };
    executor.run(&pages.chunks(10).zip(0..sequences).map(span).collect::<Vec<_>>()).map(drop)
}

/// The tiny model, after its first decode step.
fn loaded(mock: &Mock) -> Result<Box<dyn Executor>, Error> {
    let (cuda, program) = (open(mock), program("synthetic:tiny"));
    mock.learning(|| {
        let mut executor = cuda.load(&program, &CAPACITY, &|_| {})?;
        decode(&mut *executor, 1, 0).map(|()| executor)
    })
}

#[test]
fn a_decode_step_replays_a_graph_and_allocates_nothing() {
    let mock = Mock::new();
    let mut executor = loaded(&mock).unwrap();
    let per_step = [
        ("cuGraphLaunch", 1),
        ("cuLaunchKernelEx", 1),
        ("cuStreamSynchronize", 1),
        ("cuMemAlloc_v2", 0),
        ("cuMemHostAlloc", 0),
        ("cuModuleLoadData", 0),
        ("cuGraphInstantiateWithFlags", 0),
    ];
    for (sequences, start) in [(1, 1), (4, 63), (3, 64), (2, 639)] {
        let expected = per_step.map(|(call, count)| (call, mock.get(call) + count));
        decode(&mut *executor, sequences, start).unwrap();
        assert_eq!(per_step.map(|(call, _)| (call, mock.get(call))), expected);
    }
}

#[test]
fn the_host_goes_by_the_capabilities_and_not_by_the_sms_number() {
    let mock = Mock::new();
    let program = program("synthetic:tiny");
    let footprint = |cuda: &Cuda| cuda.footprint(&program, &CAPACITY);
    let ampere = open(&mock);

    mock.set("capability", 90);
    let arch = CudaArch { sm: Sm::parse("90").unwrap(), capabilities: Capabilities::default() };
    let plain = mock.open_for(0, arch, "13.1").unwrap();
    assert_eq!(plain.preferred_step_tokens(), 2048);
    assert_eq!(footprint(&plain), footprint(&ampere));

    // The wgmma kernels have larger tiles, and so need more scratch memory.
    let hopper = mock.open(0, "90a", "13.1").unwrap();
    assert_eq!(hopper.preferred_step_tokens(), 4096);
    assert!(footprint(&hopper) > footprint(&plain));
}

#[test]
fn the_footprint_covers_the_load_and_everything_is_given_back() {
    let mock = Mock::new();
    let executor = loaded(&mock).unwrap();
    let footprint = open(&mock).footprint(&program("synthetic:tiny"), &CAPACITY);
    assert!((1..=footprint).contains(&mock.get("allocated")));
    drop(executor);
    for (take, give) in [
        ("cuMemAlloc_v2", "cuMemFree_v2"),
        ("cuMemHostAlloc", "cuMemFreeHost"),
        ("cuModuleLoadData", "cuModuleUnload"),
        ("cuStreamCreate", "cuStreamDestroy_v2"),
        ("cuGraphInstantiateWithFlags", "cuGraphExecDestroy"),
        ("cuDevicePrimaryCtxRetain", "cuDevicePrimaryCtxRelease_v2"),
    ] {
        assert_eq!(mock.get(take), mock.get(give), "{take}");
    }
}

#[test]
fn the_27b_fits_19_gib_or_is_refused_with_the_shortfall() {
    let (mock, program) = (Mock::new(), program("synthetic:qwen3.6-27b"));
    let (cuda, demand) =
        (open(&mock), EngineConfig::new(ContextLength::Largest { least: 8192, most: 262_144 }));
    let capacity = demand.fit(&cuda, &program).unwrap();
    assert!((8192..262_144).contains(&capacity.context));
    assert!(cuda.footprint(&program, &capacity) <= 19 << 30);
    mock.set("free", 12 << 30);
    refuses(demand.fit(&cuda, &program), &["Mock Card", "12288 MiB is free", "MiB short"]);
    assert_eq!(mock.get("cuMemAlloc_v2"), 0);
}

#[test]
fn memory_grows_with_the_context_by_little_more_than_its_cache() {
    let (cuda, program) = (open(&Mock::new()), program("synthetic:qwen3.6-27b"));
    for kv in KvDtype::ALL {
        let bytes = |context| {
            cuda.footprint(&program, &Capacity { context, pages: context / 64, kv, ..CAPACITY })
        };
        let cache = (131_072 - 4096) * program.kv_token_bytes(kv);
        assert!((cache..cache + (1 << 20)).contains(&(bytes(131_072) - bytes(4096))), "{kv}");
    }
    let absurd = Capacity { context: usize::MAX, pages: usize::MAX, ..CAPACITY };
    assert_eq!(cuda.footprint(&program, &absurd), u64::MAX);
}

#[test]
fn memory_that_goes_before_the_load_is_an_error_with_a_remedy() {
    let mock = Mock::new();
    refuses(loaded(mock.set("free", 1000)), &["Mock Card could not allocate", "--max-context"]);
}

#[test]
fn steps_run_without_pinned_memory() {
    let mock = Mock::new();
    let mut executor = loaded(mock.set("fail cuMemHostAlloc", 2)).unwrap();
    decode(&mut *executor, 2, 1).unwrap();
    drop(executor);
    assert_eq!(mock.get("cuMemFreeHost"), 0);
}

#[test]
fn the_host_cache_shrinks_to_what_can_be_pinned() {
    let (mock, program) = (Mock::new(), program("synthetic:tiny"));
    let bytes = 64 * 64 * program.kv_token_bytes(CAPACITY.kv) + 8 * program.slot_bytes();
    let granted = [4 * bytes, bytes - 1, 0].map(|pinnable| {
        let mut executor = loaded(mock.set("pinnable", u64::MAX)).unwrap();
        mock.set("pinnable", pinnable);
        let granted = executor.reserve_swap(SwapSpace { pages: 64, slots: 8 }).unwrap();
        decode(&mut *executor, 2, 1).unwrap();
        (granted.pages, granted.slots)
    });
    assert!(granted[0] == (64, 8) && granted[2] == (0, 0), "{granted:?}");
    assert!((1..=32).contains(&granted[1].0) && granted[1].1 <= 4, "{granted:?}");
}

#[test]
fn a_fault_on_the_card_is_reported() {
    let mock = Mock::new();
    let mut executor = loaded(&mock).unwrap();
    mock.set("fail cuStreamSynchronize", 700);
    refuses(decode(&mut *executor, 1, 1), &["illegal memory access", "error 700"]);
}

#[test]
fn kernels_from_another_build_are_refused() {
    let mock = Mock::new();
    refuses(loaded(mock.set("rows_gather", 4)), &["rows_gather takes 4 bytes", "build it again"]);
    refuses(
        loaded(mock.set("fail cuModuleGetFunction", 500)),
        &["has no kernel", "build it again"],
    );
}

//! Loading a model and stepping it.

use ninfer_engine::{ContextLength, EngineConfig};
use ninfer_models::Model;
use ninfer_program::{Backend, Capacity, Executor, InputEmbeds, KvDtype, Span};

use super::mock::{Mock, refuses};
use super::models::{CAPACITY, decode, loaded, open, program};
use crate::{Capabilities, Cuda, CudaArch, Sm};

#[test]
fn a_decode_step_replays_a_graph_and_allocates_nothing() {
    let mock = Mock::new();
    let mut executor = loaded(&mock).unwrap();
    let per_step = [
        ("cuGraphLaunch", 1),
        ("cuLaunchKernelEx", 0),
        ("cuMemcpyHtoDAsync_v2", 0),
        ("cuMemcpyDtoHAsync_v2", 0),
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
    let mock = Mock::new();
    let program = program("synthetic:qwen3.6-27b");
    let cuda = open(&mock);
    let config = EngineConfig::new(ContextLength::Largest { least: 8192, most: 262_144 });
    let capacity = config.fit(&cuda, &program).unwrap();
    assert!((8192..262_144).contains(&capacity.context));
    assert!(cuda.footprint(&program, &capacity) <= 19 << 30);
    mock.set("free", 12 << 30);
    refuses(config.fit(&cuda, &program), &["Mock Card", "12288 MiB is free", "MiB short"]);
    assert_eq!(mock.get("cuMemAlloc_v2"), 0);
}

#[test]
fn memory_grows_with_the_context_by_little_more_than_its_cache() {
    let cuda = open(&Mock::new());
    let program = program("synthetic:qwen3.6-27b");
    for kv in KvDtype::ALL {
        let bytes = |context| {
            cuda.footprint(&program, &Capacity { context, pages: context / 64, kv, ..CAPACITY })
        };
        let cache = (131_072 - 4096) * program.kv_token_bytes(kv);
        // Two allocations grow, each in pages of 2 MiB.
        assert!(cache.abs_diff(bytes(131_072) - bytes(4096)) <= 4 << 20, "{kv}");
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

/// Runs 40 tokens, too many for a graph. Returns how many launches asked for the largest carve-out,
/// and how many there were.
fn launch_counts(mock: &Mock, executor: &mut dyn Executor, embeds: &[InputEmbeds]) -> (u64, u64) {
    mock.set("launches with carve-out 100", 0).set("cuLaunchKernelEx", 0);
    let span =
        Span { tokens: &[0; 40], block_table: &[0], input_embeds: embeds, ..Span::default() };
    executor.run(&[span]).unwrap();
    (mock.get("launches with carve-out 100"), mock.get("cuLaunchKernelEx"))
}

#[test]
fn a_tower_and_a_model_with_experts_each_keep_their_own_carve_out() {
    let mock = Mock::new();
    let cuda = mock.set("capability", 90).open(0, "90a", "13.1").unwrap();
    let moe = program("synthetic:tiny-moe");
    let vision = Model::open("synthetic:tiny-vision".as_ref()).unwrap();
    let tower = vision.tower(None).unwrap().unwrap().program(None).unwrap();
    let pixels = vec![0.0; 40 * tower.input_embeds_width()];
    let load = |program| mock.learning(|| cuda.load(program, &CAPACITY, &|_| {})).unwrap();

    let mut text = load(&moe);
    let mut tower = load(&tower);
    let (largest, all) = launch_counts(&mock, &mut *text, &[]);
    assert!(all > 0 && largest == all, "{largest} of {all}");

    // A second model loads no module again, and leaves the tower's kernels alone.
    let modules = mock.get("cuModuleLoadData");
    drop(load(&moe));
    assert_eq!(mock.get("cuModuleLoadData"), modules);
    let embeds = [InputEmbeds { first: 0, values: &pixels }];
    let (largest, all) = launch_counts(&mock, &mut *tower, &embeds);
    assert!(all > 0 && largest == 0, "{largest} of {all}");
}

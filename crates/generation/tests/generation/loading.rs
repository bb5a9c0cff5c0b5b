//! What a plan refuses or leaves out, and the size of the swap space.

use std::path::Path;

use ninfer_engine::Error::TooLittleMemory;
use ninfer_engine::{ContextLength, EngineConfig, SwapConfig};
use ninfer_generation::{LoadError, LoadOptions, LoadPlan, TowerLeftOut, VisionConfig};
use ninfer_models::Model;
use ninfer_placement::Machine;
use ninfer_program::{AttentionMask, KvDtype, Op, PAGE_TOKENS, Support};

use crate::recording::{Recording, padded};

const OTHERS: [Support; 2] = [NO_ATTENTION, Support::everything("complete")];
const NO_ATTENTION: Support = Support {
    has_kernels: |_| true,
    backend: "partial",
    lacks: |op| matches!(op, Op::Attention(_)).then(|| "any heads".into()),
};
const NO_TOWER: Support = Support {
    has_kernels: |_| true,
    backend: "partial",
    lacks: |op| match op {
        Op::Attention(op) if op.mask == AttentionMask::Bidirectional => Some("no mask".into()),
        _ => None,
    },
};

fn options<'a>() -> LoadOptions<'a> {
    LoadOptions::text(EngineConfig::new(ContextLength::Exactly(128)), None)
}

/// Plans the tiny model with a tower.
fn plan(backend: Recording, optional: bool) -> Result<LoadPlan, LoadError> {
    let model = Model::open(Path::new("synthetic:tiny-vision")).unwrap();
    let tower = model.tower(None).unwrap().unwrap();
    let vision = Some(VisionConfig { tower: &tower, patches: 1 << 16, optional });
    LoadPlan::new(&backend.machine(), &OTHERS, &model, &LoadOptions { vision, ..options() })
}

#[test]
fn an_op_that_the_back_end_lacks_is_refused_with_one_that_has_it() {
    for (support, optional) in [(NO_ATTENTION, true), (NO_TOWER, false)] {
        let refusal = plan(Recording { support, ..Recording::default() }, optional).err().unwrap();
        assert!(refusal.to_string().ends_with("--backend complete can"), "{refusal}");
    }
}

#[test]
fn a_stand_in_takes_only_the_models_that_the_devices_cannot_run() {
    let model = Model::open(Path::new("synthetic:tiny")).unwrap();
    for (support, expected) in [(NO_ATTENTION, "recording"), (NO_TOWER, "partial")] {
        let stand_in = Recording::default().machine().devices.pop();
        let machine =
            Machine { stand_in, ..Recording { support, ..Recording::default() }.machine() };
        let plan = LoadPlan::new(&machine, &OTHERS, &model, &options()).unwrap();
        assert_eq!(plan.placement.stages[0].device.backend.support().backend, expected);
        assert_eq!(plan.passed_over.is_some(), expected == "recording");
    }
}

#[test]
fn a_stand_in_takes_a_model_that_only_it_has_room_for() {
    let model = Model::open(Path::new("synthetic:tiny")).unwrap();
    let plan = |stand_in_bytes| {
        let with = |free_bytes| Recording { free_bytes, ..Recording::default() }.machine();
        let machine = Machine { stand_in: with(stand_in_bytes).devices.pop(), ..with(1000) };
        LoadPlan::new(&machine, &OTHERS, &model, &options())
    };
    assert!(plan(1 << 30).unwrap().passed_over.unwrap().needed_bytes().is_some());
    let refusal = plan(2000).err().unwrap();
    assert!(matches!(refusal, LoadError::Engine(TooLittleMemory { free: 1000, .. })), "{refusal}");
}

#[test]
fn an_optional_tower_is_left_out_if_it_cannot_run_or_does_not_fit() {
    assert!(plan(Recording::default(), true).unwrap().tower_left_out.is_none());
    let partial = Recording { support: NO_TOWER, ..Recording::default() };
    let left_out = plan(partial, true).unwrap().tower_left_out;
    assert!(matches!(left_out, Some(TowerLeftOut::Unsupported(_))));

    let small = || Recording { free_bytes: 200 << 20, ..Recording::default() };
    assert!(matches!(plan(small(), true).unwrap().tower_left_out, Some(TowerLeftOut::Memory(_))));
    assert!(matches!(plan(small(), false), Err(LoadError::Engine(_))));
}

#[test]
fn the_swap_space_stays_within_its_bytes_with_the_back_ends_padding() {
    const LIMIT: u64 = 64 << 20;
    let machine = Recording::default().machine();
    let model = Model::open(Path::new("synthetic:tiny")).unwrap();
    let plan = LoadPlan::new(&machine, &[], &model, &options()).unwrap();
    let mut loaded = plan.load(&|_| {}).unwrap();
    let packed_page = loaded.program.kv_token_bytes(KvDtype::Bf16) * PAGE_TOKENS as u64;

    let config = SwapConfig { kv_bytes: Some(LIMIT), ..SwapConfig::default() };
    let reservation = config.reserve(&mut loaded.engine).unwrap();
    let page = reservation.unit.page;
    assert!(page >= padded(packed_page));
    assert_eq!(reservation.granted.pages as u64, LIMIT / page);
    assert_eq!(reservation.bytes(reservation.granted), LIMIT / page * page);
}

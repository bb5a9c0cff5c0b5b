//! What becomes of speculation that was not asked for, where it would cost the model its place.

use std::path::Path;
use std::sync::Arc;

use ninfer_cpu::Cpu;
use ninfer_cuda::VirtualCard;
use ninfer_engine::{ContextLength, DraftCount, Drafter, EngineConfig, PoolConfig};
use ninfer_generation::{HeadLeftOut, LoadError, LoadOptions, LoadPlan, SpeculationConfig};
use ninfer_models::{DraftVocab, Model};
use ninfer_placement::{AGENT_CONTEXT, Device, Machine};
use ninfer_program::{GatherRows, Op, Support};
use ninfer_weights::Format;

use crate::recording::Recording;

pub(crate) const AUTO: SpeculationConfig = SpeculationConfig {
    drafter: Drafter::Both,
    mtp_vocab: DraftVocab::Full,
    tokens: 7,
    count: DraftCount::Measured,
    optional: true,
};

fn plan(
    machine: &Machine,
    model: &Model,
    engine: EngineConfig,
    speculation: Option<SpeculationConfig>,
) -> Result<LoadPlan, LoadError> {
    let options = LoadOptions { speculation, ..LoadOptions::text(engine, Some(Format::Q4)) };
    LoadPlan::new(machine, &[], model, &options)
}

fn card(mib: u64) -> Machine {
    let cpu = Arc::new(Cpu::new(Some(1), None).unwrap());
    let card = VirtualCard::new("89", mib << 20).unwrap().with_host(cpu);
    Machine::new(vec![Device::new(Arc::new(card)).unwrap()], 32 << 30)
}

#[test]
fn it_costs_no_weights_on_the_card_and_little_of_anything_else() {
    let model = Model::open(Path::new("synthetic:qwen3.6-27b")).unwrap();
    let alone = EngineConfig::new(ContextLength::Largest { least: 2048, most: 262_144 });
    let server = EngineConfig { pool: Some(PoolConfig::default()), ..alone };
    let mut drafters = Vec::new();
    for mib in [16_000, 17_500, 24_000] {
        for engine in [alone, server] {
            let plain = plan(&card(mib), &model, engine, None).unwrap().placement;
            let auto = plan(&card(mib), &model, engine, Some(AUTO)).unwrap();
            let (with, without) = (auto.placement.capacity, plain.capacity);
            assert!(100 * auto.placement.absent_bytes() <= 101 * plain.absent_bytes(), "{mib}");
            assert!(with.context >= without.context.min(AGENT_CONTEXT), "{mib}");
            assert!(4 * with.context >= 3 * without.context && 4 * with.spans >= 3 * without.spans);

            let drafter = auto.speculation.map(|speculation| speculation.drafter);
            let says_so = matches!(auto.head_left_out, Some(HeadLeftOut::Memory));
            assert_eq!(says_so, drafter != Some(Drafter::Both), "{mib}");
            assert!(mib < 24_000 || drafter == Some(Drafter::Both), "{mib}");
            drafters.push(drafter);
        }
    }
    assert!(drafters.contains(&Some(Drafter::Ngram)), "{drafters:?}");
}

#[test]
fn a_model_that_only_just_fits_loads_without_it() {
    let model = Model::open(Path::new("synthetic:tiny")).unwrap();
    let engine = EngineConfig::new(ContextLength::Exactly(128));
    let roomy = plan(&Recording::default().machine(), &model, engine, None).unwrap();
    let tight = Recording { free_bytes: roomy.placement.bytes(), ..Recording::default() }.machine();
    let auto = plan(&tight, &model, engine, Some(AUTO)).unwrap();
    assert!(auto.speculation.is_none() && auto.placement.capacity == roomy.placement.capacity);
    let asked = SpeculationConfig { optional: false, ..AUTO };
    assert!(plan(&tight, &model, engine, Some(asked)).is_err());
}

#[test]
fn it_never_takes_the_last_snapshot() {
    let model = Model::open(Path::new("synthetic:qwen3.6-27b")).unwrap();
    let pool = PoolConfig { sequences: Some(4), ..PoolConfig::default() };
    let engine =
        EngineConfig { pool: Some(pool), ..EngineConfig::new(ContextLength::Exactly(4096)) };
    let snapshots = |free_bytes, speculation| {
        let machine = Recording { free_bytes, ..Recording::default() }.machine();
        let capacity = plan(&machine, &model, engine, speculation).unwrap().placement.capacity;
        capacity.slots - capacity.spans
    };
    let least = PoolConfig { snapshots: Some(0), tokens: Some(4096), ..pool };
    let roomy = Recording { free_bytes: 1 << 40, ..Recording::default() }.machine();
    let least = plan(&roomy, &model, EngineConfig { pool: Some(least), ..engine }, None).unwrap();
    let mut with_one = 0;
    for spare_mib in (0..2000).step_by(50) {
        let free_bytes = least.placement.bytes() + (spare_mib << 20);
        let plain = snapshots(free_bytes, None);
        assert!(plain == 0 || snapshots(free_bytes, Some(AUTO)) > 0, "{spare_mib}");
        with_one += usize::from(plain == 1);
    }
    assert!(with_one > 0);
}

#[test]
fn a_head_that_the_back_end_cannot_run_is_left_out() {
    let support = Support {
        has_kernels: |_| true,
        backend: "partial",
        lacks: |op| {
            let is_of_head = matches!(op, Op::Gather(op) if op.rows == GatherRows::PreviousHidden);
            is_of_head.then(|| "hidden states".into())
        },
    };
    let machine = Recording { support, ..Recording::default() }.machine();
    let model = Model::open(Path::new("synthetic:tiny")).unwrap();
    let engine = EngineConfig::new(ContextLength::Exactly(128));
    let auto = plan(&machine, &model, engine, Some(AUTO)).unwrap();
    assert!(matches!(auto.head_left_out, Some(HeadLeftOut::Unusable(_))));
    assert_eq!(auto.speculation.unwrap().drafter, Drafter::Ngram);
    auto.load(&|_| {}).unwrap();
}

//! Plans for a card that is too small: what becomes of the tower, and what a refusal advises.

use std::path::Path;
use std::sync::Arc;

use ninfer_cpu::Cpu;
use ninfer_cuda::VirtualCard;
use ninfer_engine::{ContextLength, EngineConfig, SwapConfig};
use ninfer_generation::{LoadError, LoadOptions, LoadPlan, TowerLeftOut, VisionConfig};
use ninfer_models::Model;
use ninfer_placement::{Device, Machine};
use ninfer_weights::Format;

const GIB: u64 = 1 << 30;

fn plan(card: u64, host: u64, options: &LoadOptions<'_>) -> Result<LoadPlan, LoadError> {
    let cpu = Arc::new(Cpu::new(Some(1), None).unwrap());
    let card = VirtualCard::new("89", card * GIB).unwrap().with_host(cpu);
    let machine = Machine::new(vec![Device::new(Arc::new(card)).unwrap()], host * GIB);
    LoadPlan::new(&machine, &[], &model(), options)
}

fn model() -> Model {
    Model::open(Path::new("synthetic:qwen3.6-27b-vision")).unwrap()
}

fn options<'a>(quantize: Format) -> LoadOptions<'a> {
    let context = ContextLength::Largest { least: 64, most: 262_144 };
    LoadOptions::text(EngineConfig::new(context), Some(quantize))
}

#[test]
fn an_optional_tower_displaces_weights_unless_it_would_crowd_the_card() {
    let tower = model().tower(None).unwrap().unwrap();
    let left_out = |card, optional| {
        let vision = Some(VisionConfig { tower: &tower, patches: 16_384, optional });
        let plan = plan(card, 32, &LoadOptions { vision, ..options(Format::Q4) }).unwrap();
        assert!(plan.placement.host_weights().mlps > 0);
        matches!(plan.tower_left_out, Some(TowerLeftOut::Memory(_)))
    };
    assert_eq!([left_out(12, true), left_out(5, true), left_out(5, false)], [false, true, false]);
}

#[test]
fn an_optional_tower_is_left_out_if_it_alone_makes_dense_weights_stream() {
    let tower = model().tower(None).unwrap().unwrap();
    let text = LoadOptions::text(EngineConfig::new(ContextLength::Exactly(8192)), Some(Format::Q4));
    let outcome = |optional| {
        let vision = Some(VisionConfig { tower: &tower, patches: 16_384, optional });
        let plan = plan(15, 32, &LoadOptions { vision, ..text }).unwrap();
        let is_left_out = matches!(plan.tower_left_out, Some(TowerLeftOut::Memory(_)));
        (is_left_out, plan.placement.host_weights().dense() > 0)
    };
    assert_eq!([outcome(true), outcome(false)], [(true, false), (false, true)]);
}

#[test]
fn a_refusal_names_a_quantisation_that_fits_only_with_a_short_context() {
    let said = plan(3, 32, &options(Format::Bf16)).err().unwrap().to_string();
    let (_, advice) = said.split_once("use --quantize ").expect(&said);
    let mut targets = [Format::Q8, Format::Q6, Format::Q5, Format::Q4].into_iter();
    let named = targets.find(|format| advice.starts_with(&format!("{format},"))).unwrap();
    let placement = plan(3, 32, &options(named)).unwrap().placement;
    let context = format!("but only {} tokens of context", placement.capacity.context);
    assert!(placement.is_context_short && said.ends_with(&context), "{said}");
}

#[test]
fn a_refusal_names_the_step_or_the_batch_only_if_one_is_given() {
    let named = |engine| {
        let said =
            plan(11, 32, &LoadOptions::text(engine, Some(Format::Q4))).err().unwrap().to_string();
        ["lower --prefill-chunk", "lower --batch"].map(|flag| said.contains(flag))
    };
    let config = EngineConfig::new(ContextLength::Exactly(65_536));
    assert_eq!(named(EngineConfig { step_tokens: Some(65_536), ..config }), [true, false]);
    assert_eq!(named(EngineConfig { sequences: 32, ..config }), [false, true]);
}

#[test]
fn a_refusal_names_the_best_quantisation_that_fits() {
    let refusal = |host, options| plan(12, host, &options).err().unwrap().to_string();
    let said = refusal(14, options(Format::Bf16));
    assert!(said.contains("MiB short; use --quantize q6, which fits"), "{said}");
    assert!(said.contains("MiB of host memory beside the card's, and"), "{said}");
    let fits =
        |format| plan(12, 14, &options(format)).is_ok_and(|it| !it.placement.is_context_short);
    assert!(fits(Format::Q6) && !fits(Format::Q8));

    let said = refusal(4, options(Format::Q4));
    assert!(said.contains("MiB short; take a file of "), "{said}");
    let swap = SwapConfig { kv_bytes: Some(28 * GIB), ..SwapConfig::default() };
    let said = refusal(32, LoadOptions { swap, ..options(Format::Q4) });
    assert!(said.contains("lower --host-kv-mib"), "{said}");
}

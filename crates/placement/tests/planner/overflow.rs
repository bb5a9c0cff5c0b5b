//! GPUs that cannot offload, so that the processor runs the layers which they have no room for.

use std::fmt::Write;
use std::sync::Arc;

use fastrand::Rng;
use ninfer_cpu::{Cpu, Isa};
use ninfer_engine::{ContextLength, EngineConfig};
use ninfer_placement::{AGENT_CONTEXT, Device, Error, Lack, Machine, Placement, Request, Stage};
use ninfer_program::{Backend, Capacity, Executor, Program, Support};

use crate::{DENSE, EXPERTS, GIB, MIB, alone, place, program, server};

/// It needs only a program's packed sizes, so that no change to a kernel changes these plans.
struct PlainGpu {
    shares_memory: bool,
}

impl Backend for PlainGpu {
    fn description(&self) -> String {
        "a GPU".into()
    }

    fn support(&self) -> Support {
        Support::everything("gpu")
    }

    fn free_memory(&self) -> Result<u64, ninfer_program::Error> {
        unreachable!("a plan reads no free memory")
    }

    fn pins_host_memory(&self) -> bool {
        self.shares_memory
    }

    fn footprint(&self, program: &Program, capacity: &Capacity) -> u64 {
        program.weight_bytes() + program.cache_bytes(capacity) + program.buffer_bytes(capacity)
    }

    fn preferred_step_tokens(&self) -> usize {
        512
    }

    fn load(
        &self,
        _: &Program,
        _: &Capacity,
        _: &(dyn Fn(u64) + Sync),
    ) -> Result<Box<dyn Executor>, ninfer_program::Error> {
        unreachable!("a plan loads nothing")
    }
}

fn machine_of(gpus: &[u64], shares_memory: bool, host_bytes: u64) -> Machine {
    let backend = Arc::new(PlainGpu { shares_memory });
    let device = |(number, &free_bytes)| Device {
        backend: backend.clone(),
        number,
        free_bytes,
        is_capped: false,
    };
    Machine {
        processor: Some(Arc::new(Cpu::new(Some(8), Some(Isa::Portable)).unwrap())),
        ..Machine::new(gpus.iter().enumerate().map(device).collect(), host_bytes)
    }
}

fn cards(sizes: &[u64], host_bytes: u64) -> Machine {
    machine_of(sizes, false, host_bytes)
}

fn overflow_layers(placement: &Placement) -> usize {
    placement.overflow.as_ref().map_or(0, |overflow| overflow.layers)
}

#[test]
fn each_model_on_each_card() {
    let mut text = String::new();
    for (name, work, config) in
        [(DENSE, "alone", alone()), (DENSE, "served", server()), (EXPERTS, "alone", alone())]
    {
        for sizes in [&[4][..], &[8], &[12], &[16], &[24], &[8, 4]] {
            let bytes: Vec<_> = sizes.iter().map(|size| size * GIB).collect();
            let placement = place(&program(name), config, &cards(&bytes, 32 * GIB)).unwrap();
            let [devices, host] = placement.summary();
            let Capacity { spans, slots, .. } = placement.capacity;
            writeln!(text, "{name}, {work}, {sizes:?} GiB: {spans} sequences, {slots} slots")
                .unwrap();
            writeln!(text, "  {devices}\n  {host}").unwrap();
        }
    }
    insta::assert_snapshot!(text);
}

#[test]
fn no_plan_passes_a_budget_or_loses_a_layer() {
    let programs = ["small", "small-moe"].map(program);
    let mut rng = Rng::with_seed(3);
    let [mut overflowed, mut refused] = [0, 0];
    for _ in 0..100 {
        let program = rng.choice(&programs).unwrap();
        let exact = EngineConfig::new(ContextLength::Exactly(rng.usize(2..80_000)));
        let config = rng.choice([alone(), server(), exact]).unwrap();
        let config = EngineConfig { tower_bytes: rng.u64(..50 * MIB), ..config };
        let sizes: Vec<_> = (0..rng.usize(1..=2)).map(|_| rng.u64(100 * MIB..600 * MIB)).collect();
        let shares_memory = rng.bool();
        let machine = machine_of(&sizes, shares_memory, rng.u64(..3 * GIB));
        let Ok(placement) = place(program, config, &machine) else {
            refused += 1;
            continue;
        };
        let capacity = &placement.capacity;
        assert!(config.contexts().contains(&capacity.context), "{config:?}");
        let mut next_layer = overflow_layers(&placement);
        let mut tower_bytes = config.tower_bytes;
        let mut pinned = 0;
        for Stage { device, program, layers, .. } in &placement.stages {
            let bytes = device.backend.footprint(program, capacity) + tower_bytes;
            assert!(bytes <= device.free_bytes && layers.start == next_layer);
            (next_layer, tower_bytes) = (layers.end, 0);
            pinned += if shares_memory { bytes } else { 0 };
        }
        assert_eq!(next_layer, program.cuts().len());
        if let Some(overflow) = &placement.overflow {
            let bytes = overflow.backend.footprint(&overflow.program, capacity);
            assert!(bytes + pinned < machine.host_bytes, "{:#?}", placement.summary());
            overflowed += 1;
        }
    }
    assert!(overflowed >= 20 && refused >= 5, "{overflowed} overflowed, {refused} refused");
}

#[test]
fn a_larger_card_never_gets_fewer_layers_and_each_keeps_an_agents_context() {
    let program = program("small");
    for config in [alone(), server()] {
        let layers = (380..1300).step_by(40).map(|mebibytes| {
            let placement = place(&program, config, &cards(&[mebibytes * MIB], 8 * GIB)).unwrap();
            assert!(placement.capacity.context >= AGENT_CONTEXT, "{mebibytes}");
            overflow_layers(&placement)
        });
        let layers: Vec<_> = layers.collect();
        assert!(layers.iter().rev().is_sorted() && layers[0] > 12, "{layers:?}");
        assert_eq!(layers.last(), Some(&0));
    }
}

#[test]
fn memory_that_a_gpu_shares_with_the_host_counts_once() {
    let program = program(DENSE);
    let on = |shares_memory, gpu, host| {
        place(&program, alone(), &machine_of(&[gpu * GIB], shares_memory, host * GIB))
    };
    assert!(on(false, 8, 14).unwrap().overflow.is_some());
    let Err(Error::TooLarge(shortfall)) = on(true, 8, 14) else { panic!("it fits") };
    assert!(matches!(shortfall.lack, Lack::Host { .. }), "{shortfall}");
    // The driver lets the GPU have only a part of the memory.
    assert_eq!(on(true, 8, 24).unwrap().summary(), on(false, 8, 24).unwrap().summary());
    // Here it may have all, so the processor has nothing to add.
    let placement = on(true, 16, 16).unwrap();
    assert!(placement.is_plain() && placement.is_context_short);
}

#[test]
fn layers_that_leave_only_for_the_context_come_with_the_one_that_keeps_them() {
    let (program, machine) = (program(DENSE), cards(&[16 * GIB], 32 * GIB));
    let request = Request { program: &program, config: alone(), swap_bytes: 0 };
    let placement = request.place(&machine).unwrap();
    let advised = request.unstreamed_context(&machine, &placement).unwrap();
    let layers = |context| {
        let config = EngineConfig::new(ContextLength::Exactly(context));
        overflow_layers(&place(&program, config, &machine).unwrap())
    };
    assert_eq!([layers(advised), layers(advised + 1024)], [0, 1]);
}

#[test]
fn a_refusal_names_the_memory_that_is_short_and_the_context_that_fits() {
    let program = program(DENSE);
    let with = |context, card, host| {
        place(&program, EngineConfig::new(ContextLength::Exactly(context)), &cards(&[card], host))
    };
    let shortfall = |context, card, host| match with(context, card, host) {
        Err(Error::TooLarge(shortfall)) => shortfall,
        _ => panic!("it fits"),
    };
    assert!(matches!(shortfall(4096, 300 * MIB, 32 * GIB).lack, Lack::Card { .. }));
    let too_long = shortfall(200_000, 8 * GIB, 12 * GIB);
    assert!(matches!(too_long.lack, Lack::Host { .. }), "{too_long}");
    let largest = too_long.largest_context.unwrap();
    assert!(with(largest, 8 * GIB, 12 * GIB).is_ok());
    assert!(with(largest + 64, 8 * GIB, 12 * GIB).is_err());
}

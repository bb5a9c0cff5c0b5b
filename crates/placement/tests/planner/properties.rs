//! What holds for every plan.

use fastrand::Rng;
use ninfer_engine::{ContextLength, EngineConfig, PoolConfig};
use ninfer_models::{DraftVocab, ProgramOptions};
use ninfer_placement::{
    AGENT_CONTEXT, Device, Error, Lack, Machine, Placement, Request, USABLE_CONTEXT,
};
use ninfer_program::{KvDtype, Program};

use crate::{DENSE, EXPERTS, GIB, MIB, alone, card, machine, place, program, program_with, server};

/// These plan quickly, since they have few layers. Each takes about a gibibyte with its context.
const SMALL: [&str; 2] = ["small", "small-moe"];

fn any_config(rng: &mut Rng, program: &Program) -> EngineConfig {
    let pool = PoolConfig { sequences: rng.bool().then(|| rng.usize(1..9)), ..Default::default() };
    let context = match rng.u8(..3) {
        0 => ContextLength::Exactly(rng.usize(2..80_000)),
        1 => ContextLength::Largest { least: 100, most: rng.usize(100..5000) },
        _ => ContextLength::Largest { least: rng.usize(2..50_000), most: 262_144 },
    };
    EngineConfig {
        step_tokens: (rng.u8(..4) == 0).then(|| 128 * rng.usize(1..20)),
        drafts: if program.has_mtp_pass() { 3 } else { 0 },
        kv: rng.choice(KvDtype::ALL).unwrap(),
        tower_bytes: if rng.bool() { rng.u64(..100 * MIB) } else { 0 },
        pool: rng.bool().then_some(pool),
        snapshots: rng.bool(),
        ..EngineConfig::new(context)
    }
}

/// Asks the back ends again, and trusts none of the plan's own sums.
fn check_budgets(placement: &Placement, request: &Request<'_>, machine: &Machine) {
    let capacity = &placement.capacity;
    let mut tower_bytes = request.config.tower_bytes;
    let mut host_bytes = 0;
    for (stage, device) in placement.stages.iter().zip(&machine.devices) {
        let bytes = device.backend.footprint(&stage.program, capacity) + tower_bytes;
        assert!(bytes == stage.bytes && bytes <= device.free_bytes, "{:#?}", placement.summary());
        host_bytes += device.backend.host_footprint(&stage.program, capacity);
        tower_bytes = 0;
    }
    let is_within_host = host_bytes + request.swap_bytes < machine.host_bytes;
    assert!(placement.host_weights() == Default::default() || is_within_host);
}

#[test]
fn no_plan_passes_a_budget_or_overrules_a_flag() {
    let drafting = ProgramOptions { draft: Some(DraftVocab::Full), ..Default::default() };
    let programs = SMALL.map(|name| [program(name), program_with(name, drafting)]);
    let mut rng = Rng::with_seed(1);
    let [mut offloaded, mut refused] = [0, 0];
    for _ in 0..120 {
        let program = rng.choice(programs.as_flattened()).unwrap();
        let config = any_config(&mut rng, program);
        let cards = (0..rng.usize(1..=2)).map(|number| {
            let free_bytes = rng.u64(300 * MIB..GIB);
            Device { free_bytes, is_capped: rng.bool(), ..card(number, 8 * GIB) }
        });
        let machine = Machine::new(cards.collect(), rng.u64(..2 * GIB));
        let swap_bytes = if rng.bool() { rng.u64(..200 * MIB) } else { 0 };
        let request = Request { program, config, swap_bytes };
        let Ok(placement) = request.place(&machine) else {
            refused += 1;
            continue;
        };
        check_budgets(&placement, &request, &machine);
        offloaded += usize::from(placement.host_weights().streamed() > 0);

        let capacity = placement.capacity;
        assert!(config.contexts().contains(&capacity.context), "{config:?}");
        assert_eq!(capacity.kv, config.kv);
        if let Some(step) = config.step_tokens {
            assert!([step, capacity.context].contains(&capacity.tokens), "{config:?}");
        }
        if let Some(sequences) = config.pool.and_then(|pool| pool.sequences) {
            assert_eq!(capacity.spans, sequences);
        }
        let layers: usize = placement.stages.iter().map(|stage| stage.layers.len()).sum();
        assert_eq!(layers, program.cuts().len());
    }
    assert!(offloaded >= 20 && refused >= 5, "{offloaded} offloaded, {refused} refused");
}

#[test]
fn more_memory_never_offloads_more() {
    let mut rng = Rng::with_seed(2);
    for name in SMALL {
        let program = program(name);
        for (config, is_capped) in [(alone(), true), (server(), false)] {
            // One kind of card, so that only the free memory differs.
            let card = Device { is_capped, ..card(0, 24 * GIB) };
            let mut free_bytes = 600 * MIB;
            let mut offloaded = 0;
            let mut last = (u64::MAX, 0);
            while free_bytes < 1400 * MIB {
                let machine = Machine::new(vec![Device { free_bytes, ..card.clone() }], 32 * GIB);
                let placement = place(&program, config, &machine).unwrap();
                let context = placement.capacity.context.min(AGENT_CONTEXT);
                let now = (placement.host_weights().streamed(), context);
                // Weights make way once, for the whole of an agent's context.
                let has_reached_it = last.1 < AGENT_CONTEXT && now.1 == AGENT_CONTEXT;
                assert!(
                    (now.0 <= last.0 || has_reached_it) && now.1 >= last.1,
                    "{name}, {free_bytes}: {last:?}, {now:?}"
                );
                last = now;
                offloaded += usize::from(now.0 > 0);
                free_bytes += if rng.bool() { rng.u64(..60 * MIB) } else { rng.u64(..4 * MIB) };
            }
            assert!(last == (0, AGENT_CONTEXT) && offloaded >= 5, "{name}: {last:?}, {offloaded}");
        }
    }
}

#[test]
fn a_model_that_fits_gets_what_the_engine_alone_would_give_it() {
    for (name, size) in [("small", 6), (DENSE, 24), (EXPERTS, 32)] {
        let program = program(name);
        let card = Device { is_capped: false, ..card(0, size * GIB) };
        for config in [alone(), server()] {
            let placement = place(&program, config, &Machine::new(vec![card.clone()], 0)).unwrap();
            assert!(placement.is_plain());
            assert_eq!(placement.capacity, config.fit(&*card.backend, &program).unwrap());
        }
    }
}

#[test]
fn only_the_context_that_a_run_can_use_displaces_weights() {
    let program = program(DENSE);
    let plan = |least, most| {
        let config = EngineConfig::new(ContextLength::Largest { least, most });
        let placement = place(&program, config, &machine(&[12], 32 * GIB)).unwrap();
        (placement.capacity.context, placement.host_weights().streamed())
    };
    let [bounded, open, long] = [plan(50, 600), plan(50, 262_144), plan(40_000, 262_144)];
    assert_eq!([bounded.0, open.0, long.0], [600, AGENT_CONTEXT, 48_192]);
    assert!(bounded.1 + GIB < open.1 && open.1 < long.1);
}

#[test]
fn weights_do_not_all_leave_for_a_context_that_stays_short() {
    let program = program(DENSE);
    // Twelve sequences take as much KV cache for a token as one of a 13B without grouped queries.
    let plan = |size, context| {
        let config = EngineConfig { sequences: 12, ..EngineConfig::new(context) };
        let placement = place(&program, config, &machine(&[size], 32 * GIB)).unwrap();
        (placement.capacity.context, placement.host_weights().streamed())
    };
    let (context, streamed) = plan(24, alone().context);
    assert!((USABLE_CONTEXT..AGENT_CONTEXT).contains(&context) && streamed == 0, "{context}");
    assert_eq!(plan(16, alone().context), plan(16, ContextLength::Exactly(USABLE_CONTEXT)));
    assert!((1024..USABLE_CONTEXT).contains(&plan(8, alone().context).0));
    assert_eq!(plan(16, ContextLength::Largest { least: 9000, most: 262_144 }).0, 11_048);
}

#[test]
fn the_context_that_is_advised_is_the_longest_that_streams_no_dense_weights() {
    let program = program(DENSE);
    let plan = |size, context| {
        let config = EngineConfig { context, ..server() };
        let request = Request { program: &program, config, swap_bytes: 0 };
        let machine = machine(&[size], 32 * GIB);
        let placement = request.place(&machine).unwrap();
        (placement.host_weights().dense() > 0, request.unstreamed_context(&machine, &placement))
    };
    let (true, Some(advised)) = plan(15, server().context) else { panic!("there is no advice") };
    assert_eq!(plan(15, ContextLength::Exactly(advised)), (false, None));
    assert_eq!(plan(15, ContextLength::Exactly(advised + 1024)), (true, None));
    assert_eq!([12, 24].map(|size| plan(size, server().context)), [(true, None), (false, None)]);
}

#[test]
fn a_short_host_shortens_the_context_and_then_refuses_with_the_true_shortfall() {
    let program = program(DENSE);
    let on = |host_bytes| place(&program, alone(), &machine(&[6], host_bytes));
    let Err(Error::TooLarge(shortfall)) = on(9 * GIB) else { panic!("it fits") };
    let Lack::Host { needed, free } = shortfall.lack else { panic!("{shortfall}") };
    assert!(on(9 * GIB + needed - free - 1).is_err());
    assert!(on(9 * GIB + needed - free).unwrap().is_context_short);
    assert!(!on(12 * GIB + needed - free).unwrap().is_context_short);
}

#[test]
fn a_context_that_no_offload_makes_room_for_is_refused_with_the_largest() {
    let program = program(DENSE);
    let with = |context| {
        let config = EngineConfig::new(ContextLength::Exactly(context));
        place(&program, config, &machine(&[8], 32 * GIB))
    };
    let Err(Error::TooLarge(shortfall)) = with(200_000) else { panic!("it fits") };
    assert!(matches!(shortfall.lack, Lack::Card { .. }), "{shortfall}");
    let largest = shortfall.largest_context.unwrap();
    assert!(with(largest).is_ok() && with(largest + 64).is_err());
}

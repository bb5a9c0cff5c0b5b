//! Prompts' shares of the steps, on simulated machines.

use ninfer_engine::SequenceId;

use crate::simulated::{CPU, H200, MACHINES, MIXED, OFFLOADED, RTX_3090, Simulation, Traffic};

/// Reads a prompt while one reply is written, as the first thing that an engine does. Returns the two
/// sequences, and the milliseconds of each step.
fn read_beside_a_reply(simulation: &mut Simulation, prompt: usize) -> ([SequenceId; 2], Vec<f64>) {
    let reply = simulation.request(20);
    let reply = simulation.engine.add(reply).unwrap();
    simulation.engine.step().unwrap();
    let request = simulation.request(prompt);
    let id = simulation.engine.add(request).unwrap();
    simulation.engine.admit().unwrap();
    let mut steps = Vec::new();
    while simulation.engine.computed_tokens(id) < prompt {
        let began = simulation.millis();
        simulation.engine.step().unwrap();
        steps.push(simulation.millis() - began);
    }
    ([reply, id], steps)
}

fn percentile(mut steps: Vec<f64>, percent: usize) -> f64 {
    steps.sort_by(f64::total_cmp);
    steps[(steps.len() * percent).div_ceil(100) - 1]
}

#[test]
fn mixed_load_gets_smooth_and_keeps_its_throughput() {
    for (costs, most_gap) in [(H200, 35.0), (RTX_3090, 100.0), (CPU, 800.0), (OFFLOADED, 300.0)] {
        for seed in 0..2 {
            let full = Simulation::new(costs, seed).serve(MIXED);
            let paced = Simulation::new(costs, seed).paced().serve(MIXED);
            let (gap, slowdown) = (paced.gap(99), paced.millis / full.millis);
            assert!(gap < most_gap && slowdown < 1.1, "{}: {gap} ms, {slowdown}", costs.name);
        }
    }
}

#[test]
fn a_long_prompt_neither_stalls_a_reply_nor_starves() {
    // On the last two, these are the times of the least step and of a full one, deep in the prompt.
    let machines = [(H200, 35.0), (RTX_3090, 200.0), (CPU, 2000.0), (OFFLOADED, 500.0)];
    for (costs, most_gap) in machines {
        // The engine's guess at attention's cost may be out either way.
        for attention_depth in [30_000.0, 80_000.0, 200_000.0] {
            let costs = costs.with_attention_depth(attention_depth);
            let [full, paced] = [Simulation::new(costs, 0), Simulation::new(costs, 0).paced()]
                .map(|mut simulation| read_beside_a_reply(&mut simulation, 60_000).1);
            let slowdown = paced.iter().sum::<f64>() / full.iter().sum::<f64>();
            let gap = percentile(paced.clone(), 99);
            assert!(gap < most_gap && slowdown < 1.4, "{costs:?}: {gap} ms, {slowdown}");
        }
    }
}

#[test]
fn steps_are_whole_tiles_and_full_when_nothing_decodes() {
    for costs in MACHINES {
        let mut simulation = Simulation::new(costs, 0).paced();
        let ids = read_beside_a_reply(&mut simulation, 10_000).0;
        let steps = std::mem::take(&mut simulation.world().steps);
        let is_whole = |rows: &usize| rows.is_multiple_of(128) || rows.is_power_of_two();
        assert!(steps[1..steps.len() - 1].iter().all(is_whole), "{}: {steps:?}", costs.name);

        ids.into_iter().for_each(|id| simulation.engine.finish(id));
        simulation.serve(Traffic { requests: 4, clients: 4, prompt: 9000, output: 1 });
        let steps = simulation.world().steps.clone();
        let full = simulation.engine.capacity().tokens;
        assert!(steps[..steps.len() - 1].iter().all(|&rows| rows == full), "{steps:?}");
    }
}

#[test]
fn steps_shrink_again_after_the_machine_was_slow() {
    let mut simulation = Simulation::new(OFFLOADED, 0).paced();
    assert!(simulation.serve(MIXED).gap(99) > 200.0);
    simulation.world().costs = H200;
    simulation.serve(MIXED);
    let gap = simulation.serve(MIXED).gap(99);
    assert!(gap < 35.0, "{gap}");
}

#[test]
fn a_machine_that_has_become_slower_is_not_given_larger_steps() {
    let traffic = Traffic { requests: 8, clients: 3, prompt: 1000, output: 100 };
    let mut simulation = Simulation::new(CPU, 0).paced();
    let before = simulation.serve(traffic).gap(100);
    simulation.world().slowness = 1.5;
    let after = simulation.serve(traffic).gap(100);
    assert!(after < 3.0 * before && before < 2000.0, "{before} and {after}");
}

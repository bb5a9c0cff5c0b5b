//! The number of draft tokens, on simulated machines.

use ninfer_engine::{DraftCount, Drafter};

use crate::simulated::{
    CPU, Costs, H200, MACHINES, MIXED, RTX_3090, SMALL_MODEL, Simulation, Text, Traffic,
};

const ALONE: Traffic = Traffic { requests: 4, clients: 1, prompt: 200, output: 300 };
const FEW: Traffic = Traffic { requests: 16, clients: 4, ..ALONE };
const MANY: Traffic = Traffic { requests: 48, clients: 24, ..ALONE };
const LONG_PROMPTS: Traffic = Traffic { requests: 12, clients: 2, prompt: 12_000, output: 10 };

fn measured(costs: Costs, seed: u64) -> Simulation {
    Simulation::new(costs, seed).drafting(Drafter::Both, DraftCount::Measured)
}

/// The rate with measured drafts, as a multiple of the plain one.
fn speedup(costs: Costs, text: Text, accuracy: f64, traffic: Traffic, seed: u64) -> f64 {
    let [plain, drafted] = [Simulation::new(costs, seed), measured(costs, seed)]
        .map(|simulation| simulation.writing(text, accuracy).serve(traffic).millis);
    plain / drafted
}

#[test]
fn drafts_never_lose_three_percent() {
    let cases = [(Text::New, 0.0), (Text::Misleading, 0.0), (Text::New, 0.3), (Text::New, 0.6)];
    for (seed, costs) in (0..).zip(MACHINES) {
        for (text, accuracy) in cases {
            for traffic in [ALONE, FEW, MANY, LONG_PROMPTS] {
                let speedup = speedup(costs, text, accuracy, traffic, seed);
                assert!(
                    speedup > 0.97,
                    "{}, {text:?}, {accuracy}, {traffic:?}: {speedup}",
                    costs.name
                );
            }
        }
    }
}

#[test]
fn good_drafts_gain_about_as_much_as_a_fixed_number_would() {
    for (seed, costs) in (0..).zip(MACHINES) {
        for (drafter, text, accuracy) in
            [(Drafter::Mtp, Text::New, 0.8), (Drafter::Ngram, Text::Copied, 0.0)]
        {
            for traffic in [ALONE, FEW, MANY] {
                let fixed = Simulation::new(costs, seed).drafting(drafter, DraftCount::Fixed);
                let [fixed, measured] = [fixed, measured(costs, seed)]
                    .map(|simulation| simulation.writing(text, accuracy).serve(traffic).millis);
                let ratio = fixed / measured;
                assert!(ratio > 0.85, "{}, {text:?}, {traffic:?}: {ratio}", costs.name);
            }
        }
    }
}

#[test]
fn the_first_short_reply_gains_from_a_good_head_and_loses_little_to_a_bad_one() {
    let first = Traffic { requests: 1, ..ALONE };
    for costs in [H200, RTX_3090, SMALL_MODEL, CPU] {
        let mean = |accuracy| {
            (0..20).map(|seed| speedup(costs, Text::New, accuracy, first, seed)).sum::<f64>() / 20.0
        };
        let (good, bad) = (mean(0.8), mean(0.0));
        assert!(good > 1.1 && bad > 0.97, "{}: {good}, {bad}", costs.name);
    }
}

#[test]
fn a_head_that_has_rested_takes_up_drafting_within_the_same_reply() {
    let mut simulation = measured(H200, 0);
    let request = simulation.request(500);
    let id = simulation.engine.add(request).unwrap();
    let mut drafted_in = |tokens, accuracy| {
        simulation.world().head_accuracy = accuracy;
        simulation.engine.admit().unwrap();
        let before = simulation.engine.draft_stats(id).drafted;
        for _ in 0..tokens {
            simulation.engine.step().unwrap();
        }
        simulation.engine.draft_stats(id).drafted - before
    };
    let counts = [(1000, 0.0), (1000, 0.8)].map(|(tokens, accuracy)| drafted_in(tokens, accuracy));
    assert!(counts[0] < 100 && counts[1] > 600, "{counts:?}");
    assert!(simulation.world().passes_with_gaps > 100);
}

#[test]
fn mixed_load_stays_smooth_with_good_drafts_and_bad() {
    let plain = Simulation::new(H200, 0).paced().serve(MIXED);
    for accuracy in [0.0, 0.8] {
        let drafted = measured(H200, 0).paced().writing(Text::New, accuracy).serve(MIXED);
        let (gap, speedup) = (drafted.gap(99), plain.millis / drafted.millis);
        assert!(gap < 40.0 && speedup > 0.97, "{accuracy}: {gap} ms, {speedup}");
    }
}

#[test]
fn drafts_that_were_asked_for_are_fixed_alone_and_measured_in_a_batch() {
    let asked = || Simulation::new(CPU, 0).drafting(Drafter::Mtp, DraftCount::FixedWhenFew);
    let mut alone = asked();
    alone.serve(Traffic { requests: 1, ..ALONE });
    assert!(alone.world().steps[1..].iter().all(|&rows| rows == 8));

    let mut batch = asked();
    batch.serve(MANY);
    let plain_steps = batch.world().steps.iter().filter(|&&rows| rows == MANY.clients).count();
    assert!(plain_steps > MANY.output, "{plain_steps}");
}

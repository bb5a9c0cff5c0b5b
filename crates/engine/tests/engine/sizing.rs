//! The plan fits what is free, or says how far it falls short.

use ninfer_engine::{Context, Demand};

use crate::hashing::{Hashing, program};

/// The context and the tokens in a step.
fn fit(free_mib: u64, context: Context) -> Result<(usize, usize), String> {
    let capacity = Demand::new(context).fit(&Hashing { free_mib }, &program(false));
    capacity.map(|capacity| (capacity.context, capacity.tokens)).map_err(|error| error.to_string())
}

#[test]
fn the_largest_context_leaves_a_gibibyte_and_stops_at_the_models_limit() {
    let largest = Context::Largest { least: 64, most: 262_144 };
    assert_eq!(fit(80_000, largest), Ok((262_144, 1024)));
    assert_eq!(fit(4000, largest), Ok(((4000 - 1024 - 9) * 64, 1024)));
}

#[test]
fn a_tight_fit_gives_up_headroom_and_then_step_size() {
    assert_eq!(fit(109, Context::Largest { least: 6400, most: 262_144 }), Ok((6400, 1024)));
    assert_eq!(fit(104, Context::Exactly(6400)), Ok((6400, 256)));
}

#[test]
fn a_refusal_gives_the_shortfall_and_the_remedy() {
    assert_eq!(
        fit(52, Context::Exactly(6400)).unwrap_err(),
        "not enough memory on the test device: a context of 6400 tokens needs 102 MiB (1 MiB of it \
         for weights) and 52 MiB is free, 50 MiB short; lower the context to 3200 or less, or \
         narrow --kv-dtype"
    );
    assert!(fit(1, Context::Exactly(6400)).unwrap_err().ends_with("or choose a smaller model"));
}

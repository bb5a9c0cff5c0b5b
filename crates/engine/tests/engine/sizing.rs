//! The plan fits what is free, or says how far it falls short.

use ninfer_engine::{ContextLength, EngineConfig, PoolConfig};
use ninfer_program::{Backend, Capacity, Error, Executor, Program, Support};

use crate::hashing::{Hashing, program};

/// The context and the tokens in a step.
fn fit(free_mib: u64, context: ContextLength) -> Result<(usize, usize), String> {
    let capacity = EngineConfig::new(context).fit(&Hashing { free_mib }, &program(false));
    capacity.map(|capacity| (capacity.context, capacity.tokens)).map_err(|error| error.to_string())
}

#[test]
fn the_largest_context_leaves_a_gibibyte_and_stops_at_the_models_limit() {
    let largest = ContextLength::Largest { least: 64, most: 262_144 };
    assert_eq!(fit(80_000, largest), Ok((262_144, 1024)));
    assert_eq!(fit(4000, largest), Ok(((4000 - 1024 - 9) * 64, 1024)));
}

struct Integrated(Hashing);

impl Backend for Integrated {
    fn description(&self) -> String {
        self.0.description()
    }

    fn support(&self) -> Support {
        self.0.support()
    }

    fn free_memory(&self) -> Result<u64, Error> {
        self.0.free_memory()
    }

    fn pins_host_memory(&self) -> bool {
        true
    }

    fn footprint(&self, program: &Program, capacity: &Capacity) -> u64 {
        self.0.footprint(program, capacity)
    }

    fn preferred_step_tokens(&self) -> usize {
        self.0.preferred_step_tokens()
    }

    fn load(
        &self,
        program: &Program,
        capacity: &Capacity,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Box<dyn Executor>, Error> {
        self.0.load(program, capacity, progress)
    }
}

#[test]
fn an_integrated_gpu_leaves_half_of_the_spare_memory_unless_asked() {
    let backend = Integrated(Hashing { free_mib: 8002 });
    let program = program(false);
    let mib = |capacity: Capacity| backend.footprint(&program, &capacity) >> 20;
    // The least context takes 2 MiB.
    let largest = EngineConfig::new(ContextLength::Largest { least: 64, most: 1 << 20 });
    assert_eq!(mib(largest.fit(&backend, &program).unwrap()), 4002);
    let pooled = EngineConfig { pool: Some(PoolConfig::default()), ..largest };
    assert_eq!(mib(pooled.fit(&backend, &program).unwrap()), 4002);
    let asked = EngineConfig::new(ContextLength::Exactly(7000 * 64));
    assert_eq!(mib(asked.fit(&backend, &program).unwrap()), 7009);
}

#[test]
fn a_tight_fit_gives_up_headroom_and_then_step_size() {
    assert_eq!(fit(109, ContextLength::Largest { least: 6400, most: 262_144 }), Ok((6400, 1024)));
    assert_eq!(fit(104, ContextLength::Exactly(6400)), Ok((6400, 256)));
}

#[test]
fn a_refusal_gives_the_shortfall_and_the_remedy() {
    assert_eq!(
        fit(52, ContextLength::Exactly(6400)).unwrap_err(),
        "not enough memory on the test device: a context of 6400 tokens needs 102 MiB (1 MiB of it \
         for weights) and 52 MiB is free, 50 MiB short; lower the context to 3200 or less, or \
         narrow --kv-dtype"
    );
    assert!(
        fit(1, ContextLength::Exactly(6400)).unwrap_err().ends_with("or choose a smaller model")
    );
}

#[test]
fn a_pool_takes_what_fits() {
    let fit = |free_mib, pool| {
        let context = ContextLength::Largest { least: 1024, most: 8192 };
        let config = EngineConfig { pool: Some(pool), ..EngineConfig::new(context) };
        let capacity = config.fit(&Hashing { free_mib }, &program(true));
        capacity.map(|it| [it.context, it.spans, it.pages, it.slots])
    };
    assert_eq!(fit(3033, PoolConfig::default()).unwrap(), [8192, 64, 2000, 128]);
    assert_eq!(fit(105, PoolConfig::default()).unwrap(), [3584, 64, 56, 128]);
    let given = PoolConfig { sequences: Some(3), tokens: Some(4000), ..PoolConfig::default() };
    assert_eq!(fit(3033, given).unwrap(), [4000, 3, 63, 7]);
    assert!(matches!(fit(60, given), Err(ninfer_engine::Error::PoolTooLarge { .. })));
}

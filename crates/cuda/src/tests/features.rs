//! The self-test vouches only for the kernel features that it relied on.

use std::sync::Mutex;

use ninfer_program::{Backend, Capacity, Error, Executor, Program, Support};

use super::mock::Mock;
use crate::features::KernelFeature;
use crate::self_check::may_use;

/// Notes which features its programs would use, and runs none.
#[derive(Default)]
struct Listener(Mutex<Vec<KernelFeature>>);

impl Backend for Listener {
    fn description(&self) -> String {
        "a listener".into()
    }

    fn support(&self) -> Support {
        Support::everything("listener")
    }

    fn free_memory(&self) -> Result<u64, Error> {
        Ok(u64::MAX)
    }

    fn footprint(&self, _: &Program, _: &Capacity) -> u64 {
        0
    }

    fn preferred_step_tokens(&self) -> usize {
        2048
    }

    fn load(
        &self,
        program: &Program,
        capacity: &Capacity,
        _: &(dyn Fn(u64) + Sync),
    ) -> Result<Box<dyn Executor>, Error> {
        let served = KernelFeature::ALL
            .into_iter()
            .filter(|feature| may_use(program, capacity.kv, *feature));
        self.0.lock().unwrap().extend(served);
        Err(Error::Step("it only listens".into()))
    }
}

#[test]
fn the_conformance_cases_need_every_feature() {
    let listener = Listener::default();
    for case in ninfer_conformance::cases() {
        case.run(&listener).unwrap_err();
    }
    let needed = listener.0.into_inner().unwrap();
    assert!(KernelFeature::ALL.iter().all(|feature| needed.contains(feature)), "{needed:?}");
}

#[test]
fn a_feature_is_untested_until_it_passes_its_self_check() {
    let mock = Mock::new();
    let untested = mock.open(0, "86", "13.1").unwrap().untested_kernels();
    assert_eq!(untested, KernelFeature::ALL.map(|feature| format!("{feature} was never needed")));
}

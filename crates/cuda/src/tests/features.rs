//! The self-test vouches only for the kernel features that it relied on.

use std::sync::Mutex;

use ninfer_program::{Backend, Capacity, Error, Executor, Program, Support};

use super::mock::Mock;
use crate::NarrowInputs;
use crate::card::Card;
use crate::features::{KernelFeature, KernelFeatures};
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
        let mut card = Card::portable("120a", 170, 99 << 10);
        card.features = KernelFeatures::built_with(card.capabilities);
        let served = KernelFeature::ALL
            .into_iter()
            .filter(|feature| may_use(program, capacity, &card, *feature));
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
    let untested =
        |choice| mock.open(0, "86", "13.1").unwrap().with_narrow_inputs(choice).untested_kernels();
    assert!(untested(NarrowInputs::Auto)[0].starts_with("FP8 Linear is turned off"));
    assert!(untested(NarrowInputs::Off).iter().all(|note| note.contains("is turned off")));
    let untested = untested(NarrowInputs::Fp8);
    assert_eq!(untested, KernelFeature::ALL.map(|feature| format!("{feature} was never needed")));
}

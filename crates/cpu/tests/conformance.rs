//! Every conformance case on every instruction set that this processor has.

use std::sync::Arc;

use libtest_mimic::{Arguments, Trial};
use ninfer_cpu::{Cpu, Isa};

fn main() {
    let mut trials = Vec::new();
    for case in ninfer_conformance::cases().into_iter().map(Arc::new) {
        for isa in Isa::ALL {
            let case = case.clone();
            let trial = Trial::test(format!("{}/{}", isa.name(), case.name()), move || {
                case.run(&Cpu::new(Some(3), Some(isa))?)?;
                Ok(())
            });
            trials.push(trial.with_ignored_flag(!isa.is_available()));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}

//! Every op on every back end, against the reference.

use libtest_mimic::Completion;

fn main() {
    let mut trials = Vec::new();
    for subject in ninfer_tests::tuned() {
        if subject.backend.is_err() {
            // One line says it as well as hundreds.
            trials.push(subject.trial("every-case", |_| unreachable!("the back end is absent")));
            continue;
        }
        trials.extend(ninfer_conformance::cases().into_iter().map(|case| {
            let name = case.name().to_owned();
            subject.trial(&name, move |backend| {
                Ok(case.run(backend).map(|_| Completion::Completed)?)
            })
        }));
    }
    ninfer_tests::run(trials)
}

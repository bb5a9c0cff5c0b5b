//! A GPU's trial: a quick check against the reference, and then a timing beside the processor.

use std::time::Instant;

use indicatif::HumanBytes;
use ninfer_program::{Backend, Error};
use serde::{Deserialize, Serialize};

use super::timing::{Clock, TimedModel, Timing};

/// Conformance cases that between them reach the kernels of most models: products of a few rows and
/// of many, experts, attention, the delta net, and drawing a token.
const CASES: [&str; 7] = [
    "linear/q4_k/ragged",
    "linear/q4_k/large-swiglu",
    "linear/q6_k/add",
    "experts/q4_k",
    "attention/bf16/4x2x128",
    "delta-net/2x64-2x32",
    "select/1000/draw/light",
];

/// What a trial has found.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Verdict {
    /// Its results are right.
    Passed { gpu: Timing, processor: Timing },
    /// They are wrong, or the driver has failed.
    Failed(String),
    /// Nothing is known, for a reason that may pass, so the next start tries again.
    Untried(String),
}

pub(super) fn run(gpu: &dyn Backend, processor: &dyn Backend) -> Verdict {
    let began = Instant::now();
    run_with(gpu, processor, &TimedModel::realistic(), &|| began.elapsed())
}

fn run_with(
    gpu: &dyn Backend,
    processor: &dyn Backend,
    model: &TimedModel,
    now: Clock<'_>,
) -> Verdict {
    // Running out of memory would look like a faulty driver, and be remembered as one.
    for backend in [gpu, processor] {
        let needed = model.footprint(backend);
        if !backend.free_memory().is_ok_and(|free| free >= needed) {
            let name = backend.support().backend;
            return Verdict::Untried(format!("{name} has less than {} free", HumanBytes(needed)));
        }
    }
    let failed = |error: Error| match error {
        Error::OutOfMemory { .. } => Verdict::Untried(error.to_string()),
        _ => Verdict::Failed(first_line(&error.to_string())),
    };
    let timings = check(gpu).and_then(|()| {
        let gpu = model.time(gpu, now).map_err(failed)?;
        let processor =
            model.time(processor, now).map_err(|it| Verdict::Untried(it.to_string()))?;
        Ok(Verdict::Passed { gpu, processor })
    });
    timings.unwrap_or_else(|verdict| verdict)
}

fn check(gpu: &dyn Backend) -> Result<(), Verdict> {
    for case in ninfer_conformance::cases().iter().filter(|case| CASES.contains(&case.name())) {
        if let Err(failure) = case.run(gpu) {
            return Err(Verdict::Failed(first_line(&format!("{}: {failure}", case.name()))));
        }
    }
    Ok(())
}

/// A compiler's log may follow it, which `ninfer doctor --self-test` shows.
fn first_line(text: &str) -> String {
    text.lines().next().unwrap_or_default().into()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
    use std::time::Duration;

    use ninfer_cpu::Cpu;
    use ninfer_program::{Capacity, Executor, LogitsOutput, Pass, Program, Span, Support};
    use ninfer_weights::Matrix;

    use super::*;

    /// The cpu back end, on a clock that only its steps move.
    #[derive(Clone)]
    struct Fake {
        clock: Arc<AtomicU64>,
        /// The milliseconds of a step, and those that each of its tokens adds.
        cost: (u64, u64),
        free_bytes: u64,
        /// What it runs in a program's place.
        misread: fn(&Program) -> Program,
    }

    impl Backend for Fake {
        fn description(&self) -> String {
            "a fake".into()
        }

        fn support(&self) -> Support {
            Cpu::SUPPORT
        }

        fn free_memory(&self) -> Result<u64, Error> {
            Ok(self.free_bytes)
        }

        fn footprint(&self, program: &Program, _: &Capacity) -> u64 {
            program.weight_bytes()
        }

        fn preferred_step_tokens(&self) -> usize {
            128
        }

        fn load(
            &self,
            program: &Program,
            capacity: &Capacity,
            progress: &(dyn Fn(u64) + Sync),
        ) -> Result<Box<dyn Executor>, Error> {
            let cpu = Cpu::new(Some(1), None).unwrap();
            let inner = cpu.load(&(self.misread)(program), capacity, progress)?;
            Ok(Box::new(FakeExecutor(self.clone(), inner)))
        }
    }

    struct FakeExecutor(Fake, Box<dyn Executor>);

    impl Executor for FakeExecutor {
        fn submit(&mut self, pass: Pass, spans: &[Span<'_>]) -> Result<(), Error> {
            let tokens: usize = spans.iter().map(|span| span.tokens.len()).sum();
            self.0.clock.fetch_add(self.0.cost.0 + self.0.cost.1 * tokens as u64, Relaxed);
            self.1.submit(pass, spans)
        }

        fn collect(&mut self) -> Result<Vec<LogitsOutput>, Error> {
            self.1.collect()
        }

        fn copy_state(&mut self, from: u32, to: u32) -> Result<(), Error> {
            self.1.copy_state(from, to)
        }
    }

    /// The verdict on a GPU that differs so from the processor.
    fn verdict(differ: impl FnOnce(Fake) -> Fake) -> Verdict {
        let clock = Arc::new(AtomicU64::new(0));
        let processor = Fake {
            clock: clock.clone(),
            cost: (128, 3),
            free_bytes: 1 << 30,
            misread: Program::clone,
        };
        let now = || Duration::from_millis(clock.load(Relaxed));
        run_with(&differ(processor.clone()), &processor, &TimedModel::new(256, 256, 1), &now)
    }

    #[test]
    fn every_case_exists() {
        let cases = ninfer_conformance::cases();
        for name in CASES {
            assert!(cases.iter().any(|case| case.name() == name), "{name}");
        }
    }

    #[test]
    fn a_gpu_that_is_right_passes_with_its_own_times_whether_quick_or_slow() {
        let processor = Timing { prefill: 0.004, decode: 0.131 };
        for (cost, gpu) in [
            ((128, 0), Timing { prefill: 0.001, decode: 0.128 }),
            ((512, 12), Timing { prefill: 0.016, decode: 0.524 }),
        ] {
            assert_eq!(verdict(|fake| Fake { cost, ..fake }), Verdict::Passed { gpu, processor });
        }
    }

    #[test]
    fn a_gpu_that_misreads_weights_fails_with_the_case() {
        let misread = |program: &Program| {
            program.map_matrices(|it| Matrix::random(it.format(), it.rows(), it.cols(), 7, 1.0))
        };
        let Verdict::Failed(cause) = verdict(|fake| Fake { misread, ..fake }) else { panic!() };
        assert!(CASES.iter().any(|name| cause.starts_with(name)), "{cause}");
    }

    #[test]
    fn a_gpu_that_is_full_is_not_blamed() {
        assert!(matches!(verdict(|fake| Fake { free_bytes: 1000, ..fake }), Verdict::Untried(_)));
    }
}

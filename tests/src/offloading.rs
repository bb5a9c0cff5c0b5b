//! The cuda back end with weights forced off the card, in each way that it can serve them.

use std::sync::Arc;

use ninfer_cpu::Cpu;
use ninfer_cuda::{Cuda, OffloadRates};
use ninfer_program::{Backend, Capacity, Error, Executor, Offload, Op, Program, Support};

use crate::{Subject, cuda};

/// Offloads every op that `leaves` names. The cache of experts is the smallest that works.
struct Offloading {
    cuda: Cuda,
    leaves: fn(&Op) -> bool,
}

impl Offloading {
    fn place(&self, program: &Program) -> Program {
        let leaves =
            |&index: &usize| program.may_offload(index) && (self.leaves)(&program.ops()[index]);
        let ops = (0..program.ops().len()).filter(leaves).collect();
        program.with_offload(Offload { ops, expert_cache_bytes: 0 })
    }
}

impl Backend for Offloading {
    fn description(&self) -> String {
        self.cuda.description()
    }

    fn support(&self) -> Support {
        self.cuda.support()
    }

    fn free_memory(&self) -> Result<u64, Error> {
        self.cuda.free_memory()
    }

    fn footprint(&self, program: &Program, capacity: &Capacity) -> u64 {
        self.cuda.footprint(&self.place(program), capacity)
    }

    fn preferred_step_tokens(&self) -> usize {
        self.cuda.preferred_step_tokens()
    }

    fn load(
        &self,
        program: &Program,
        capacity: &Capacity,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Box<dyn Executor>, Error> {
        self.cuda.load(&self.place(program), capacity, progress)
    }
}

/// `offload-all-*` keeps everything that it can in host memory. `offload-experts-*` keeps the Linears on
/// the card, and so replays graphs. Each uploads every miss, or computes it on the processor, or
/// shares the work.
pub fn offloading() -> Vec<Subject> {
    let kinds: [(_, fn(&Op) -> bool); 2] =
        [("all", |_| true), ("experts", |op| !matches!(op, Op::Linear(_)))];
    let rates = [("uploaded", 1e6, 1.0), ("on-host", 1.0, 1e6), ("shared", 50.0, 60.0)];
    let mut subjects = Vec::new();
    for (kind, leaves) in kinds {
        for (way, link, processor) in rates {
            let backend = cuda().map(|cuda| {
                let host = Arc::new(Cpu::new(Some(2), None).expect("two threads can be had"));
                let cuda =
                    cuda.with_host(host).with_offload_rates(OffloadRates { link, processor });
                Offloading { cuda, leaves }
            });
            subjects.push(Subject::new(format!("offload-{kind}-{way}"), backend));
        }
    }
    subjects
}

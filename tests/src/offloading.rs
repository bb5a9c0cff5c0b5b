//! The cuda back end with weights forced off the card, in each way that it can serve them.

use std::sync::Arc;

use ninfer_cpu::Cpu;
use ninfer_cuda::OffloadRates;
use ninfer_program::{Offload, Op, Program};

use crate::loading::CustomLoad;
use crate::{Subject, cuda};

/// `offload-all-*` keeps everything that it can in host memory. `offload-experts-*` keeps the Linears on
/// the card, and so replays graphs. Each uploads every miss, or computes it on the processor, or
/// shares the work.
pub fn offloading() -> Vec<Subject> {
    let mut subjects = Vec::new();
    for (kind, with_linears) in [("all", true), ("experts", false)] {
        for (way, link, processor) in
            [("uploaded", 1e6, 1.0), ("on-host", 1.0, 1e6), ("shared", 50.0, 60.0)]
        {
            let backend = cuda().map(|cuda| {
                let host = Arc::new(Cpu::new(Some(2), None).expect("two threads can be had"));
                let cuda =
                    cuda.with_host(host).with_offload_rates(OffloadRates { link, processor });
                CustomLoad {
                    inner: Arc::new(cuda),
                    load: Box::new(move |cuda, program, capacity| {
                        cuda.load(&offloaded(program, with_linears), capacity, &|_| ())
                    }),
                }
            });
            subjects.push(Subject::new(format!("offload-{kind}-{way}"), backend));
        }
    }
    subjects
}

/// The cache of experts is the smallest that works.
fn offloaded(program: &Program, with_linears: bool) -> Program {
    let leaves = |&index: &usize| {
        program.may_offload(index)
            && (with_linears || !matches!(program.ops()[index], Op::Linear(_)))
    };
    let ops = (0..program.ops().len()).filter(leaves).collect();
    program.with_offload(Offload { ops, expert_cache_bytes: 0 })
}

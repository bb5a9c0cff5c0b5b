//! Ops whose weights stay in host memory. docs/internals/offload.md gives the design.
//!
//! The host holds one copy of them, packed for the processor. A step either has the processor compute
//! with them, or brings them to the card, where `offload_fetch` turns them into tiles.

mod embed;
mod experts;
mod fetch;
mod linear;
mod load;
mod rates;
mod records;
mod rows;
mod shuffle;
mod staging;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub(crate) use experts::ExpertServer;
pub(crate) use load::OffloadLoader;
use ninfer_program::{ExpertCacheStats, HostWorkers, Pass, Rows};
pub use rates::OffloadRates;

use self::embed::OffloadedEmbed;
use self::experts::OffloadedExperts;
use self::linear::OffloadedLinears;
use self::rows::RowLink;
use crate::CudaError;
use crate::step::{CardStep, DeviceOp};

/// What the processor computes with.
struct Processor {
    workers: Box<dyn HostWorkers>,
    rows: RowLink,
}

struct OffloadedOps {
    processor: Processor,
    embeds: Vec<OffloadedEmbed>,
    linears: Option<OffloadedLinears>,
    experts: Option<OffloadedExperts>,
}

/// All of a program's offloaded ops. The executor and its [`ExpertServer`] take turns with them.
#[derive(Clone)]
pub(crate) struct Offloaded(Arc<Mutex<OffloadedOps>>);

impl Offloaded {
    fn lock(&self) -> MutexGuard<'_, OffloadedOps> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether `submit` may have to wait for the card, as it does at each offloaded projection.
    pub(crate) fn waits_for_card(&self) -> bool {
        let ops = self.lock();
        ops.linears.is_some() || ops.experts.is_some()
    }

    /// Whether the main pass can be recorded. A Linear's uploads are decided in each step, and take so
    /// long that a graph would save nothing. Experts need pinned memory to signal through.
    pub(crate) fn allows_graphs(&self) -> bool {
        let ops = self.lock();
        let can_signal = |experts: &OffloadedExperts| experts.can_signal(&ops.processor);
        ops.linears.is_none() && ops.experts.as_ref().is_none_or(can_signal)
    }

    /// Comes before a pass's kernels are launched one by one.
    pub(crate) fn before_launches(&self, pass: Pass, step: &CardStep) -> Result<(), CudaError> {
        if pass != Pass::Main {
            return Ok(());
        }
        let ops = &mut *self.lock();
        let tokens = step.rows(Rows::Tokens) as usize;
        if let Some(linears) = &mut ops.linears {
            linears.begin_step(tokens, &mut ops.processor)?;
        }
        if let Some(experts) = &mut ops.experts {
            experts.begin_step(tokens, &mut ops.processor)?;
        }
        Ok(())
    }

    /// Comes before a pass's graph is replayed.
    pub(crate) fn before_replay(&self, pass: Pass, step: &CardStep) -> Result<(), CudaError> {
        let ops = &mut *self.lock();
        for embed in ops.embeds.iter().filter(|embed| embed.pass == pass) {
            embed.before_replay(step, &mut ops.processor)?;
        }
        Ok(())
    }

    pub(crate) fn expert_cache_stats(&self) -> Option<ExpertCacheStats> {
        self.lock().experts.as_ref().map(OffloadedExperts::stats)
    }
}

/// Stands for an offloaded op in its pass. It has the op's number among those of its kind.
enum OffloadedOp {
    Embed(usize),
    Linear(usize),
    Experts(usize),
}

impl DeviceOp for OffloadedOp {
    fn launch(&self, step: &CardStep) -> Result<(), CudaError> {
        const LOADED: &str = "an offloaded op has been loaded with the others";
        let ops = &mut *step.offloaded.expect(LOADED).lock();
        let processor = &mut ops.processor;
        match *self {
            Self::Embed(index) => ops.embeds[index].launch(step, processor),
            Self::Linear(index) => {
                ops.linears.as_mut().expect(LOADED).launch(index, step, processor)
            }
            Self::Experts(index) => {
                ops.experts.as_mut().expect(LOADED).launch(index, step, processor)
            }
        }
    }
}

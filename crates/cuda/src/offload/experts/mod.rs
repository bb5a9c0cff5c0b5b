//! Routed experts in host memory, with a cache of them on the card.
//!
//! The card routes, and the host then decides what becomes of each miss. In a graph the two signal
//! through pinned memory (`replayed.rs`). In any other step the host waits for each layer's routing
//! (`launched.rs`).

mod cache;
mod launched;
mod layer;
mod load;
mod replayed;
mod server;
mod signals;

pub(super) use load::ExpertsLoader;
use ninfer_program::ExpertCacheStats;
pub(crate) use server::ExpertServer;

use self::cache::{ExpertCache, Upload};
use self::layer::ExpertLayer;
use self::signals::Signals;
use super::Processor;
use super::fetch::FetchOrder;
use super::rates::Costs;
use super::staging::Staging;
use crate::CudaError;
use crate::driver::Ptr;
use crate::step::CardStep;

/// The most tokens that the processor is given a share of. A longer step uses nearly every expert, so
/// the next layer's can be uploaded before it is routed.
const PROCESSOR_TOKENS: usize = 512;
/// The most experts that a layer of a graph uploads from pageable memory.
const BOUNCED_EXPERTS: usize = 8;

/// What all layers share on the card, beside the pools.
#[derive(Clone, Copy)]
struct CardMemory {
    /// Each expert's slot, layer after layer.
    slots: Ptr,
    orders: Ptr,
    /// `Answer` of exchange.cu, which begins with the number of orders.
    answer: Ptr,
    /// The processor's results, in a step without a graph.
    results: Ptr,
}

pub(super) struct OffloadedExperts {
    staging: Staging,
    /// The experts of the next layer that are on their way to the staging buffer, in order.
    staged: Vec<u32>,
    layers: Vec<ExpertLayer>,
    cache: ExpertCache,
    costs: Costs,
    memory: CardMemory,
    signals: Signals,
}

impl OffloadedExperts {
    pub(super) fn launch(
        &mut self,
        layer: usize,
        step: &CardStep,
        processor: &mut Processor,
    ) -> Result<(), CudaError> {
        if step.is_recorded {
            self.record(layer, step, processor)
        } else {
            self.run(layer, step, processor)
        }
    }

    pub(super) fn stats(&self) -> ExpertCacheStats {
        self.cache.stats()
    }
}

/// The order to carry out an upload, whose record the card will find at `record`.
fn order(&Upload { slot, admitted, evicted, .. }: &Upload, record: Ptr) -> FetchOrder {
    FetchOrder { record, slot, admitted, evicted, padding: 0 }
}

//! The pinned memory through which a graph and the host talk about each layer's experts.
//! kernels/cuda/experts/exchange.cu is the card's side.
//!
//! The card writes its tokens' choices and sets `posted`. If an expert is missing, it also writes the
//! tokens' rows and waits. The host writes the orders and sets `answered`, then writes any results and
//! sets `computed`. Each side leaves alone what it has handed over, until the other's next flag.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::{ptr, slice};

use bytemuck::{Pod, Zeroable};
use ninfer_program::limits;

use crate::CudaError;
use crate::driver::{CudaContext, HostRegion, Ptr};
use crate::graphs::GRAPH_TOKENS;
use crate::offload::fetch::FetchOrder;

/// `Routed` of exchange.cu: one of a token's experts.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Routed {
    pub(super) expert: u32,
    pub(super) share: f32,
}

#[repr(C, align(64))]
struct Flag(AtomicU32);

/// `Flags` of exchange.cu.
#[repr(C)]
struct Flags {
    posted: Flag,
    answered: Flag,
    computed: Flag,
}

const MAX_CHOICES: usize = GRAPH_TOKENS * limits::EXPERTS_PER_TOKEN;
/// Each layer has its own flags and choices, since the card runs ahead while all its experts are hits.
const LAYER_BYTES: usize = size_of::<Flags>() + MAX_CHOICES * size_of::<Routed>();
const ORDER_BYTES: usize = limits::EXPERTS * size_of::<FetchOrder>();

/// Where a layer's kernels find their part.
pub(super) struct LayerAddresses {
    pub(super) flags: Ptr,
    pub(super) choices: Ptr,
    pub(super) orders: Ptr,
}

pub(super) struct Signals {
    /// The orders, and then each layer's part.
    region: HostRegion,
    layers: usize,
}

impl Signals {
    pub(super) fn new(context: &Arc<CudaContext>, layers: usize) -> Result<Self, CudaError> {
        let mut region = HostRegion::new(ORDER_BYTES + layers * LAYER_BYTES)?;
        region.pin(context);
        Ok(Self { region, layers })
    }

    /// `None` if the memory could not be pinned.
    pub(super) fn addresses(&self, layer: usize) -> Option<LayerAddresses> {
        let orders = self.region.card_address()?;
        let flags = orders.offset(self.offset(layer));
        Some(LayerAddresses { flags, choices: flags.offset(size_of::<Flags>()), orders })
    }

    fn offset(&self, layer: usize) -> usize {
        assert!(layer < self.layers);
        ORDER_BYTES + layer * LAYER_BYTES
    }

    fn flags(&self, layer: usize) -> &Flags {
        // SAFETY: they are in the region and aligned, and any bits are valid atomics.
        unsafe { &*self.region.start().add(self.offset(layer)).cast() }
    }

    /// Comes before each step, when the last has ended.
    pub(super) fn clear(&self) {
        for Flags { posted, answered, computed } in (0..self.layers).map(|layer| self.flags(layer))
        {
            for flag in [posted, answered, computed] {
                flag.0.store(0, Relaxed);
            }
        }
    }

    /// The layer's `count` choices, if the card has come that far.
    pub(super) fn choices(&self, layer: usize, count: usize) -> Option<&[Routed]> {
        assert!(count <= MAX_CHOICES);
        let is_posted = self.flags(layer).posted.0.load(Acquire) != 0;
        let start = self.region.start().wrapping_add(self.offset(layer) + size_of::<Flags>());
        // SAFETY: they are in the region, and the card writes them no more in this step.
        is_posted.then(|| unsafe { slice::from_raw_parts(start.cast(), count) })
    }

    /// Only for a layer that has posted a miss.
    pub(super) fn answer(&self, layer: usize, orders: &[FetchOrder], host_computes: bool) {
        assert!(size_of_val(orders) <= ORDER_BYTES);
        // SAFETY: they fit, and the card copied the earlier layers' orders before it posted.
        unsafe {
            ptr::copy_nonoverlapping(orders.as_ptr(), self.region.start().cast(), orders.len())
        };
        let answer = 1 + 2 * orders.len() as u32 + u32::from(host_computes);
        self.flags(layer).answered.0.store(answer, Release);
    }

    pub(super) fn announce_results(&self, layer: usize) {
        self.flags(layer).computed.0.store(1, Release);
    }

    /// Lets the card through every layer that has had no answer, so that a failure on the host cannot
    /// leave it waiting. What it then computes is of no use.
    pub(super) fn release_card(&self) {
        for layer in 0..self.layers {
            let _ = self.flags(layer).answered.0.compare_exchange(0, 1, Release, Relaxed);
            self.announce_results(layer);
        }
    }
}

//! The facts about the card by which ops choose their kernels and grids.

use ninfer_plan::Capabilities;

use crate::OffloadRates;
use crate::features::KernelFeatures;

/// What ops know of the card.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Card {
    /// What the kernels were compiled to use.
    pub(crate) capabilities: Capabilities,
    pub(crate) multiprocessors: u32,
    /// The most shared memory that a block may have.
    pub(crate) shared_bytes: u32,
    /// Zero where it is not known.
    pub(crate) l2_bytes: u32,
    /// The features that ops may use.
    pub(crate) features: KernelFeatures,
    /// Without these, a load with offloaded weights measures its own.
    pub(crate) offload_rates: Option<OffloadRates>,
}

impl Card {
    pub(crate) fn new(
        capabilities: Capabilities,
        multiprocessors: u32,
        features: KernelFeatures,
    ) -> Self {
        let shared_bytes = u32::from(capabilities.shared_kib) << 10;
        Self {
            capabilities,
            multiprocessors,
            shared_bytes,
            l2_bytes: 0,
            features,
            offload_rates: None,
        }
    }

    #[cfg(test)]
    pub(crate) fn portable(sm: &str, multiprocessors: u32, shared_bytes: u32) -> Self {
        let capabilities = crate::card_info::TARGETS.arch(sm).unwrap().arch.capabilities;
        Self { shared_bytes, ..Self::new(capabilities, multiprocessors, KernelFeatures::default()) }
    }
}

//! A card that is only imagined, so that a model can be planned for another machine.

use std::sync::Arc;

use ninfer_plan::{CudaArch, Sm};
use ninfer_program::{Backend, Capacity, Error, Executor, HostKernels, Program, Support};

use crate::budget::estimated_context_bytes;
use crate::card::Card;
use crate::card_info::TARGETS;
use crate::features::KernelFeatures;
use crate::footprint::Footprint;
use crate::{Cuda, NarrowInputs};

/// Sizes programs by the same code as [`Cuda`], needs neither a driver nor kernels, and loads nothing.
#[derive(Clone)]
pub struct VirtualCard {
    sm: Sm,
    card: Card,
    memory: u64,
    threads_per_multiprocessor: u32,
    host: Option<Arc<dyn HostKernels>>,
}

impl VirtualCard {
    /// A card for the row of the table of targets with that `sm`, such as `89`, of which the process
    /// may take `memory` bytes in all, as under [`Cuda::with_memory_cap`].
    pub fn new(sm: &str, memory: u64) -> Result<Self, ninfer_plan::Error> {
        let CudaArch { sm, capabilities } = TARGETS.arch(sm)?.arch;
        // The context and the scratch region grow with the multiprocessors. Hopper has 132, and the
        // best GeForce card of each size has about 16 for every 3 GiB.
        let (multiprocessors, threads_per_multiprocessor) = if capabilities.wgmma {
            (132, 2048)
        } else {
            ((memory / (192 << 20)).clamp(20, 188) as u32, 1536)
        };
        let card =
            Card::new(capabilities, multiprocessors, KernelFeatures::built_with(capabilities));
        let virtual_card = Self { sm, card, memory, threads_per_multiprocessor, host: None };
        Ok(virtual_card.with_narrow_inputs(NarrowInputs::default()))
    }

    /// As [`Cuda::with_narrow_inputs`].
    #[must_use]
    pub fn with_narrow_inputs(mut self, choice: NarrowInputs) -> Self {
        self.card.features = KernelFeatures::built_with(self.card.capabilities).under(choice);
        self
    }

    /// As [`Cuda::with_host`].
    #[must_use]
    pub fn with_host(self, host: Arc<dyn HostKernels>) -> Self {
        Self { host: Some(host), ..self }
    }
}

impl Backend for VirtualCard {
    fn description(&self) -> String {
        format!(
            "cuda (a card of {:.1} GiB, sm_{})",
            self.memory as f64 / f64::from(1 << 30),
            self.sm
        )
    }

    fn support(&self) -> Support {
        Cuda::SUPPORT
    }

    fn free_memory(&self) -> Result<u64, Error> {
        let threads = self.card.multiprocessors * self.threads_per_multiprocessor;
        Ok(self.memory.saturating_sub(estimated_context_bytes(threads)))
    }

    fn footprint(&self, program: &Program, capacity: &Capacity) -> u64 {
        Footprint::of(&self.card, self.host.as_deref(), program, capacity).card_bytes()
    }

    fn can_offload(&self) -> bool {
        self.host.is_some()
    }

    fn host_footprint(&self, program: &Program, capacity: &Capacity) -> u64 {
        Footprint::of(&self.card, self.host.as_deref(), program, capacity).host_bytes()
    }

    fn preferred_step_tokens(&self) -> usize {
        self.card.capabilities.step_tokens
    }

    fn load(
        &self,
        _: &Program,
        _: &Capacity,
        _: &(dyn Fn(u64) + Sync),
    ) -> Result<Box<dyn Executor>, Error> {
        Err(Error::Device(format!("{} is only for planning", self.description()).into()))
    }
}

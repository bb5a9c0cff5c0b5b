//! What a program takes of a card and of the host, worked out without either.

use ninfer_program::{Capacity, HostKernels, Program};

use crate::budget::SINK_BYTES;
use crate::card::Card;
use crate::driver::DeviceMemory;
use crate::graphs::Graphs;
use crate::loader::{LoadSizes, Loader};
use crate::lowered::Lowered;
use crate::{Cuda, CudaError};

/// What the driver may take for the code of a program's kernels, and for its streams.
const CODE_BYTES: u64 = 58 << 20;

/// What the card's page tables take to map pinned memory: an entry of 8 bytes for each 4 KiB.
pub(crate) fn page_table_bytes(pinned_bytes: usize) -> u64 {
    pinned_bytes as u64 / 512
}

/// The sizes of one load.
#[derive(Clone, Copy)]
pub(crate) struct Footprint {
    pub(crate) sizes: LoadSizes,
    /// An upper bound on what the driver takes of the card beside the allocations.
    pub(crate) driver_bytes: u64,
}

impl Footprint {
    /// Lowers a program whose formats all have kernels, without touching the card.
    pub(crate) fn measure(
        card: &Card,
        host: Option<&dyn HostKernels>,
        program: &Program,
        capacity: &Capacity,
    ) -> Result<Self, CudaError> {
        let mut loader = Loader::new(program, capacity, card, host, None);
        Lowered::new(program, &mut loader)?;
        let sizes = loader.sizes();
        let mappings = page_table_bytes(sizes.host);
        let driver_bytes = CODE_BYTES + Graphs::max_bytes(program, capacity) + mappings;
        Ok(Self { sizes, driver_bytes })
    }

    /// Of any program. One that cannot be lowered fits nowhere.
    pub(crate) fn of(
        card: &Card,
        host: Option<&dyn HostKernels>,
        program: &Program,
        capacity: &Capacity,
    ) -> Self {
        let endless = LoadSizes { weights: usize::MAX, host: usize::MAX, ..LoadSizes::default() };
        Self::measure(card, host, &Cuda::SUPPORT.widen(program), capacity)
            .unwrap_or(Self { sizes: endless, driver_bytes: 0 })
    }

    /// The allocations, as the driver rounds them.
    pub(crate) fn allocated_bytes(&self) -> u64 {
        self.sizes.allocations().map(DeviceMemory::rounded).into_iter().fold(0, u64::saturating_add)
    }

    /// It includes the buffer of the check for paging. That is freed when the load ends, which leaves
    /// room for the page tables of a swap space of the default size.
    pub(crate) fn card_bytes(&self) -> u64 {
        self.allocated_bytes().saturating_add(self.driver_bytes + SINK_BYTES as u64)
    }

    pub(crate) fn host_bytes(&self) -> u64 {
        self.sizes.host as u64
    }
}

//! All that one loaded program holds of a card.

use crate::CudaError;
use crate::budget::DriverShare;
use crate::driver::{CudaStream, DeviceMemory, Ptr};
use crate::footprint::Footprint;

/// The [allocations](crate::loader::LoadSizes::allocations) of one load.
pub(crate) struct ProgramMemory {
    allocations: [DeviceMemory; 3],
    _driver: DriverShare,
}

impl ProgramMemory {
    /// Allocates, and enqueues the zeroing.
    pub(crate) fn new(stream: &CudaStream, footprint: &Footprint) -> Result<Self, CudaError> {
        let zeroed = |bytes: usize| -> Result<DeviceMemory, CudaError> {
            // The driver refuses an empty allocation, as the pools of a program without caches are.
            let bytes = bytes.max(1);
            let memory = DeviceMemory::new(&stream.context, bytes)?;
            stream.zero(memory.start, bytes)?;
            Ok(memory)
        };
        let [weights, pools, working] = footprint.sizes.allocations();
        Ok(Self {
            allocations: [zeroed(weights)?, zeroed(pools)?, zeroed(working)?],
            _driver: stream.context.account.allow_driver(footprint.driver_bytes),
        })
    }

    pub(crate) fn starts(&self) -> [Ptr; 3] {
        self.allocations.each_ref().map(|memory| memory.start)
    }
}

//! Memory on the card.

use std::sync::Arc;

use super::{CudaContext, Ptr};
use crate::CudaError;

/// One allocation on the card.
pub(crate) struct DeviceMemory {
    context: Arc<CudaContext>,
    pub(crate) start: Ptr,
}

impl DeviceMemory {
    /// What an allocation takes of the card, which the driver hands out in pages of 2 MiB.
    pub(crate) fn rounded(bytes: usize) -> u64 {
        (bytes.max(1) as u64).checked_next_multiple_of(2 << 20).unwrap_or(u64::MAX)
    }

    pub(crate) fn new(context: &Arc<CudaContext>, bytes: usize) -> Result<Self, CudaError> {
        let mut start = Ptr::NULL;
        // SAFETY: `start` outlives the call.
        unsafe { context.enter()?.cuMemAlloc_v2(&mut start, bytes) }?;
        context.account.allocations().push((start, bytes));
        Ok(Self { context: context.clone(), start })
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        self.context.account.allocations().retain(|&(start, _)| start != self.start);
        // SAFETY: it is freed once, and the driver first waits for work that is under way.
        self.context.release(|api| unsafe { api.cuMemFree_v2(self.start) });
    }
}

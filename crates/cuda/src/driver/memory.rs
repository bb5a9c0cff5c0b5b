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
    pub(crate) fn new(context: &Arc<CudaContext>, bytes: usize) -> Result<Self, CudaError> {
        let mut start = Ptr::NULL;
        // SAFETY: `start` outlives the call.
        unsafe { context.enter()?.cuMemAlloc_v2(&mut start, bytes) }?;
        Ok(Self { context: context.clone(), start })
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // SAFETY: it is freed once, and the driver first waits for work that is under way.
        self.context.release(|api| unsafe { api.cuMemFree_v2(self.start) });
    }
}

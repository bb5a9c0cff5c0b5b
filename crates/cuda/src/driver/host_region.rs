//! Host memory that the card may be given direct access to.

use std::ops::Range;
use std::slice;
use std::sync::Arc;

use cudarc::driver::sys::CU_MEMHOSTREGISTER_DEVICEMAP;
use memmap2::{MmapMut, MmapRaw};

use super::{CudaContext, CudaStream, Ptr};
use crate::CudaError;
use crate::budget::PinGrant;

/// Zeroed pages. They are pageable until [`pin`](Self::pin) succeeds.
pub(crate) struct HostRegion {
    map: MmapRaw,
    pinned: Option<(Arc<CudaContext>, Ptr)>,
    grant: Option<PinGrant>,
}

impl HostRegion {
    pub(crate) fn new(bytes: usize) -> Result<Self, CudaError> {
        let map = MmapMut::map_anon(bytes).map_err(|_| ninfer_program::Error::OutOfMemory {
            device: "the host".into(),
            bytes: bytes as u64,
        })?;
        // Huge pages stream and pin faster. It is only advice, so a refusal is harmless.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Ok(Self { map: map.into(), pinned: None, grant: None })
    }

    /// As [`pin`](Self::pin), for a region so large that the system may not be able to spare it.
    pub(crate) fn pin_if_spared(&mut self, context: &Arc<CudaContext>) {
        let Some(grant) = context.may_pin(self.map.len()) else { return };
        self.pin(context);
        if self.pinned.is_some() {
            self.grant = Some(grant);
        } else {
            grant.refused();
        }
    }

    /// Pins the pages and maps them for the card, if the driver allows it.
    pub(crate) fn pin(&mut self, context: &Arc<CudaContext>) {
        let start = self.map.as_mut_ptr().cast();
        let bytes = self.map.len();
        let register = || {
            // SAFETY: the pages are ours, and are unregistered before they are unmapped.
            unsafe {
                context.enter()?.cuMemHostRegister_v2(start, bytes, CU_MEMHOSTREGISTER_DEVICEMAP)
            }
        };
        if register().is_err() {
            return;
        }
        let mut address = Ptr::NULL;
        // SAFETY: the pages are registered, and `address` outlives the call.
        let find =
            |api: &super::Api| unsafe { api.cuMemHostGetDevicePointer_v2(&mut address, start, 0) };
        if context.enter().and_then(find).is_ok() {
            self.pinned = Some((context.clone(), address));
        } else {
            // SAFETY: they were registered just now, and nothing has used them.
            context.release(|api| unsafe { api.cuMemHostUnregister(start) });
        }
    }

    /// Where kernels find the first byte, if it is pinned.
    pub(crate) fn card_address(&self) -> Option<Ptr> {
        self.pinned.as_ref().map(|&(_, address)| address)
    }

    /// For memory that a running kernel writes, to which no reference may be held.
    pub(crate) fn start(&self) -> *mut u8 {
        self.map.as_mut_ptr()
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: the pages are mapped, and whoever lets a kernel write them waits for it first.
        unsafe { slice::from_raw_parts(self.start(), self.map.len()) }
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`, and `self` is borrowed alone.
        unsafe { slice::from_raw_parts_mut(self.start(), self.map.len()) }
    }

    /// Enqueues a copy of some `bytes` to the card. From pageable memory, the call lasts as long.
    ///
    /// # Safety
    /// The region must not be changed or dropped until the stream has been waited for.
    pub(crate) unsafe fn start_upload(
        &self,
        stream: &CudaStream,
        bytes: Range<usize>,
        to: Ptr,
    ) -> Result<(), CudaError> {
        let from = &self.bytes()[bytes];
        // SAFETY: passed on to the caller.
        unsafe { stream.start_upload(to, from.as_ptr(), from.len()) }
    }
}

impl Drop for HostRegion {
    fn drop(&mut self) {
        if let Some((context, _)) = &self.pinned {
            // SAFETY: they are unregistered once, and their owner has waited for its streams.
            context.release(|api| unsafe { api.cuMemHostUnregister(self.start().cast()) });
        }
    }
}

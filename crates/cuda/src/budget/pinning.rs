//! How much host memory may be pinned.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Counts the pinned memory that the process can do without: host weights and swap space.
pub(crate) struct PinLedger {
    limit: u64,
    pinned: AtomicU64,
}

impl PinLedger {
    pub(crate) fn new(limit: u64) -> Self {
        Self { limit, pinned: AtomicU64::new(0) }
    }

    pub(crate) fn request(self: &Arc<Self>, bytes: u64) -> Option<PinGrant> {
        let add = |pinned: u64| pinned.checked_add(bytes).filter(|&all| all <= self.limit);
        self.pinned.fetch_update(Relaxed, Relaxed, add).ok()?;
        Some(PinGrant { ledger: self.clone(), bytes })
    }
}

/// Leave to pin some bytes. They count against the limit until it is dropped.
pub(crate) struct PinGrant {
    ledger: Arc<PinLedger>,
    bytes: u64,
}

impl PinGrant {
    /// Reports that the driver would not pin the bytes after all.
    #[allow(dead_code)]
    pub(crate) fn refused(self) {
        tracing::debug!("the driver would not pin {} MiB", self.bytes >> 20);
    }
}

impl Drop for PinGrant {
    fn drop(&mut self) {
        self.ledger.pinned.fetch_sub(self.bytes, Relaxed);
    }
}

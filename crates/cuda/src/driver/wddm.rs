//! The budgets that Windows gives this process on a card.
//!
//! These are the figures of DXGI's `QueryVideoMemoryInfo`. They are read through the plain functions
//! of `d3dkmthk.h` that lie beneath it, because WSL has those too.

use super::Driver;

const LIBRARY: &str = if cfg!(windows) { "gdi32.dll" } else { "libdxcore.so" };

type Call<T> = unsafe extern "system" fn(*mut T) -> i32;

/// `D3DKMT_OPENADAPTERFROMLUID`.
#[repr(C)]
struct OpenAdapter {
    luid: [u32; 2],
    adapter: u32,
}

/// `D3DKMT_QUERYVIDEOMEMORYINFO`.
#[derive(Default)]
#[repr(C)]
struct QueryMemory {
    /// Zero is this process.
    process: usize,
    adapter: u32,
    segment_group: u32,
    budget: u64,
    usage: u64,
    reservation: u64,
    available_for_reservation: u64,
    physical_adapter: u32,
}

/// What the process may use of one kind of memory before Windows pages it out, and what it does use.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SystemBudget {
    pub(crate) limit: u64,
    pub(crate) used: u64,
}

/// One card, as Windows's display driver model (WDDM) knows it. It stays open until the process ends.
pub(crate) struct WddmAdapter {
    query: Call<QueryMemory>,
    handle: u32,
}

impl WddmAdapter {
    pub(crate) fn open(driver: &Driver, luid: [u32; 2]) -> Option<Self> {
        let library = driver.companion(LIBRARY)?;
        let mut request = OpenAdapter { luid, adapter: 0 };
        // SAFETY: these are the signatures of d3dkmthk.h, `request` outlives the call, and the
        // library stays loaded.
        unsafe {
            let open = library.get::<Call<OpenAdapter>>("D3DKMTOpenAdapterFromLuid").ok()?;
            let query = *library.get::<Call<QueryMemory>>("D3DKMTQueryVideoMemoryInfo").ok()?;
            (open(&mut request) == 0).then_some(Self { query, handle: request.adapter })
        }
    }

    /// Of the card's own memory: the local segment group.
    pub(crate) fn card_budget(&self) -> Option<SystemBudget> {
        self.budget(0)
    }

    /// Of host memory that the card can reach, as pinned memory is: the non-local segment group.
    pub(crate) fn host_budget(&self) -> Option<SystemBudget> {
        self.budget(1)
    }

    fn budget(&self, segment_group: u32) -> Option<SystemBudget> {
        let mut request = QueryMemory { adapter: self.handle, segment_group, ..Default::default() };
        // SAFETY: the adapter is open, and `request` outlives the call.
        let status = unsafe { (self.query)(&mut request) };
        let budget = SystemBudget { limit: request.budget, used: request.usage };
        (status == 0 && budget.limit > 0).then_some(budget)
    }
}

//! NVML, the library behind `nvidia-smi`. It comes with the driver, but a container may lack it.

use std::ffi::{CStr, c_char, c_uint, c_void};
use std::ptr;

use libloading::Library;

use super::Driver;

const LIBRARY: &str = if cfg!(windows) { "nvml.dll" } else { "libnvidia-ml.so.1" };
/// With more processes than this on a card, none is listed.
const MAX_PROCESSES: usize = 256;

type Handle = *mut c_void;
type Query<T> = unsafe extern "C" fn(Handle, *mut T) -> u32;

/// `nvmlMemory_t`.
#[derive(Default)]
#[repr(C)]
struct Memory {
    total: u64,
    free: u64,
    used: u64,
}

/// `nvmlProcessInfo_v2_t`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct ProcessInfo {
    pid: u32,
    bytes: u64,
    instance_ids: [u32; 2],
}

/// A process that computes on a card.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CardProcess {
    /// In a container, this may be the id that the host knows it by.
    pub(crate) pid: u32,
    pub(crate) bytes: u64,
}

/// One card. Each figure is `None` where the system does not give it.
pub(crate) struct NvmlCard {
    library: &'static Library,
    handle: Handle,
}

// SAFETY: NVML is thread-safe, and its handles last until it is shut down, which it never is.
unsafe impl Send for NvmlCard {}
// SAFETY: as above.
unsafe impl Sync for NvmlCard {}

impl NvmlCard {
    /// By its place on the bus, since NVML numbers cards in its own way.
    pub(crate) fn open(driver: &Driver, bus_id: &CStr) -> Option<Self> {
        type Find = unsafe extern "C" fn(*const c_char, *mut Handle) -> u32;
        let library = driver.companion(LIBRARY)?;
        let mut handle = ptr::null_mut();
        // SAFETY: these are the signatures of nvml.h, and both pointers outlive the call.
        let found = unsafe {
            let start = library.get::<unsafe extern "C" fn() -> u32>("nvmlInit_v2").ok()?;
            let find = library.get::<Find>("nvmlDeviceGetHandleByPciBusId_v2").ok()?;
            start() == 0 && find(bus_id.as_ptr(), &mut handle) == 0
        };
        found.then_some(Self { library, handle })
    }

    /// The memory that no program holds.
    pub(crate) fn free_bytes(&self) -> Option<u64> {
        // SAFETY: it fills in an `nvmlMemory_t`.
        unsafe { self.query::<Memory>("nvmlDeviceGetMemoryInfo") }.map(|memory| memory.free)
    }

    /// Whether a desktop draws with it.
    pub(crate) fn has_display(&self) -> Option<bool> {
        // SAFETY: it fills in an `nvmlEnableState_t`.
        unsafe { self.query::<c_uint>("nvmlDeviceGetDisplayActive") }.map(|state| state != 0)
    }

    /// Those whose memory is known, which under Windows is none.
    pub(crate) fn processes(&self) -> Option<Vec<CardProcess>> {
        type List = unsafe extern "C" fn(Handle, *mut c_uint, *mut ProcessInfo) -> u32;
        let mut all = vec![ProcessInfo::default(); MAX_PROCESSES];
        let mut count = MAX_PROCESSES as c_uint;
        // SAFETY: this is the signature of nvml.h, and `all` has room for `count` entries. The
        // function's third version is avoided, since drivers differ on the size of its entries.
        let code = unsafe {
            let list = self.library.get::<List>("nvmlDeviceGetComputeRunningProcesses_v2").ok()?;
            list(self.handle, &mut count, all.as_mut_ptr())
        };
        let known = all.iter().take(count as usize).filter(|info| info.bytes != u64::MAX);
        let process = |info: &ProcessInfo| CardProcess { pid: info.pid, bytes: info.bytes };
        (code == 0).then(|| known.map(process).collect())
    }

    /// # Safety
    /// The function `name` must take a card and fill in a `T`.
    unsafe fn query<T: Default>(&self, name: &str) -> Option<T> {
        let mut value = T::default();
        // SAFETY: passed on to the caller; `value` outlives the call.
        let code = unsafe { self.library.get::<Query<T>>(name).ok()?(self.handle, &mut value) };
        (code == 0).then_some(value)
    }
}

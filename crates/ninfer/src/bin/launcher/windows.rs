//! Windows cannot replace a process, so the launcher and the engine are made to stop as one.

use std::{io, ptr};

use windows_sys::Win32::System::Console::SetConsoleCtrlHandler;
use windows_sys::Win32::System::JobObjects::{
    AssignProcessToJobObject, CreateJobObjectW, JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE,
    JOBOBJECT_EXTENDED_LIMIT_INFORMATION, JobObjectExtendedLimitInformation,
    SetInformationJobObject,
};
use windows_sys::Win32::System::Threading::GetCurrentProcess;
use windows_sys::core::BOOL;

/// From here on, a child dies if this process is killed, and Ctrl-C is the child's to answer.
pub(super) fn share_fate() -> io::Result<()> {
    extern "system" fn keep_waiting(_event: u32) -> BOOL {
        1
    }

    let mut limits = JOBOBJECT_EXTENDED_LIMIT_INFORMATION::default();
    limits.BasicLimitInformation.LimitFlags = JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE;
    let class = JobObjectExtendedLimitInformation;
    let bytes = size_of_val(&limits) as u32;
    // SAFETY: `limits` is the structure of its class and outlives the call, and the handler touches
    // nothing. The job's only handle is never closed, so it closes when this process ends.
    let is_done = unsafe {
        let job = CreateJobObjectW(ptr::null(), ptr::null());
        !job.is_null()
            && SetInformationJobObject(job, class, (&raw const limits).cast(), bytes) != 0
            && AssignProcessToJobObject(job, GetCurrentProcess()) != 0
            && SetConsoleCtrlHandler(Some(keep_waiting), 1) != 0
    };
    if is_done { Ok(()) } else { Err(io::Error::last_os_error()) }
}

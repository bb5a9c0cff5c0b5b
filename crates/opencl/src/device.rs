//! An open device: its context, its compiled programs and its memory.

use std::collections::HashMap;
use std::path::PathBuf;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use ninfer_gpu::{CachedBinary, Tuning};
use opencl3::context::Context;
use opencl3::kernel::Kernel;
use opencl3::memory::{Buffer, CL_MEM_ALLOC_HOST_PTR, CL_MEM_READ_WRITE, ClMem};
use opencl3::program::Program;
use opencl3::types::cl_mem;

use crate::devices::{DeviceInfo, Found};
use crate::error::{OpenClError, Result};
use crate::sources::Variant;
use crate::tuning::{self, Abilities, Options};

/// Locked while its program is compiled, so that each is compiled once and several at a time.
type ProgramCell = Arc<Mutex<Option<Program>>>;

pub(crate) struct OpenDevice {
    pub(crate) info: DeviceInfo,
    pub(crate) shares_memory: bool,
    pub(crate) abilities: Abilities,
    pub(crate) tuning: Tuning,
    /// The bytes of every [`ClBuffer`] that is alive.
    allocated: AtomicU64,
    cache: Option<PathBuf>,
    /// Tells this device and driver from any whose binaries differ.
    identity: String,
    programs: Mutex<HashMap<(&'static str, String), ProgramCell>>,
    pub(crate) context: Context,
}

impl OpenDevice {
    pub(crate) fn open(found: Found, options: Options) -> Result<Self> {
        let DeviceInfo { name, platform, driver, .. } = &found.info;
        let abilities = Abilities::new(&found, &options)?;
        Ok(Self {
            identity: format!("{platform}\n{name}\n{driver}\n{}", found.handle.version()?),
            abilities,
            tuning: tuning::figures(&found, &abilities, &options)?,
            context: Context::from_device(&found.handle)?,
            info: found.info,
            shares_memory: found.shares_memory,
            allocated: AtomicU64::new(0),
            cache: options.cache,
            programs: Mutex::default(),
        })
    }

    pub(crate) fn allocated(&self) -> u64 {
        self.allocated.load(Relaxed)
    }

    /// Uninitialised memory. A driver may put off finding it until it is first written.
    pub(crate) fn allocate(self: &Arc<Self>, bytes: u64) -> Result<ClBuffer> {
        // Pages that both sides can reach leave the driver no reason to keep a copy for each.
        let flags = CL_MEM_READ_WRITE | if self.shares_memory { CL_MEM_ALLOC_HOST_PTR } else { 0 };
        // SAFETY: the flags ask for no host pointer, and none is given.
        let buffer =
            unsafe { Buffer::create(&self.context, flags, bytes as usize, ptr::null_mut()) }?;
        self.allocated.fetch_add(bytes, Relaxed);
        Ok(ClBuffer { buffer, bytes, device: self.clone() })
    }

    /// A kernel whose arguments nobody else sets.
    pub(crate) fn kernel(&self, variant: &Variant, entry: &str) -> Result<Kernel> {
        let cell =
            self.programs.lock().expect("no panic").entry(variant.key()).or_default().clone();
        let mut cell = cell.lock().expect("no panic");
        let program = match &mut *cell {
            Some(program) => program,
            empty => empty.insert(self.program(variant)?),
        };
        Ok(Kernel::create(program, entry)?)
    }

    fn program(&self, variant: &Variant) -> Result<Program> {
        let unit = variant.unit.name;
        let source = variant.source();
        let flags = format!("-cl-std={} -cl-mad-enable -w", self.abilities.language);
        let ingredients = [self.identity.as_str(), &flags, &source];
        let entry =
            self.cache.as_deref().map(|folder| CachedBinary::new(folder, unit, &ingredients));
        if let Some(binary) = entry.as_ref().and_then(CachedBinary::read) {
            match Program::create_and_build_from_binary(&self.context, &[&binary], &flags) {
                Ok(program) => return Ok(program),
                Err(error) => tracing::debug!("the cached {unit} kernels were refused: {error}"),
            }
        }

        let mut program = Program::create_from_source(&self.context, &source)?;
        if let Err(error) = program.build(self.context.devices(), &flags) {
            let log = program.get_build_log(self.context.default_device()).unwrap_or_default();
            return Err(OpenClError::Compile { unit, log: format!("{error}\n{}", log.trim()) });
        }
        if let Some(entry) = entry
            && let Ok([binary]) = program.get_binaries().as_deref()
            && let Err(error) = entry.write(binary)
        {
            tracing::debug!("the {unit} kernels could not be cached: {error}");
        }
        Ok(program)
    }
}

/// One allocation.
pub(crate) struct ClBuffer {
    buffer: Buffer<u8>,
    bytes: u64,
    device: Arc<OpenDevice>,
}

impl ClBuffer {
    pub(crate) fn handle(&self) -> cl_mem {
        self.buffer.get()
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }
}

impl Drop for ClBuffer {
    fn drop(&mut self) {
        self.device.allocated.fetch_sub(self.bytes, Relaxed);
    }
}

//! An open device.

use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use ninfer_gpu::Tuning;
use wgpu::{Adapter, Features, PollError, PollStatus, PollType, SubmissionIndex};

use crate::abilities::{self, Abilities, GROUP};
use crate::api::DroppedInTurn;
use crate::error::{Result, WgpuError};
use crate::memory::BLOCK_BYTES;
use crate::pipelines::Pipelines;
use crate::{Api, DeviceInfo, DeviceKind, Options, devices, native};

/// How long a wait for a card keeps a core busy, before it is left to the driver.
const LONGEST_WATCH: Duration = Duration::from_millis(10);
/// About half an hour of them.
const MOST_TIMEOUTS: usize = 900;

pub(crate) struct OpenDevice {
    pub(crate) api: Api,
    pub(crate) info: DeviceInfo,
    pub(crate) abilities: Abilities,
    pub(crate) shares_memory: bool,
    pub(crate) tuning: Tuning,
    /// The most groups that a dispatch has along each axis.
    pub(crate) max_groups: usize,
    /// The footprints of the queues that are alive.
    pub(crate) allocated: AtomicU64,
    /// The first error that no call was waiting for. The device is of no use after it.
    fault: Arc<OnceLock<String>>,
    pub(crate) handles: DroppedInTurn<Handles>,
}

pub(crate) struct Handles {
    pub(crate) pipelines: Pipelines,
    pub(crate) queue: wgpu::Queue,
    pub(crate) device: wgpu::Device,
    pub(crate) adapter: Adapter,
}

impl OpenDevice {
    pub(crate) fn open(api: Api, number: usize, options: &Options) -> Result<Self> {
        let _turn = api.turn();
        let (adapter, info) = devices::adapter(api, number)?;
        if let Some(lacks) = abilities::lacking(api, &adapter) {
            return Err(WgpuError::Unsuitable { device: info.name, lacks });
        }
        let abilities =
            if options.extensions { Abilities::of(api, &adapter) } else { Abilities::default() };
        let limits = adapter.limits();
        let for_vulkan = match api {
            Api::Vulkan => Features::PIPELINE_CACHE | Features::PASSTHROUGH_SHADERS,
            Api::Metal | Api::OpenGl => Features::empty(),
        };
        let wanted = wgpu::DeviceDescriptor {
            required_features: abilities.features() | for_vulkan,
            required_limits: limits.clone(),
            // SAFETY: the only experimental feature is cooperative matrices, which the conformance
            // suite holds to the reference.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            memory_hints: wgpu::MemoryHints::Manual {
                suballocated_device_memory_block_size: BLOCK_BYTES..BLOCK_BYTES,
            },
            ..Default::default()
        };
        let opened = native::open_compute_queue(&adapter, &wanted).unwrap_or_else(|| {
            pollster::block_on(adapter.request_device(&wanted)).map_err(|error| error.to_string())
        });
        let (device, queue) = opened.map_err(|message| WgpuError::Driver { api, message })?;

        let fault = Arc::new(OnceLock::new());
        let kept = fault.clone();
        device.on_uncaptured_error(Arc::new(move |error| drop(kept.set(error.to_string()))));
        let kept = fault.clone();
        device.set_device_lost_callback(move |_, message| {
            drop(kept.set(format!("the device was lost ({message})")));
        });

        let shares_memory = match info.kind {
            DeviceKind::Discrete => false,
            DeviceKind::Unknown => info.memory.is_none(),
            DeviceKind::Integrated | DeviceKind::Software => true,
        };
        let max_buffer = limits.max_buffer_size.min(limits.max_storage_buffer_binding_size);
        let tuning = Tuning {
            group: GROUP,
            // No API counts a device's cores.
            busy_groups: if shares_memory { 64 } else { 512 },
            max_allocation: max_buffer.min(options.max_allocation).min(Tuning::LARGEST_ALLOCATION),
            // A few tenths of a second on the slowest device of each class.
            launch_work: match (shares_memory, abilities.matrices) {
                (true, None) => 1 << 34,
                (true, Some(_)) | (false, None) => 1 << 36,
                (false, Some(_)) => 1 << 39,
            },
            // A software device stands in for a card in tests.
            swaps: !shares_memory || info.kind == DeviceKind::Software,
        };
        let pipelines = Pipelines::new(api, &device, options.cache.as_deref());
        Ok(Self {
            api,
            info,
            abilities,
            shares_memory,
            tuning,
            max_groups: limits.max_compute_workgroups_per_dimension.min(options.max_groups)
                as usize,
            allocated: AtomicU64::new(0),
            fault,
            handles: DroppedInTurn::new(api, Handles { pipelines, queue, device, adapter }),
        })
    }

    pub(crate) fn failure(&self, message: impl ToString) -> WgpuError {
        WgpuError::Driver { api: self.api, message: message.to_string() }
    }

    /// Has every later [`check`](Self::check) fail.
    pub(crate) fn fail(&self, message: &str) {
        self.fault.get_or_init(|| message.into());
    }

    /// Fails if any call so far has.
    pub(crate) fn check(&self) -> Result<()> {
        let fault = self.fault.get().cloned().or_else(native::validation_fault);
        fault.map_or(Ok(()), |message| Err(self.failure(message)))
    }

    /// Waits for a submission, or else for all.
    pub(crate) fn wait(&self, submission: Option<SubmissionIndex>) -> Result<()> {
        // Being woken costs a few hundredths of a card's step, so a short step is watched instead. A GPU
        // in the processor would lose the power that this takes.
        let start = Instant::now();
        while submission.is_none() && !self.shares_memory && start.elapsed() < LONGEST_WATCH {
            if self.poll(PollType::Poll)?.is_some_and(|status| status.is_queue_empty()) {
                return Ok(());
            }
            thread::yield_now();
        }
        // OpenGL gives up after two seconds, whatever it is asked.
        let wanted = PollType::Wait { submission_index: submission, timeout: None };
        for _ in 0..MOST_TIMEOUTS {
            if self.poll(wanted.clone())?.is_some() {
                return Ok(());
            }
        }
        self.fail("the device has stopped answering");
        self.check()
    }

    /// `None` if it timed out.
    fn poll(&self, wanted: PollType) -> Result<Option<PollStatus>> {
        self.check()?;
        // wgpu panics if the device is lost meanwhile, as it is when a watchdog resets it.
        let polled = panic::catch_unwind(AssertUnwindSafe(|| self.handles.device.poll(wanted)));
        self.check()?;
        match polled.map_err(|_| self.failure("the device was lost"))? {
            Err(PollError::Timeout) => Ok(None),
            other => other.map(Some).map_err(|error| self.failure(error)),
        }
    }
}

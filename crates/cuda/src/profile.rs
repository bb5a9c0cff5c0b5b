//! The time that each kernel takes.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::CudaError;
use crate::driver::{CudaEvent, CudaStream, Kernel, KernelParameters, LaunchConfig};

/// Long enough for the host to enqueue a step.
const PAUSE_NANOSECONDS: u64 = 4_000_000;

/// Times the kernels of a back end's executors. While it runs, steps use neither graphs nor
/// dependent launch, and are slower.
#[derive(Clone, Default)]
pub struct Profiler(Arc<Mutex<Option<KernelProfile>>>);

impl Profiler {
    /// Times every step that is submitted from now on.
    pub fn start(&self) {
        *self.profile() = Some(KernelProfile::default());
    }

    /// Stops, and returns a table of kernels for each size of step. It leaves out a step in flight.
    pub fn finish(&self) -> String {
        self.profile().take().map(|profile| profile.to_string()).unwrap_or_default()
    }

    pub(crate) fn is_running(&self) -> bool {
        self.profile().is_some()
    }

    /// Adds a step that the card has finished.
    pub(crate) fn add(&self, trace: StepTrace) -> Result<(), CudaError> {
        let mut profile = self.profile();
        let Some(profile) = profile.as_mut() else { return Ok(()) };
        let totals = profile.by_tokens.entry(trace.tokens).or_default();
        totals.steps += 1;
        let mut start = trace.start;
        for (site, end) in trace.ends.into_inner() {
            let total = totals.sites.entry(site).or_default();
            total.launches += 1;
            total.milliseconds += f64::from(end.milliseconds_since(&start)?);
            start = end;
        }
        Ok(())
    }

    fn profile(&self) -> MutexGuard<'_, Option<KernelProfile>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct PauseParameters {
    nanoseconds: u64,
}

// SAFETY: it is the one number that pause.cu takes.
unsafe impl KernelParameters for PauseParameters {}

/// The events of one step. A kernel's time runs from the end of the one before it, and so includes
/// its launch.
pub(crate) struct StepTrace {
    tokens: u32,
    start: CudaEvent,
    ends: RefCell<Vec<(LaunchSite, CudaEvent)>>,
}

impl StepTrace {
    /// Marks the start of a step, after a pause in which the host gets ahead of the card.
    pub(crate) fn begin(
        stream: &CudaStream,
        pause: &Kernel<PauseParameters>,
        tokens: u32,
    ) -> Result<Self, CudaError> {
        let parameters = PauseParameters { nanoseconds: PAUSE_NANOSECONDS };
        pause.launch(stream, LaunchConfig::new([1, 1, 1], 1), false, &parameters)?;
        Ok(Self { tokens, start: CudaEvent::record(stream)?, ends: RefCell::default() })
    }

    pub(crate) fn launched(
        &self,
        stream: &CudaStream,
        kernel: &str,
        grid: [u32; 3],
    ) -> Result<(), CudaError> {
        let end = CudaEvent::record(stream)?;
        self.ends.borrow_mut().push((LaunchSite { kernel: kernel.into(), grid }, end));
        Ok(())
    }
}

/// Launches with the same kernel and grid are added up together.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct LaunchSite {
    kernel: String,
    grid: [u32; 3],
}

#[derive(Default)]
struct SiteTotal {
    launches: u64,
    milliseconds: f64,
}

/// The steps of one size.
#[derive(Default)]
struct StepTotals {
    steps: u64,
    sites: BTreeMap<LaunchSite, SiteTotal>,
}

#[derive(Default)]
struct KernelProfile {
    by_tokens: BTreeMap<u32, StepTotals>,
}

impl fmt::Display for KernelProfile {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (tokens, StepTotals { steps, sites }) in &self.by_tokens {
            let all: f64 = sites.values().map(|total| total.milliseconds).sum();
            let each = all / *steps as f64;
            writeln!(formatter, "{steps} steps of {tokens} tokens: {each:.3} ms each")?;
            writeln!(formatter, "  share  ms/step  launches  us/launch  kernel [grid]")?;
            let mut sites: Vec<_> = sites.iter().collect();
            sites.sort_by(|(_, a), (_, b)| b.milliseconds.total_cmp(&a.milliseconds));
            for (LaunchSite { kernel, grid }, &SiteTotal { launches, milliseconds }) in sites {
                writeln!(
                    formatter,
                    "{:6.1}% {:8.3} {launches:9} {:10.1}  {kernel} {grid:?}",
                    100.0 * milliseconds / all,
                    milliseconds / *steps as f64,
                    1000.0 * milliseconds / launches as f64,
                )?;
            }
        }
        Ok(())
    }
}

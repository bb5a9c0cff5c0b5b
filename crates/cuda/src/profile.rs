//! The time that each kernel takes.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::CudaError;
use crate::driver::{Event, Kernel, Stream};
use crate::launch::Launch;

/// Times the kernels of a back end's executors. While it runs, steps use neither graphs nor
/// dependent launch, and are slower.
#[derive(Clone, Default)]
pub struct Profiler(Arc<Mutex<Option<Profile>>>);

impl Profiler {
    /// Times every step from now on.
    pub fn start(&self) {
        *self.running() = Some(Profile::default());
    }

    /// Stops, and returns a table of kernels for each size of step.
    pub fn finish(&self) -> String {
        self.running().take().map(|profile| profile.to_string()).unwrap_or_default()
    }

    pub(crate) fn running(&self) -> MutexGuard<'_, Option<Profile>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A kernel's name and grid.
type Site = (String, [u32; 3]);

#[derive(Default)]
struct Total {
    launches: u64,
    milliseconds: f64,
}

/// Times from the end of one kernel to the end of the next, so each includes its launch.
#[derive(Default)]
pub(crate) struct Profile {
    ends: RefCell<Vec<(Kernel, Launch, Event)>>,
    /// For each size of step, the number of steps and each site's total.
    totals: BTreeMap<u32, (u64, BTreeMap<Site, Total>)>,
}

impl Profile {
    /// Marks the start of a step, after a pause in which the host gets ahead of the card.
    pub(crate) fn begin(stream: &Stream, pause: Kernel) -> Result<Event, CudaError> {
        stream.launch(pause, Launch::new([1, 1, 1], 1), false, &4_000_000u64)?;
        stream.mark()
    }

    pub(crate) fn launched(
        &self,
        stream: &Stream,
        kernel: Kernel,
        launch: Launch,
    ) -> Result<(), CudaError> {
        self.ends.borrow_mut().push((kernel, launch, stream.mark()?));
        Ok(())
    }

    /// Adds up a step that began at `start` and has finished.
    pub(crate) fn finished(
        &mut self,
        stream: &Stream,
        mut start: Event,
        tokens: u32,
    ) -> Result<(), CudaError> {
        let (steps, sites) = self.totals.entry(tokens).or_default();
        *steps += 1;
        for (kernel, launch, end) in self.ends.take() {
            let total = sites.entry((stream.context.name_of(kernel), launch.grid)).or_default();
            total.launches += 1;
            total.milliseconds += f64::from(end.milliseconds_since(&start)?);
            start = end;
        }
        Ok(())
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (tokens, (steps, sites)) in &self.totals {
            let all: f64 = sites.values().map(|total| total.milliseconds).sum();
            let each = all / *steps as f64;
            writeln!(formatter, "{steps} steps of {tokens} tokens: {each:.3} ms each")?;
            writeln!(formatter, "  share  ms/step  launches  us/launch  kernel [grid]")?;
            let mut sites: Vec<_> = sites.iter().collect();
            sites.sort_by(|a, b| b.1.milliseconds.total_cmp(&a.1.milliseconds));
            for ((name, grid), &Total { launches, milliseconds }) in sites {
                writeln!(
                    formatter,
                    "{:6.1}% {:8.3} {launches:9} {:10.1}  {name} {grid:?}",
                    100.0 * milliseconds / all,
                    milliseconds / *steps as f64,
                    1000.0 * milliseconds / launches as f64,
                )?;
            }
        }
        Ok(())
    }
}

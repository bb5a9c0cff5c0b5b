//! A loaded program, and how a step runs.

use ninfer_program::{
    Error, Executor, InFlight, LogitsOutput, Pass, Span, SwapBytes, SwapSpace, Transfer,
};

use crate::CudaError;
use crate::driver::{DeviceMemory, HostMemory, Stream};
use crate::graphs::Graphs;
use crate::lowered::Lowered;
use crate::ops::Selector;
use crate::profile::{Profile, Profiler};
use crate::spill::HostPlaces;
use crate::step::Step;
use crate::tables::Layout;

/// How steps are launched.
#[derive(Clone)]
pub(crate) struct Switches {
    pub(crate) graphs: bool,
    /// Programmatic dependent launch.
    pub(crate) overlap: bool,
    pub(crate) profiler: Profiler,
}

pub(crate) struct CudaExecutor {
    // First, so that dropping it waits for the card before any memory goes.
    stream: Stream,
    lowered: Lowered,
    graphs: Graphs,
    overlap: bool,
    profiler: Profiler,
    /// The step's tables, and then its answers.
    staging: HostMemory,
    places: HostPlaces,
    in_flight: InFlight<Vec<LogitsOutput>>,
    _memory: DeviceMemory,
}

impl CudaExecutor {
    pub(crate) fn new(
        lowered: Lowered,
        stream: Stream,
        memory: DeviceMemory,
        switches: Switches,
    ) -> Result<Self, CudaError> {
        let capacity = lowered.capacity;
        let table_words = Layout::most_words(&capacity, lowered.layout.parts_wanted);
        let words = table_words.max(Selector::most_words(&capacity));
        let mut staging = HostMemory::new(&stream.context, words);
        let graphs = if switches.graphs {
            Graphs::record(&lowered, &stream, switches.overlap, staging.words())?
        } else {
            Graphs::default()
        };
        stream.wait()?;
        Ok(Self {
            stream,
            lowered,
            graphs,
            overlap: switches.overlap,
            profiler: switches.profiler,
            staging,
            places: HostPlaces::default(),
            in_flight: InFlight::default(),
            _memory: memory,
        })
    }

    fn step(&mut self, pass: Pass, spans: &[Span<'_>]) -> Result<Vec<LogitsOutput>, CudaError> {
        let Self { stream, lowered, overlap, .. } = self;
        let staging = self.staging.words();
        let tables = lowered.layout.write(pass, spans, staging);
        let bytes = bytemuck::cast_slice(&staging[..tables.words]);
        // SAFETY: `staging` is next written by a download that is ordered after this copy, or by
        // the next step, and `run_pass` waits for the stream before it returns.
        unsafe { stream.start_upload(lowered.layout.start, bytes) }?;
        let mut profile = self.profiler.running();
        let start = profile.as_ref().map(|_| Profile::begin(stream, lowered.pause)).transpose()?;

        let overlap = *overlap && profile.is_none();
        let step = Step { spans, tables: &tables, stream, overlap, profile: profile.as_ref() };
        match self.graphs.find(&step) {
            Some(graph) => stream.replay(graph)?,
            None => lowered.pass(pass).launch(&step)?,
        }
        let selections = lowered.pass(pass).selector.answer(&step, staging)?;

        if let Some((profile, start)) = profile.as_mut().zip(start) {
            profile.finished(stream, start, tables.token_ids.count)?;
        }
        Ok(selections)
    }
}

impl CudaExecutor {
    fn compute(&mut self, pass: Pass, spans: &[Span<'_>]) -> Result<Vec<LogitsOutput>, Error> {
        self.lowered.rules.check(pass, spans)?;
        // A step that succeeds has already waited, for its answers.
        Ok(self.step(pass, spans).inspect_err(|_| _ = self.stream.wait())?)
    }
}

impl Executor for CudaExecutor {
    fn submit(&mut self, pass: Pass, spans: &[Span<'_>]) -> Result<(), Error> {
        self.in_flight.check_idle()?;
        let outputs = self.compute(pass, spans)?;
        self.in_flight.set(outputs);
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<LogitsOutput>, Error> {
        self.in_flight.take()
    }

    fn copy_state(&mut self, from: u32, to: u32) -> Result<(), Error> {
        self.lowered.rules.check_slot(from)?;
        self.lowered.rules.check_slot(to)?;
        Ok(self.lowered.slots.copy(&self.stream, from, to)?)
    }

    fn swap_bytes(&self) -> Option<SwapBytes> {
        let page = self.lowered.caches.values().map(|pool| pool.bytes as u64).sum();
        Some(SwapBytes { page, slot: self.lowered.slots.pool.bytes as u64 })
    }

    fn reserve_swap(&mut self, wanted: SwapSpace) -> Option<SwapSpace> {
        // The old places go first, since the system may not pin both. No copy may still use them.
        _ = self.stream.wait();
        self.places = HostPlaces::default();
        self.places = HostPlaces::reserve(&self.stream.context, &self.lowered, wanted);
        Some(self.places.granted)
    }

    fn swap(&mut self, transfers: &[Transfer]) -> Result<(), Error> {
        self.lowered.rules.check_transfers(transfers, self.places.granted)?;
        Ok(self.places.transfer(&self.stream, &self.lowered, transfers)?)
    }
}

impl Drop for CudaExecutor {
    fn drop(&mut self) {
        // A profile that nobody has collected was asked for by NINFER_CUDA_PROFILE.
        eprint!("{}", self.profiler.finish());
    }
}

//! A loaded program, and how a step runs.

use std::sync::Arc;

use ninfer_program::{
    Buffer, Capacity, Error, Executor, ExpertCacheStats, InFlight, LogitsOutput, Pass, Program,
    Span, SwapBytes, SwapSpace, Transfer,
};

use crate::CudaError;
use crate::card::Card;
use crate::driver::{CudaStream, HostBuffer};
use crate::graphs::Graphs;
use crate::lowered::Lowered;
use crate::matmul::Uploads;
use crate::offload::{ExpertServer, Offloaded};
use crate::ops::{LogitsSelector, PendingLogits, split_targets};
use crate::profile::{Profiler, StepTrace};
use crate::program_memory::ProgramMemory;
use crate::step::CardStep;
use crate::swap::HostSwap;
use crate::tables::TableLayout;

/// How steps are launched.
#[derive(Clone)]
pub(crate) struct Switches {
    pub(crate) graphs: bool,
    /// Programmatic dependent launch.
    pub(crate) overlap: bool,
    pub(crate) profiler: Profiler,
}

/// What `collect` needs of a step, whose spans are gone by then.
struct EnqueuedStep {
    pass: Pass,
    logits: Option<PendingLogits>,
    trace: Option<StepTrace>,
}

/// All its work goes through its own stream, so it happens in the order of the calls.
pub(crate) struct CudaExecutor {
    stream: Arc<CudaStream>,
    lowered: Lowered,
    graphs: Graphs,
    /// Answers the graphs, if experts are offloaded.
    expert_server: Option<ExpertServer>,
    switches: Switches,
    // These two are kept here because the expert server has the offloaded ops locked during a step.
    is_asynchronous: bool,
    expert_cache_stats: Option<ExpertCacheStats>,
    /// Holds a step's tables, and then its outputs. The stream reads the first before it writes the
    /// second.
    staging: HostBuffer,
    swap: HostSwap,
    in_flight: InFlight<EnqueuedStep>,
    _memory: ProgramMemory,
}

impl CudaExecutor {
    /// The size of the staging buffer that [`new`](Self::new) needs.
    pub(crate) fn staging_words(program: &Program, capacity: &Capacity, card: &Card) -> usize {
        let tables = TableLayout::max_words(capacity, split_targets(program, capacity.kv, card));
        tables.max(LogitsSelector::max_output_words(capacity))
    }

    pub(crate) fn new(
        memory: ProgramMemory,
        stream: Arc<CudaStream>,
        mut staging: HostBuffer,
        lowered: Lowered,
        uploads: Uploads,
        switches: Switches,
        memory_cap: Option<u64>,
    ) -> Result<Self, CudaError> {
        let offloaded = lowered.offloaded.as_ref();
        let has_graphs = switches.graphs && offloaded.is_none_or(Offloaded::allows_graphs);
        let expert_server = match offloaded {
            Some(offloaded) if has_graphs => ExpertServer::start(offloaded)?,
            _ => None,
        };
        let graphs = uploads.run_beside(&stream, || {
            if !has_graphs {
                return Ok(Graphs::default());
            }
            Graphs::record(&lowered, &stream, switches.overlap, staging.wait_for_words()?)
        })?;
        stream.wait()?;
        Ok(Self {
            swap: HostSwap::new(lowered.caches.values().copied(), lowered.slots.pool, memory_cap),
            is_asynchronous: !offloaded.is_some_and(Offloaded::waits_for_card),
            expert_cache_stats: offloaded.and_then(Offloaded::expert_cache_stats),
            stream,
            lowered,
            graphs,
            expert_server,
            switches,
            staging,
            in_flight: InFlight::default(),
            _memory: memory,
        })
    }

    /// Enqueues the upload of the tables, the kernels, and the download of the outputs.
    fn enqueue(&mut self, pass: Pass, spans: &[Span<'_>]) -> Result<EnqueuedStep, CudaError> {
        let layout = &self.lowered.layout;
        // This has to wait only if the step before failed, and may have left a copy in flight.
        let tables = layout.write(pass, spans, self.staging.wait_for_words()?);
        self.staging.start_upload(0..4 * tables.words, layout.start)?;

        let trace = if self.switches.profiler.is_running() {
            Some(StepTrace::begin(&self.stream, &self.lowered.pause, tables.token_ids.count)?)
        } else {
            None
        };
        let step = CardStep {
            spans,
            tables: &tables,
            stream: &self.stream,
            overlap: self.switches.overlap && trace.is_none(),
            is_recorded: false,
            trace: trace.as_ref(),
            offloaded: self.lowered.offloaded.as_ref(),
        };
        let ops = self.lowered.pass(pass);
        if let Some(graph) = self.graphs.find(&step) {
            step.offloaded.map_or(Ok(()), |offloaded| offloaded.before_replay(pass, &step))?;
            let replay = || graph.replay(&self.stream);
            match &mut self.expert_server {
                Some(server) if pass == Pass::Main => {
                    server.serve(tables.token_ids.count as usize, &self.stream, replay)?;
                }
                _ => replay()?,
            }
        } else {
            step.offloaded.map_or(Ok(()), |offloaded| offloaded.before_launches(pass, &step))?;
            ops.launch(&step)?;
        }
        let selector = ops.selector.as_ref();
        let logits = selector.map(|it| it.launch(&step, &mut self.staging)).transpose()?;
        Ok(EnqueuedStep { pass, logits, trace })
    }
}

impl Executor for CudaExecutor {
    fn submit(&mut self, pass: Pass, spans: &[Span<'_>]) -> Result<(), Error> {
        self.in_flight.check_idle()?;
        self.lowered.rules.check(pass, spans)?;
        let step = self.enqueue(pass, spans)?;
        self.in_flight.set(step);
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<LogitsOutput>, Error> {
        let step = self.in_flight.take()?;
        if let Some(server) = &mut self.expert_server {
            server.finish(&self.stream)?;
        }
        self.expert_cache_stats =
            self.lowered.offloaded.as_ref().and_then(Offloaded::expert_cache_stats);
        // Every step uploads its tables from here, so this always waits for the stream.
        let staged = self.staging.wait_for_words()?;
        let selector = &self.lowered.pass(step.pass).selector;
        let outputs = match selector.as_ref().zip(step.logits) {
            Some((selector, logits)) => selector.read_outputs(&logits, staged, &self.stream)?,
            None => Vec::new(),
        };
        if let Some(trace) = step.trace {
            self.switches.profiler.add(trace)?;
        }
        Ok(outputs)
    }

    fn is_asynchronous(&self) -> bool {
        self.is_asynchronous
    }

    fn expert_cache_stats(&self) -> Option<ExpertCacheStats> {
        self.expert_cache_stats
    }

    fn write_rows(&mut self, buffer: Buffer, first: usize, values: &[f32]) -> Result<(), Error> {
        self.in_flight.check_idle()?;
        self.lowered.rules.check_rows(buffer, first, values)?;
        Ok(self.lowered.host_rows.write(&self.stream, buffer, first, values)?)
    }

    fn read_rows(&mut self, buffer: Buffer, values: &mut [f32]) -> Result<(), Error> {
        self.in_flight.check_idle()?;
        self.lowered.rules.check_rows(buffer, 0, values)?;
        Ok(self.lowered.host_rows.read(&self.stream, buffer, values)?)
    }

    fn copy_state(&mut self, from: u32, to: u32) -> Result<(), Error> {
        self.lowered.rules.check_slot(from)?;
        self.lowered.rules.check_slot(to)?;
        Ok(self.lowered.slots.copy(&self.stream, from, to)?)
    }

    fn swap_bytes(&self) -> Option<SwapBytes> {
        Some(self.swap.place_bytes())
    }

    fn reserve_swap(&mut self, wanted: SwapSpace) -> Option<SwapSpace> {
        self.swap.reserve(&self.stream, wanted);
        Some(self.swap.granted())
    }

    fn swap(&mut self, transfers: &[Transfer]) -> Result<(), Error> {
        self.lowered.rules.check_transfers(transfers, self.swap.granted())?;
        Ok(self.swap.transfer(transfers)?)
    }
}

impl Drop for CudaExecutor {
    fn drop(&mut self) {
        // A step in flight still uses the graphs and the memory.
        self.stream.wait_before_release();
        // A profile that nobody has taken was asked for by NINFER_CUDA_PROFILE.
        eprint!("{}", self.switches.profiler.finish());
    }
}

//! A loaded program, and how a step runs.

use std::sync::Arc;

use ninfer_program::{
    Buffer, Error, Executor, ExpertCacheStats, InFlight, LogitsOutput, Pass, Span, SwapBytes,
    SwapSpace, Transfer,
};

use crate::CudaError;
use crate::driver::CudaStream;
use crate::graphs::Graphs;
use crate::lowered::Lowered;
use crate::mailbox::Mailbox;
use crate::matmul::Uploads;
use crate::offload::{ExpertServer, Offloaded};
use crate::profile::{Profiler, StepTrace};
use crate::program_memory::ProgramMemory;
use crate::select::PendingLogits;
use crate::step::CardStep;
use crate::swap::HostSwap;
use crate::tables::StepTables;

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
    overlap: bool,
    tables: StepTables,
    logits: PendingLogits,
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
    mailbox: Mailbox,
    swap: HostSwap,
    in_flight: InFlight<EnqueuedStep>,
    _memory: ProgramMemory,
}

impl CudaExecutor {
    pub(crate) fn new(
        memory: ProgramMemory,
        stream: Arc<CudaStream>,
        mailbox: Mailbox,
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
            Graphs::record(&lowered, &stream, switches.overlap, &mailbox)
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
            mailbox,
            in_flight: InFlight::default(),
            _memory: memory,
        })
    }

    /// Enqueues the step, and as much of its selection as is known.
    fn enqueue(&mut self, pass: Pass, spans: &[Span<'_>]) -> Result<EnqueuedStep, CudaError> {
        let Lowered { layout, delivery, .. } = &self.lowered;
        let selector = self.lowered.pass(pass).selector.as_ref();
        let mut early = selector.and_then(|selector| selector.early_selection(spans));
        let tables = self.mailbox.send(layout, delivery, pass, spans, early.as_mut())?;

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
            self.lowered.launch(pass, &step, &self.mailbox)?;
        }
        let logits = match selector {
            Some(selector) => selector.follow_step(&step, early, &mut self.mailbox)?,
            None => PendingLogits::default(),
        };
        // Windows holds launches back until something asks about the stream.
        self.stream.is_idle()?;
        Ok(EnqueuedStep { pass, overlap: step.overlap, tables, logits, trace })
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
        let EnqueuedStep { pass, overlap, tables, logits, trace } = step;
        let step = CardStep {
            spans: &[],
            tables: &tables,
            stream: &self.stream,
            overlap,
            is_recorded: false,
            trace: trace.as_ref(),
            offloaded: None,
        };
        let outputs = match &self.lowered.pass(pass).selector {
            Some(selector) => selector.collect(&step, logits, &mut self.mailbox)?,
            None => Vec::new(),
        };
        self.mailbox.wait_for_step()?;
        if let Some(trace) = trace {
            // Its last event comes after the results.
            self.stream.wait()?;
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

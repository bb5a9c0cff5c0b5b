//! A loaded program, and how a step runs.

use ninfer_program::{
    Capacity, Error, Executor, Op, Pick, Program, Rows, Selection, Span, StepRules,
};

use crate::CudaError;
use crate::driver::{DeviceMemory, Graph, HostMemory, Kernel, Stream};
use crate::experts::experts;
use crate::loader::Loader;
use crate::matmul::{Weights, leading_mlp};
use crate::ops::{self, Selector, Slots};
use crate::profile::{Profile, Profiler};
use crate::step::{DeviceOp, Step};
use crate::tables::Layout;

/// The largest decode batch that has a graph. Larger steps last long enough to hide their launches.
const GRAPH_BATCH: usize = 32;

/// How steps are launched.
#[derive(Clone)]
pub(crate) struct Switches {
    pub(crate) graphs: bool,
    /// Programmatic dependent launch.
    pub(crate) overlap: bool,
    pub(crate) profiler: Profiler,
}

/// A program's ops, with their memory assigned.
pub(crate) struct Lowered {
    /// Each op but the last, with the kind of rows that it writes.
    ops: Vec<(Rows, Box<dyn DeviceOp>)>,
    selector: Selector,
    slots: Slots,
    pause: Kernel,
    layout: Layout,
    capacity: Capacity,
    rules: StepRules,
}

impl Lowered {
    pub(crate) fn new(program: &Program, loader: &mut Loader) -> Result<Self, CudaError> {
        let capacity = loader.capacity;
        let parts_wanted = ops::parts_wanted(program, capacity.kv, loader.card);
        let start = loader.alloc(Layout::most_words(&capacity, parts_wanted).saturating_mul(4));
        let mut slots = Slots::new(program, loader);
        let mut weights = Weights::default();
        let (mut lowered, mut selector) = (Vec::new(), None);
        let mut ops = program.ops().iter();
        while let (mlp, Some(op)) = (leading_mlp(ops.as_slice()), ops.next()) {
            if let Some(pair) = mlp {
                lowered.push((program.shape(pair[0].output).rows, weights.mlp(loader, pair)?));
                ops.next();
                continue;
            }
            lowered.push(match op {
                Op::Embed(op) => (Rows::Tokens, weights.embed(loader, op)?),
                Op::Linear(op) => (program.shape(op.output).rows, weights.linear(loader, op)?),
                Op::Experts(op) => (Rows::Tokens, experts(loader, op, &mut weights)?),
                Op::Attention(op) => (Rows::Tokens, ops::attention(loader, op, parts_wanted)?),
                Op::DeltaNet(op) => (Rows::Tokens, ops::delta_net(loader, op, &mut slots)?),
                Op::Gather(op) => (Rows::Picks, ops::gather(loader, op)?),
                Op::Select(op) => {
                    selector = Some(Selector::new(loader, op)?);
                    continue;
                }
            });
        }
        Ok(Self {
            ops: lowered,
            selector: selector.expect("a program ends with a selection"),
            slots,
            pause: loader.kernel("pause", "pause_card")?,
            layout: Layout { start, parts_wanted },
            capacity,
            rules: StepRules::new(program, &capacity),
        })
    }

    fn launch(&self, step: &Step) -> Result<(), CudaError> {
        let mut needed = self.ops.iter().filter(|(rows, _)| step.rows(*rows) > 0);
        needed.try_for_each(|(_, op)| op.launch(step))
    }
}

pub(crate) struct CudaExecutor {
    // First, so that dropping it waits for the card before any memory goes.
    stream: Stream,
    lowered: Lowered,
    /// For decode steps of 1, 2, 3... sequences.
    graphs: Vec<Graph>,
    overlap: bool,
    profiler: Profiler,
    /// The step's tables, and then its answers.
    staging: HostMemory,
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
        let mut executor = Self {
            staging: HostMemory::new(&stream.context, words),
            stream,
            lowered,
            graphs: Vec::new(),
            overlap: switches.overlap,
            profiler: switches.profiler,
            _memory: memory,
        };
        if switches.graphs && capacity.context > 0 {
            let most = GRAPH_BATCH.min(capacity.spans).min(capacity.tokens).min(capacity.picks);
            executor.graphs =
                (1..=most).map(|batch| executor.record(batch)).collect::<Result<_, _>>()?;
        }
        executor.stream.wait()?;
        Ok(executor)
    }

    /// Records a decode step. Graphs take memory on the card, so all are made before the first step.
    fn record(&mut self, batch: usize) -> Result<Graph, CudaError> {
        let span = Span { tokens: &[0], pages: &[0], picks: &[Pick::default()], ..Span::default() };
        let tables = self.lowered.layout.write(&vec![span; batch], self.staging.words());
        let step =
            Step { tables: &tables, stream: &self.stream, overlap: self.overlap, profile: None };
        self.stream.capture(|| self.lowered.launch(&step))
    }

    fn step(&mut self, spans: &[Span<'_>]) -> Result<Vec<Selection>, CudaError> {
        let Self { stream, lowered, overlap, .. } = self;
        let staging = self.staging.words();
        let tables = lowered.layout.write(spans, staging);
        let bytes = bytemuck::cast_slice(&staging[..tables.words]);
        // SAFETY: `staging` is next written by a download that is ordered after this copy, or by
        // the next step, and `run` waits for the stream before it returns.
        unsafe { stream.start_upload(lowered.layout.start, bytes) }?;
        let mut profile = self.profiler.running();
        let start = profile.as_ref().map(|_| Profile::begin(stream, lowered.pause)).transpose()?;

        let overlap = *overlap && profile.is_none();
        let step = Step { tables: &tables, stream, overlap, profile: profile.as_ref() };
        let decodes = spans.iter().all(|span| span.tokens.len() == 1 && span.picks.len() == 1);
        match self.graphs.get(spans.len() - 1).filter(|_| decodes && profile.is_none()) {
            Some(graph) => stream.replay(graph)?,
            None => lowered.launch(&step)?,
        }
        let selections = lowered.selector.answer(&step, spans, staging)?;

        if let Some((profile, start)) = profile.as_mut().zip(start) {
            profile.finished(stream, start, tables.token_ids.count)?;
        }
        Ok(selections)
    }
}

impl Executor for CudaExecutor {
    fn run(&mut self, spans: &[Span<'_>]) -> Result<Vec<Selection>, Error> {
        self.lowered.rules.check(spans)?;
        // A step that succeeds has already waited, for its answers.
        Ok(self.step(spans).inspect_err(|_| _ = self.stream.wait())?)
    }

    fn copy_state(&mut self, from: u32, to: u32) -> Result<(), Error> {
        self.lowered.rules.check_slot(from)?;
        self.lowered.rules.check_slot(to)?;
        Ok(self.lowered.slots.copy(&self.stream, from, to)?)
    }
}

impl Drop for CudaExecutor {
    fn drop(&mut self) {
        // A profile that nobody has collected was asked for by NINFER_CUDA_PROFILE.
        eprint!("{}", self.profiler.finish());
    }
}

//! Linears whose weights are in host memory. In each step, each one is either computed by the processor
//! or streamed through the card, and the next to be streamed is uploaded meanwhile.

use ninfer_program::{Epilogue, HostKernels, HostLinear, Linear, Rows};

use super::fetch::{Fetch, Orders, ShuffleTables, Slots};
use super::rates::{Costs, PROBE_ROWS};
use super::records::{RecordLayout, Records};
use super::rows::RowSizes;
use super::staging::Staging;
use super::{OffloadRates, Processor};
use crate::CudaError;
use crate::driver::{CudaStream, Ptr};
use crate::loader::{Activation, Loader};
use crate::matmul::{self, DeviceWeights};
use crate::step::{CardStep, DeviceOp};

/// The most tokens that the processor is given. Even a slow link beats many cores from about here.
const PROCESSOR_TOKENS: usize = 64;

pub(super) struct OffloadedLinear {
    op: Linear,
    records: Records,
    fetch: Fetch,
    on_card: Box<dyn DeviceOp>,
    input: Activation,
    output: Activation,
}

impl OffloadedLinear {
    pub(super) fn load(
        loader: &mut Loader,
        weights: &mut DeviceWeights,
        kernels: &dyn HostKernels,
        shuffles: &mut ShuffleTables,
        op: &Linear,
    ) -> Result<Self, CudaError> {
        let layout = RecordLayout::new(kernels, matmul::linear_packings(op), 1);
        // The tiles are needed only while the op runs, so they go to the start of scratch memory.
        let tile_bytes = Slots::bytes(&layout, 1);
        let [start] = loader.scratch_parts([tile_bytes]);
        let slots = Slots { start, count: 1 };
        let (fetch, placed) = Fetch::load(loader, weights, kernels, shuffles, &layout, slots)?;
        let on_card = weights
            .with_placed(&placed, |weights| matmul::linear(loader, weights, op, tile_bytes))?;
        Ok(Self {
            op: op.clone(),
            records: Records::load(loader, kernels, layout)?,
            fetch,
            on_card,
            input: loader.buffer(op.input),
            output: loader.buffer(op.output),
        })
    }

    pub(super) fn host_bytes(&self) -> usize {
        self.records.host_bytes()
    }

    /// The most that it exchanges with the processor.
    pub(super) fn row_sizes(&self) -> RowSizes {
        self.sizes_of(PROCESSOR_TOKENS.max(PROBE_ROWS))
    }

    fn sizes_of(&self, rows: usize) -> RowSizes {
        RowSizes { inputs: rows * self.input.row_bytes(), results: rows * self.output.row_bytes() }
    }

    fn run_on_processor(
        &self,
        step: &CardStep,
        processor: &mut Processor,
    ) -> Result<(), CudaError> {
        let rows = step.rows(Rows::Tokens) as usize;
        let sizes = self.sizes_of(rows);
        let added_to = (self.op.epilogue == Epilogue::Add).then_some(self.output.ptr);
        processor.workers.stay_awake();
        processor.rows.receive(step, sizes, self.input.ptr, added_to)?;
        if added_to.is_none() {
            // The rows' padding must reach the card as zeros.
            processor.rows.rows(sizes).1.fill(0);
        }
        self.compute(processor, rows)?;
        processor.rows.send(step, sizes, self.output.ptr)
    }

    fn compute(&self, processor: &mut Processor, rows: usize) -> Result<(), CudaError> {
        let sources = 0..self.records.layout.sources.len();
        let matrices: Vec<_> = sources.map(|index| self.records.matrix(index)).collect();
        let op = HostLinear {
            norm: self.op.norm.as_ref(),
            matrices: &matrices,
            bias: self.op.bias.as_deref().unwrap_or_default(),
            epilogue: match self.op.epilogue {
                // On the card, a GELU is an op of its own, which follows this one.
                Epilogue::Gelu | Epilogue::GeluTanh => Epilogue::Store,
                other => other,
            },
        };
        let (input, output) = processor.rows.rows(self.sizes_of(rows));
        let (input, output) = (bytemuck::cast_slice(input), bytemuck::cast_slice_mut(output));
        Ok(processor.workers.linear(&op, rows, input, output)?)
    }
}

/// The Linears, in the order that they run.
pub(super) struct OffloadedLinears {
    staging: Staging,
    ops: Vec<OffloadedLinear>,
    costs: Costs,
    /// Which of them the current step streams.
    streamed: Vec<bool>,
}

impl OffloadedLinears {
    pub(super) fn new(
        mut ops: Vec<OffloadedLinear>,
        stream: &CudaStream,
        staging_start: Ptr,
        staging_bytes: usize,
        processor: &mut Processor,
        given: Option<OffloadRates>,
    ) -> Result<Self, CudaError> {
        for op in &mut ops {
            op.records.region.pin_if_spared(&stream.context);
        }
        let staging = Staging::new(stream, staging_start, staging_bytes)?;
        let costs = match given {
            Some(rates) => rates.into(),
            None => Costs::measure(ops.iter().map(|op| &op.records), &staging, |call, rows| {
                let op = &ops[call % ops.len()];
                op.compute(processor, rows).map(|()| op.host_bytes())
            })?,
        };
        Ok(Self { staging, ops, costs, streamed: Vec::new() })
    }

    pub(super) fn begin_step(&mut self, tokens: usize) -> Result<(), CudaError> {
        let sizes = self.ops.iter().map(|op| (op.host_bytes(), op.records.is_pinned()));
        self.streamed = choose_streamed(sizes, tokens, &self.costs);
        self.upload_next(0)
    }

    pub(super) fn launch(
        &mut self,
        index: usize,
        step: &CardStep,
        processor: &mut Processor,
    ) -> Result<(), CudaError> {
        let op = &self.ops[index];
        // A Linear's kernels read their weights before they wait for the kernel ahead of them.
        let step = &step.without_overlap();
        if !self.streamed[index] {
            return op.run_on_processor(step, processor);
        }
        let orders = Orders::One(self.staging.start);
        self.staging.hand_over(step.stream, || op.fetch.launch(step, orders))?;
        op.on_card.launch(step)?;
        self.upload_next(index + 1)
    }

    /// Starts to upload the first op from `first` on that is streamed.
    fn upload_next(&self, first: usize) -> Result<(), CudaError> {
        let next = (first..self.ops.len()).find(|&index| self.streamed[index]);
        let Some(records) = next.map(|index| &self.ops[index].records) else { return Ok(()) };
        self.staging.upload(records, records.span(0..1), 0)
    }
}

/// Gives each op, of which `ops` has the size and whether it is pinned, to whichever finishes it first.
/// The link works on one op ahead, so it can upload while the processor computes.
fn choose_streamed(
    ops: impl Iterator<Item = (usize, bool)>,
    tokens: usize,
    costs: &Costs,
) -> Vec<bool> {
    // The processor's time since the last op that was streamed.
    let mut head_start = 0.0;
    let choose = |(bytes, is_pinned): (usize, bool)| {
        let computing = bytes as f64 * costs.compute(tokens);
        // An upload from pageable memory holds the thread that would compute.
        let hidden = if is_pinned { head_start } else { 0.0 };
        let waiting = bytes as f64 * costs.upload(is_pinned) - hidden;
        let is_streamed = tokens > PROCESSOR_TOKENS || waiting < computing;
        head_start = if is_streamed { 0.0 } else { head_start + computing };
        is_streamed
    };
    ops.map(choose).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `s` for each of twelve equal ops that is streamed.
    fn choice(link: f64, processor: f64, tokens: usize, is_pinned: bool) -> String {
        let costs = OffloadRates { link, processor }.into();
        let streamed = choose_streamed([(1 << 27, is_pinned); 12].into_iter(), tokens, &costs);
        streamed.into_iter().map(|is_streamed| if is_streamed { 's' } else { '.' }).collect()
    }

    #[test]
    fn the_link_and_the_processor_share_a_decoding_step_by_their_rates() {
        assert_eq!(choice(55.0, 60.0, 1, true), ".s.s.s.s.s.s");
        assert_eq!(choice(25.0, 60.0, 1, true), "..s..s..s..s");
        assert_eq!(choice(12.0, 66.0, 1, true), ".....s.....s");
        assert_eq!(choice(55.0, 20.0, 1, true), "ssssssssssss");
    }

    #[test]
    fn pageable_weights_are_streamed_only_where_that_alone_is_quicker() {
        assert_eq!(choice(8.0, 60.0, 1, false), "............");
        assert_eq!(choice(8.0, 60.0, 60, false), "ssssssssssss");
    }

    #[test]
    fn a_prompt_is_streamed_whatever_the_rates() {
        assert_eq!(choice(0.001, 1000.0, PROCESSOR_TOKENS + 1, true), "ssssssssssss");
    }
}

//! Linears whose weights are in host memory. In each step, each one is either computed by the processor
//! or streamed through the card, and the next to be streamed is uploaded meanwhile.

use ninfer_program::{Epilogue, HostKernels, HostLinear, Linear, Rows};

use super::fetch::{Fetch, Orders, ShuffleTables, Slots};
use super::rates::{Costs, PROBE_ROWS};
use super::records::{RecordLayout, Records};
use super::rows::RowSizes;
use super::staging::{BOUNCE_BYTES, Staging};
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
        let mut staging = Staging::new(stream, staging_start, staging_bytes, BOUNCE_BYTES)?;
        for op in &mut ops {
            op.records.region.pin_if_spared(&stream.context);
        }
        let costs = match given {
            Some(rates) => rates.into(),
            None => Costs::measure(
                ops.iter().map(|op| &op.records),
                &mut staging,
                processor,
                |processor, call, rows| {
                    let op = &ops[call % ops.len()];
                    op.compute(processor, rows).map(|()| op.host_bytes())
                },
            )?,
        };
        Ok(Self { staging, ops, costs, streamed: Vec::new() })
    }

    pub(super) fn begin_step(
        &mut self,
        tokens: usize,
        processor: &mut Processor,
    ) -> Result<(), CudaError> {
        let sizes = self.ops.iter().map(|op| (op.host_bytes(), op.records.is_pinned()));
        self.streamed = choose_streamed(&sizes.collect::<Vec<_>>(), tokens, &self.costs);
        self.upload_next(0, processor)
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
        self.upload_next(index + 1, processor)
    }

    /// Starts to upload the first op from `first` on that is streamed.
    fn upload_next(&mut self, first: usize, processor: &mut Processor) -> Result<(), CudaError> {
        let next = (first..self.ops.len()).find(|&index| self.streamed[index]);
        let Some(records) = next.map(|index| &self.ops[index].records) else { return Ok(()) };
        self.staging.upload(records, [records.span(0..1)], &mut *processor.workers)
    }
}

/// The quickest way through the ops, of which `ops` has the size and whether it is pinned.
///
/// The link works one op ahead. So the ops fall into runs that each end in a streamed one, which is
/// uploaded while the processor computes the others.
fn choose_streamed(ops: &[(usize, bool)], tokens: usize, costs: &Costs) -> Vec<bool> {
    if tokens > PROCESSOR_TOKENS {
        return vec![true; ops.len()];
    }
    // For each number of leading ops: their least time if they end a run, and where that run begins.
    let mut best = vec![(0.0, 0)];
    // A last op of no size ends the last run, so that the real ones need not.
    for (last, &(bytes, is_pinned)) in ops.iter().chain(&[(0, true)]).enumerate() {
        let upload = if bytes == 0 { 0.0 } else { bytes as f64 * costs.upload(is_pinned) };
        let mut computing = 0.0;
        let mut quickest = (f64::INFINITY, last);
        for first in (0..=last).rev() {
            if first < last {
                computing += ops[first].0 as f64 * costs.compute(tokens);
            }
            // An upload from pageable memory holds the thread that would compute.
            let run = if is_pinned { upload.max(computing) } else { upload + computing };
            if best[first].0 + run < quickest.0 {
                quickest = (best[first].0 + run, first);
            }
        }
        best.push(quickest);
    }
    let mut streamed = vec![false; ops.len()];
    let mut end = best[ops.len() + 1].1;
    while end > 0 {
        streamed[end - 1] = true;
        end = best[end].1;
    }
    streamed
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `s` for each op that is streamed, of six MLPs whose first op is twice the size of their second.
    fn choice(link: f64, processor: f64, tokens: usize, is_pinned: bool) -> String {
        let costs = OffloadRates { link, processor }.into();
        let ops = [(1 << 27, is_pinned), (1 << 26, is_pinned)].repeat(6);
        let streamed = choose_streamed(&ops, tokens, &costs);
        streamed.into_iter().map(|is_streamed| if is_streamed { 's' } else { '.' }).collect()
    }

    /// The share of their bytes that is streamed for one token.
    fn streamed_share(link: f64, processor: f64) -> f64 {
        let choice = choice(link, processor, 1, true);
        let sizes = choice.chars().zip([2.0, 1.0].repeat(6));
        sizes.filter(|&(way, _)| way == 's').map(|(_, size)| size / 18.0).sum()
    }

    #[test]
    fn the_link_and_the_processor_share_a_decoding_step_by_their_rates() {
        for (link, processor) in
            [(50.0, 25.0), (25.0, 50.0), (12.0, 60.0), (6.0, 80.0), (55.0, 2.0)]
        {
            let share = streamed_share(link, processor);
            let ideal = link / (link + processor);
            assert!((share - ideal).abs() < 0.07, "{share} at {link} and {processor} GB/s");
        }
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

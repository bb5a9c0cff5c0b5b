//! Launches kernels/cuda/select/select.cu, and reads its outputs.

use ninfer_program::{Candidate, Capacity, LogitsOutput, Select, limits};

use crate::CudaError;
use crate::driver::{CudaStream, HostBuffer, Kernel, KernelParameters, LaunchConfig, Ptr, View};
use crate::loader::Loader;
use crate::step::CardStep;
use crate::tables::{MAX_BIASES, bias_records};

const THREADS: u32 = 256;
/// The logits that a block ranks at a time.
const TILE: usize = 4096;
/// The most blocks that share one row of logits.
const MAX_SLICES: usize = 64;

#[derive(Clone, Copy)]
#[repr(C)]
struct TopKParameters {
    logits: View,
    requests: Ptr,
    /// For each request and slice, its best keys.
    slice_best: Ptr,
    /// For each request and slice, its largest logit and its sum of exponentials.
    sums: Ptr,
    /// For each request, how many of its blocks are done.
    arrivals: Ptr,
    outputs: Ptr,
    output_words: u32,
    vocab: u32,
}

// SAFETY: it mirrors `Parameters` of select.cu, and its scratch memory is sized for the capacity.
unsafe impl KernelParameters for TopKParameters {}

#[derive(Clone, Copy)]
#[repr(C)]
struct BiasParameters {
    logits: View,
    biases: Ptr,
    count: u64,
}

// SAFETY: it mirrors `BiasParameters` of select.cu, and the step's rules keep the tokens in range.
unsafe impl KernelParameters for BiasParameters {}

/// Answers requests for logits. It runs after the graph, since they differ from step to step.
pub(crate) struct LogitsSelector {
    bias: Kernel<BiasParameters>,
    top_k: Kernel<TopKParameters>,
    parameters: TopKParameters,
}

/// What one request asked for.
struct WantedLogits {
    candidates: usize,
    target: bool,
    whole_row: bool,
}

/// What is needed to read a step's outputs.
pub(crate) struct PendingLogits {
    requests: Vec<WantedLogits>,
    /// The size of each request's output, unless none wants candidates or a target.
    output_words: Option<usize>,
}

/// An output is the target's log-probability, then a token and a logit for each candidate.
fn output_words(top_k: usize) -> usize {
    1 + 2 * top_k
}

/// The blocks that share one row of logits.
fn slices(vocab: usize) -> usize {
    vocab.div_ceil(TILE).min(MAX_SLICES)
}

impl LogitsSelector {
    pub(crate) fn new(loader: &mut Loader, op: &Select) -> Result<Self, CudaError> {
        let rows = loader.capacity.logit_rows;
        let [slice_best, sums, outputs] = loader.scratch_parts([
            rows.saturating_mul(8 * slices(op.vocab) * limits::TOP_K),
            rows.saturating_mul(8 * slices(op.vocab)),
            rows.saturating_mul(4 * output_words(limits::TOP_K)),
        ]);
        let parameters = TopKParameters {
            logits: loader.view(op.logits.columns(0)),
            requests: Ptr::NULL,
            slice_best,
            sums,
            arrivals: loader.alloc(rows.saturating_mul(4)),
            outputs,
            output_words: 0,
            vocab: op.vocab as u32,
        };
        Ok(Self {
            bias: loader.kernel("select", "select_bias")?,
            top_k: loader.kernel("select", "select_top_k")?,
            parameters,
        })
    }

    /// The most words that a step's outputs take.
    pub(crate) fn max_output_words(capacity: &Capacity) -> usize {
        capacity.logit_rows * output_words(limits::TOP_K)
    }

    /// Enqueues the end of a step: the biases, the top-k, and its download into `staging`.
    pub(crate) fn launch(
        &self,
        step: &CardStep,
        staging: &mut HostBuffer,
    ) -> Result<PendingLogits, CudaError> {
        self.launch_biases(step)?;

        let table = step.tables.requests;
        let vocab = self.parameters.vocab as usize;
        let mut requests = Vec::with_capacity(table.count as usize);
        let mut max_top_k = 0;
        for request in step.spans.iter().flat_map(|span| span.logit_rows) {
            max_top_k = max_top_k.max(request.top_k);
            requests.push(WantedLogits {
                candidates: request.top_k.min(vocab),
                target: request.target.is_some(),
                whole_row: request.all_logits,
            });
        }
        if max_top_k == 0 && !requests.iter().any(|request| request.target) {
            return Ok(PendingLogits { requests, output_words: None });
        }

        let words = output_words(max_top_k);
        let parameters =
            TopKParameters { requests: table.ptr, output_words: words as u32, ..self.parameters };
        let launch = LaunchConfig::new([table.count, slices(vocab) as u32, 1], THREADS);
        step.launch(&self.top_k, launch, &parameters)?;
        staging.start_download(0..4 * words * requests.len(), parameters.outputs)?;
        Ok(PendingLogits { requests, output_words: Some(words) })
    }

    /// Biases past those in the step's tables are uploaded batch by batch, and each upload waits.
    fn launch_biases(&self, step: &CardStep) -> Result<(), CudaError> {
        let table = step.tables.biases;
        let mut rest = bias_records(step.spans).skip(MAX_BIASES);
        let mut count = table.count;
        while count > 0 {
            let launch = LaunchConfig::new([count.div_ceil(THREADS), 1, 1], THREADS);
            let logits = self.parameters.logits;
            let parameters = BiasParameters { logits, biases: table.ptr, count: count.into() };
            step.launch(&self.bias, launch, &parameters)?;
            let batch: Vec<_> = rest.by_ref().take(MAX_BIASES).collect();
            count = batch.len() as u32;
            if count > 0 {
                step.stream.upload(table.ptr, bytemuck::cast_slice(&batch))?;
            }
        }
        Ok(())
    }

    /// Decodes the `staged` outputs of a finished step, and fetches any whole rows of logits.
    ///
    /// Whole rows are too large to keep pinned memory for, and a copy to pageable memory blocks, so
    /// they are not fetched before now. Only the next step overwrites them.
    pub(crate) fn read_outputs(
        &self,
        pending: &PendingLogits,
        staged: &[u32],
        stream: &CudaStream,
    ) -> Result<Vec<LogitsOutput>, CudaError> {
        let mut outputs = vec![LogitsOutput::default(); pending.requests.len()];
        if let Some(words) = pending.output_words {
            for (index, request) in pending.requests.iter().enumerate() {
                let output = &staged[index * words..][..words];
                let (pairs, _) = output[1..].as_chunks();
                outputs[index].candidates = pairs[..request.candidates]
                    .iter()
                    .map(|&[token, logit]| Candidate { token, logit: f32::from_bits(logit) })
                    .collect();
                outputs[index].target_logprob = request.target.then(|| f32::from_bits(output[0]));
            }
        }
        let mut first = 0;
        for alike in pending.requests.chunk_by(|a, b| a.whole_row == b.whole_row) {
            if alike[0].whole_row {
                self.download_rows(stream, first, &mut outputs[first..][..alike.len()])?;
            }
            first += alike.len();
        }
        Ok(outputs)
    }

    /// Fetches the rows of logits from `first` on, in one copy.
    fn download_rows(
        &self,
        stream: &CudaStream,
        first: usize,
        outputs: &mut [LogitsOutput],
    ) -> Result<(), CudaError> {
        let from = self.parameters.logits.starting_at_row(first);
        let stride = from.stride as usize;
        let mut rows = vec![0.0f32; outputs.len() * stride];
        stream.download(bytemuck::cast_slice_mut(&mut rows), from.first)?;
        for (output, row) in outputs.iter_mut().zip(rows.chunks_exact(stride)) {
            output.logits = row[..self.parameters.vocab as usize].to_vec();
        }
        Ok(())
    }
}

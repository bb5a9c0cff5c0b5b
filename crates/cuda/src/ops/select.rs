//! Launches kernels/cuda/select/select.cu, and reads its answers.

use ninfer_program::{Candidate, Capacity, LogitsOutput, LogitsRequest, Select, limits};

use crate::CudaError;
use crate::driver::{Kernel, Ptr};
use crate::launch::Launch;
use crate::loader::{Loader, View};
use crate::step::Step;
use crate::tables::{self, ADJUSTMENTS};

const THREADS: u32 = 256;
/// The logits that a block ranks at a time.
const TILE: usize = 4096;
/// The most blocks that share one pick.
const SLICES: usize = 64;

#[derive(Clone, Copy)]
#[repr(C)]
struct Parameters {
    logits: View,
    picks: Ptr,
    /// For each pick and slice, its best keys.
    leaders: Ptr,
    /// For each pick and slice, its largest logit and its sum of exponentials.
    sums: Ptr,
    /// For each pick, how many of its blocks are done.
    arrivals: Ptr,
    answers: Ptr,
    answer_words: u32,
    vocab: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct AdjustParameters {
    logits: View,
    adjustments: Ptr,
    count: u64,
}

/// Answers picks. It runs after the graph, since what picks ask for differs from step to step.
pub(crate) struct Selector {
    adjust: Kernel,
    select: Kernel,
    parameters: Parameters,
}

/// An answer is the target's log-probability, then a token and a logit for each candidate.
fn answer_words(top: usize) -> usize {
    1 + 2 * top
}

/// The blocks that share one pick.
fn slices(vocab: usize) -> usize {
    vocab.div_ceil(TILE).min(SLICES)
}

impl Selector {
    pub(crate) fn new(loader: &mut Loader, op: &Select) -> Result<Self, CudaError> {
        let picks = loader.capacity.logit_rows;
        let sizes = [
            8 * slices(op.vocab) * limits::TOP_K,
            8 * slices(op.vocab),
            4 * answer_words(limits::TOP_K),
        ];
        let [leaders, sums, answers] =
            loader.scratch_parts(sizes.map(|bytes| bytes.saturating_mul(picks)));
        let parameters = Parameters {
            logits: loader.view(op.logits.columns(0)),
            picks: Ptr::NULL,
            leaders,
            sums,
            arrivals: loader.alloc(picks.saturating_mul(4)),
            answers,
            answer_words: 0,
            vocab: op.vocab as u32,
        };
        let (adjust, select) =
            (loader.kernel("select", "select_adjust")?, loader.kernel("select", "select_rank")?);
        Ok(Self { adjust, select, parameters })
    }

    /// The most words that a step's answers take.
    pub(crate) fn most_words(capacity: &Capacity) -> usize {
        capacity.logit_rows * answer_words(limits::TOP_K)
    }

    /// Ends the step: it returns when the card is idle.
    pub(crate) fn answer(
        &self,
        step: &Step,
        staging: &mut [u32],
    ) -> Result<Vec<LogitsOutput>, CudaError> {
        let picks: Vec<_> = step.spans.iter().flat_map(|span| span.logit_rows).collect();
        let mut selections = vec![LogitsOutput::default(); picks.len()];
        self.adjust(step)?;
        if picks.iter().any(|pick| pick.top_k > 0 || pick.target.is_some()) {
            self.rank(step, &picks, &mut selections, staging)?;
        } else {
            step.stream.wait()?;
        }
        let mut first = 0;
        for alike in picks.chunk_by(|a, b| a.all_logits == b.all_logits) {
            if alike[0].all_logits {
                self.download_rows(step, first, &mut selections[first..][..alike.len()])?;
            }
            first += alike.len();
        }
        Ok(selections)
    }

    fn rank(
        &self,
        step: &Step,
        picks: &[&LogitsRequest<'_>],
        selections: &mut [LogitsOutput],
        staging: &mut [u32],
    ) -> Result<(), CudaError> {
        let (table, vocab) = (step.tables.picks, self.parameters.vocab as usize);
        let words = answer_words(picks.iter().map(|pick| pick.top_k).max().unwrap_or(0));
        let parameters =
            Parameters { picks: table.ptr, answer_words: words as u32, ..self.parameters };
        let launch = Launch::new([table.count, slices(vocab) as u32, 1], THREADS);
        step.launch(self.select, launch, &parameters)?;

        let answers = &mut staging[..words * picks.len()];
        step.stream.download(bytemuck::cast_slice_mut(answers), parameters.answers)?;
        for ((pick, answer), to) in picks.iter().zip(answers.chunks_exact(words)).zip(selections) {
            let ranked = answer[1..].as_chunks().0.iter().take(pick.top_k.min(vocab));
            to.candidates = ranked
                .map(|&[token, logit]| Candidate { token, logit: f32::from_bits(logit) })
                .collect();
            to.target_logprob = pick.target.map(|_| f32::from_bits(answer[0]));
        }
        Ok(())
    }

    fn adjust(&self, step: &Step) -> Result<(), CudaError> {
        let (table, logits) = (step.tables.adjustments, self.parameters.logits);
        let mut rest = tables::adjustments(step.spans).skip(ADJUSTMENTS);
        let mut count = table.count;
        while count > 0 {
            let launch = Launch::new([count.div_ceil(THREADS), 1, 1], THREADS);
            let parameters =
                AdjustParameters { logits, adjustments: table.ptr, count: count.into() };
            step.launch(self.adjust, launch, &parameters)?;
            let batch: Vec<_> = rest.by_ref().take(ADJUSTMENTS).collect();
            count = batch.len() as u32;
            if count > 0 {
                step.stream.upload(table.ptr, bytemuck::cast_slice(&batch))?;
            }
        }
        Ok(())
    }

    /// Fetches the logits of the picks from `first` on, in one copy.
    fn download_rows(
        &self,
        step: &Step,
        first: usize,
        selections: &mut [LogitsOutput],
    ) -> Result<(), CudaError> {
        let Parameters { logits, vocab, .. } = self.parameters;
        let stride = logits.stride as usize;
        let mut rows = vec![0.0f32; selections.len() * stride];
        let from = logits.first.offset(4 * first * stride);
        step.stream.download(bytemuck::cast_slice_mut(&mut rows), from)?;
        for (selection, row) in selections.iter_mut().zip(rows.chunks_exact(stride)) {
            selection.logits = row[..vocab as usize].to_vec();
        }
        Ok(())
    }
}

//! `Select`. The device ranks each segment of a row, so the host reads only the few best of each.
//! A draw that those do not decide is made on the host, from the whole row.

use ninfer_program::{
    Candidate, DrawFailure, Error, LogitsOutput, LogitsRequest, OwnedLogitsRequest, Select,
    Softmax, limits,
};

use crate::launch::{KernelId, Launcher, MemoryId};
use crate::plan::{DevicePlan, DeviceRows};
use crate::step::StepTable;
use crate::{Kernel, Queue, Read};

/// The `HELD` of [`Kernel::Rank`]: the logits of one work-item.
const HELD: usize = 16;
/// The entries of logit bias that are sent at once.
const BIAS_ENTRIES: usize = 1 << 16;
/// About the logits that are read at once, where all are wanted.
const READ_VALUES: usize = 1 << 20;
/// The results that follow a segment's candidates: its softmax sums, and the target's logit.
const SUMMARIES: usize = 2;

#[derive(Clone, Copy)]
pub(super) struct SelectPlan {
    logits: DeviceRows,
    vocab: usize,
    segments: usize,
    step_table: MemoryId,
    bias: MemoryId,
    rankings: MemoryId,
    add_bias: KernelId,
    rank: KernelId,
}

/// What it takes to read a queued step's outputs, once its spans are gone.
pub(crate) struct PendingOutputs {
    selector: SelectPlan,
    rows: Vec<PendingRow>,
    /// The candidates that each segment of each row lists, or `None` if no row is ranked.
    top_k: Option<usize>,
}

/// How one request is answered.
enum PendingRow {
    /// From the rankings. A draw's bias has been added to the logits.
    Ranked(LogitsRequest<'static>),
    /// From all of its logits.
    Whole(OwnedLogitsRequest),
}

impl PendingRow {
    fn new(request: &LogitsRequest<'_>, vocab: usize) -> Self {
        let LogitsRequest { top_k, target, all_logits, draw } = *request;
        // The bias is added in place, so nothing else may be asked about such a row.
        let is_ranked = draw.is_none_or(|draw| {
            let spares_some = draw.logit_bias.len() < vocab;
            let is_plain = draw.repetition.is_none() && draw.mask.is_none() && spares_some;
            is_plain && draw.ranked_count().is_some() && top_k == 0 && !draw.wants_logprob
        });
        if all_logits || !is_ranked {
            return Self::Whole(OwnedLogitsRequest::new(request));
        }
        let top_k = draw.and_then(|draw| draw.ranked_count()).unwrap_or(top_k);
        let draw = draw.map(|draw| draw.unsteered());
        Self::Ranked(LogitsRequest { top_k, target, all_logits, draw })
    }

    /// The request, if the rankings have anything to tell it.
    fn ranked(&self) -> Option<&LogitsRequest<'static>> {
        match self {
            Self::Ranked(request) if request.top_k > 0 || request.target.is_some() => Some(request),
            _ => None,
        }
    }

    fn whole(&self) -> Option<LogitsRequest<'_>> {
        match self {
            Self::Whole(request) => Some(request.borrowed()),
            Self::Ranked(_) => None,
        }
    }
}

impl SelectPlan {
    pub(super) fn new(plan: &mut DevicePlan<'_>, op: &Select) -> Self {
        let logits = plan.buffer(op.logits);
        let segments = op.vocab.div_ceil(HELD * plan.tuning.group);
        let rankings = [8, limits::TOP_K + SUMMARIES, segments, logits.rows];
        Self {
            logits,
            vocab: op.vocab,
            segments,
            step_table: plan.step_table,
            bias: plan.scratch("logit bias", &[], &[8, BIAS_ENTRIES]),
            rankings: plan.scratch("rankings", &[], &rankings),
            add_bias: plan.kernel(Kernel::AddBias),
            rank: plan.kernel(Kernel::Rank),
        }
    }

    pub(super) fn enqueue(
        &self,
        launcher: &mut Launcher,
        step: &StepTable<'_>,
    ) -> Result<PendingOutputs, Error> {
        let Self { logits, vocab, segments, step_table, bias, rankings, add_bias, rank } = *self;
        let mut rows = Vec::new();
        // Each is a place among the logits, and an amount.
        let mut entries = Vec::new();
        for (row, request) in step.spans.iter().flat_map(|span| span.logit_rows).enumerate() {
            let pending = PendingRow::new(request, vocab);
            let draw = request.draw.filter(|_| pending.ranked().is_some());
            let logit_bias = draw.map_or(&[][..], |draw| draw.logit_bias);
            rows.push(pending);
            let start = (row * logits.stride()) as u32;
            entries.extend(
                logit_bias.iter().map(|&(token, amount)| [start + token, amount.to_bits()]),
            );
        }
        for piece in entries.chunks(BIAS_ENTRIES) {
            launcher.queue.write(bias, 0, piece.as_flattened().to_vec())?;
            let items = [piece.len(), 1, 1];
            launcher.launch_items(add_bias, items, &[&bias, &piece.len(), &logits.memory])?;
        }

        let top_k = rows.iter().filter_map(PendingRow::ranked).map(|request| request.top_k).max();
        if let Some(top_k) = top_k {
            launcher.launch(
                rank,
                [segments, rows.len(), 1],
                &[
                    &step_table,
                    &step.requests_start(),
                    &logits.memory,
                    &logits.stride(),
                    &vocab,
                    &top_k,
                    &rankings,
                ],
            )?;
        }
        Ok(PendingOutputs { selector: *self, rows, top_k })
    }
}

impl PendingOutputs {
    /// Waits for the step, unless there is nothing to read.
    pub(crate) fn read(self, queue: &mut dyn Queue) -> Result<Vec<LogitsOutput>, Error> {
        let mut outputs = vec![LogitsOutput::default(); self.rows.len()];
        self.read_rankings(queue, &mut outputs)?;
        self.read_logits(queue, &mut outputs)?;
        Ok(outputs)
    }

    fn read_rankings(
        &self,
        queue: &mut dyn Queue,
        outputs: &mut [LogitsOutput],
    ) -> Result<(), Error> {
        let Some(top_k) = self.top_k else { return Ok(()) };
        let segment_results = top_k + SUMMARIES;
        let row_results = self.selector.segments * segment_results;
        let mut results = vec![0_u64; outputs.len() * row_results];
        let into = bytemuck::cast_slice_mut(&mut results);
        queue.read(&mut [Read { memory: self.selector.rankings, start: 0, into }])?;

        let rows = self.rows.iter().zip(results.chunks(row_results));
        for ((pending, row), output) in rows.zip(outputs) {
            let Some(request) = pending.ranked() else { continue };
            let segments = row.chunks(segment_results);
            let keys = segments.clone().flat_map(|segment| &segment[..request.top_k]);
            let candidates = best(keys.copied().filter(|&key| key != 0).collect(), request.top_k);
            // Each segment has its largest logit, and its sum of exponentials relative to that.
            let sums = segments.map(|segment| floats(segment[top_k]));
            let peak = sums.clone().fold(f64::NEG_INFINITY, |peak, [own, _]| peak.max(own));
            let sum: f64 = sums.map(|[own, sum]| sum * (own - peak).exp()).sum();
            if let Some(draw) = request.draw {
                // A logit that is NaN or plus infinity has made the sum NaN, and it is zero if none is finite.
                let is_finite = sum > 0.0;
                let failed = Err(DrawFailure::NotFinite);
                output.drawn =
                    Some(if is_finite { draw.choose_ranked(&candidates) } else { failed });
                continue;
            }
            output.candidates = candidates;
            if request.target.is_some() {
                let [_, target_logit] = floats(row[top_k + 1]);
                output.set_logprobs(Softmax { largest: peak as f32, sum }, target_logit as f32);
            }
        }
        Ok(())
    }

    /// Neighbouring rows that need all of their logits are read together.
    fn read_logits(
        &self,
        queue: &mut dyn Queue,
        outputs: &mut [LogitsOutput],
    ) -> Result<(), Error> {
        let SelectPlan { logits, vocab, .. } = self.selector;
        let stride = logits.stride();
        let mut values = Vec::new();
        let mut first = 0;
        let alike = self.rows.chunk_by(|a, b| a.whole().is_some() == b.whole().is_some());
        for piece in alike.flat_map(|alike| alike.chunks(READ_VALUES.div_ceil(stride))) {
            if piece[0].whole().is_some() {
                values.resize(piece.len() * stride, 0.0_f32);
                let into = bytemuck::cast_slice_mut(&mut values);
                queue.read(&mut [Read {
                    memory: logits.memory,
                    start: 4 * first * stride,
                    into,
                }])?;
                let rows = piece.iter().filter_map(PendingRow::whole).zip(values.chunks(stride));
                for (output, (request, row)) in outputs[first..].iter_mut().zip(rows) {
                    *output = request.answer(&row[..vocab]);
                }
            }
            first += piece.len();
        }
        Ok(())
    }
}

/// The candidates behind the `count` largest of `keys`, which the kernel's `key_of` makes.
fn best(mut keys: Vec<u64>, count: usize) -> Vec<Candidate> {
    if count < keys.len() {
        keys.select_nth_unstable_by(count, |a, b| b.cmp(a));
        keys.truncate(count);
    }
    keys.sort_unstable_by(|a, b| b.cmp(a));
    keys.into_iter().map(Candidate::from_key).collect()
}

/// The floats in a result's high and low halves.
fn floats(result: u64) -> [f64; 2] {
    [result >> 32, result].map(|bits| f32::from_bits(bits as u32).into())
}

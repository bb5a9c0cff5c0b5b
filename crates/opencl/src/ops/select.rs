//! `Select`. The device ranks each segment of a row, so the host reads only the few best of each.

use bytemuck::{Pod, Zeroable};
use ninfer_program::{Candidate, LogitsOutput, LogitsRequest, Select, limits};

use crate::error::Result;
use crate::executor::Run;
use crate::plan::{Entry, Mem, Plan, Table};
use crate::sources::SELECT;

/// `HELD` of select.cl.
const HELD: usize = 16;
/// The adjustments that are sent at once.
const ADJUSTMENTS: usize = 1 << 16;
/// About the logits that are read at once, where all are wanted.
const READ_VALUES: usize = 1 << 20;
/// The results that follow a segment's candidates.
const SUMMARIES: usize = 2;

/// `Adjustment` of select.cl.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Adjustment {
    place: u32,
    amount: f32,
}

struct Selector {
    logits: Table,
    vocab: usize,
    segments: usize,
    step: Mem,
    adjustments: Mem,
    results: Mem,
    adjust: Entry,
    rank: Entry,
}

pub(super) fn select(plan: &mut Plan, op: &Select) {
    let (logits, variant) = (plan.buffer(op.logits), plan.variant(&SELECT, 256));
    let segments = op.vocab.div_ceil(HELD * variant.group);
    let results = [8, limits::TOP_K + SUMMARIES, segments, logits.rows];
    let selector = Selector {
        logits,
        vocab: op.vocab,
        segments,
        step: plan.step,
        adjustments: plan.scratch("adjustments", &[], &[size_of::<Adjustment>(), ADJUSTMENTS]),
        results: plan.scratch("rankings", &[], &results),
        adjust: plan.kernel(&variant, "adjust"),
        rank: plan.kernel(&variant, "rank"),
    };
    plan.then(move |run| {
        let picks: Vec<&LogitsRequest<'_>> =
            run.spans.iter().flat_map(|span| span.logit_rows).collect();
        let mut selections = vec![LogitsOutput::default(); picks.len()];
        selector.adjust(run, &picks)?;
        selector.rank(run, &picks, &mut selections)?;
        selector.read_logits(run, &picks, &mut selections)?;
        run.selections.set(selections);
        Ok(())
    });
}

impl Selector {
    fn adjust(&self, run: &Run<'_>, picks: &[&LogitsRequest<'_>]) -> Result<()> {
        let rows = picks.iter().zip((0..).step_by(self.logits.stride()));
        let all = rows.flat_map(|(pick, start)| {
            let adjustments = pick.logit_bias.iter();
            adjustments.map(move |&(token, amount)| Adjustment { place: start + token, amount })
        });
        for piece in all.collect::<Vec<_>>().chunks(ADJUSTMENTS) {
            run.queue().write(run.memory(self.adjustments), 0, piece)?;
            let groups = [self.adjust.groups(piece.len()), 1, 1];
            run.launch(self.adjust, groups, &[&self.adjustments, &piece.len(), &self.logits.mem])?;
        }
        Ok(())
    }

    fn rank(
        &self,
        run: &Run<'_>,
        picks: &[&LogitsRequest<'_>],
        selections: &mut [LogitsOutput],
    ) -> Result<()> {
        let ranked = picks.iter().filter(|pick| pick.top_k > 0 || pick.target.is_some());
        let Some(top) = ranked.map(|pick| pick.top_k).max() else { return Ok(()) };
        let Self { logits, vocab, segments, step, results, .. } = *self;
        run.launch(
            self.rank,
            [segments, picks.len(), 1],
            &[&step, &run.step.picks_start, &logits.mem, &logits.stride(), &vocab, &top, &results],
        )?;
        let mut all = vec![0_u64; picks.len() * segments * (top + SUMMARIES)];
        run.queue().read(run.memory(results), 0, &mut all)?;

        let rows = all.chunks(segments * (top + SUMMARIES));
        for ((pick, selection), row) in picks.iter().zip(selections).zip(rows) {
            let segments = row.chunks(top + SUMMARIES);
            let keys = segments.clone().flat_map(|segment| &segment[..pick.top_k]);
            selection.candidates =
                best(keys.copied().filter(|&key| key != 0).collect(), pick.top_k);
            selection.target_logprob = pick.target.map(|_| {
                let sums = segments.map(|segment| floats(segment[top]));
                let peak = sums.clone().fold(f64::NEG_INFINITY, |peak, [own, _]| peak.max(own));
                let sum: f64 = sums.map(|[own, sum]| sum * (own - peak).exp()).sum();
                (floats(row[top + 1])[1] - peak - sum.ln()) as f32
            });
        }
        Ok(())
    }

    fn read_logits(
        &self,
        run: &Run<'_>,
        picks: &[&LogitsRequest<'_>],
        selections: &mut [LogitsOutput],
    ) -> Result<()> {
        let (stride, mut values, mut first) = (self.logits.stride(), Vec::new(), 0);
        let alike = picks.chunk_by(|a, b| a.all_logits == b.all_logits);
        for piece in alike.flat_map(|alike| alike.chunks(READ_VALUES.div_ceil(stride))) {
            if piece[0].all_logits {
                values.resize(piece.len() * stride, 0.0_f32);
                run.queue().read(run.memory(self.logits.mem), 4 * first * stride, &mut values)?;
                for (selection, row) in selections[first..].iter_mut().zip(values.chunks(stride)) {
                    selection.logits = row[..self.vocab].to_vec();
                }
            }
            first += piece.len();
        }
        Ok(())
    }
}

/// The candidates behind the `count` largest of `keys`, which `key_of` in select.cl makes.
fn best(mut keys: Vec<u64>, count: usize) -> Vec<Candidate> {
    if count < keys.len() {
        keys.select_nth_unstable_by(count, |a, b| b.cmp(a));
        keys.truncate(count);
    }
    keys.sort_unstable_by(|a, b| b.cmp(a));
    let candidates = keys.into_iter().map(|key| {
        let ordered = (key >> 32) as u32;
        let bits = if ordered >> 31 == 1 { ordered ^ (1 << 31) } else { !ordered };
        Candidate { token: !(key as u32), logit: f32::from_bits(bits) }
    });
    candidates.collect()
}

/// The floats in a result's high and low halves.
fn floats(result: u64) -> [f64; 2] {
    [result >> 32, result].map(|bits| f32::from_bits(bits as u32).into())
}

//! The mixture of experts. Rows are grouped by expert, so each expert's weights are read once.

use bytemuck::{Pod, Zeroable};
use ninfer_program::{Candidate, Experts, Finish, Mlp, limits};

use super::Context;
use super::linear::Projection;
use super::select::rank;
use crate::matmul::{Input, MOST_ROWS, STRIP, Sums, Weights};
use crate::memory::{Scratch, Shared};
use crate::pool::Pool;
use crate::simd::{LANES, Math, Simd, kernel};
use crate::table::{Output, Table, piece, stride};

/// Rows that one task routes.
const ROUTED_ROWS: usize = 16;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Choice {
    expert: u32,
    share: f32,
}

/// At most [`MOST_ROWS`] consecutive assignments to one expert.
struct Batch {
    expert: usize,
    first: usize,
    count: usize,
}

/// Which rows go to which experts, and with what share.
struct Assignments<'a> {
    rows: &'a [u32],
    shares: &'a [f32],
    batches: Vec<Batch>,
}

pub(super) fn workspace_bytes(op: &Experts, tokens: usize) -> usize {
    let mlp = |mlp: &Mlp, rows: usize| {
        Scratch::bytes::<f32>(rows * stride(mlp.width()))
            + Input::bytes(&[&mlp.down], rows)
            + Scratch::bytes::<u32>(rows)
    };
    let mut users = vec![&op.router, &op.routed.gate, &op.routed.up];
    users.extend(
        op.shared.iter().flat_map(|shared| [&shared.score, &shared.mlp.gate, &shared.mlp.up]),
    );
    let assigned = tokens * op.chosen;
    Input::bytes(&users, tokens)
        + Scratch::bytes::<f32>(tokens * stride(op.count() + 1))
        + Scratch::bytes::<Choice>(assigned)
        + 3 * Scratch::bytes::<u32>(assigned)
        + mlp(&op.routed, assigned)
        + op.shared.as_ref().map_or(0, |shared| mlp(&shared.mlp, tokens))
}

pub(crate) fn experts<S: Simd>(op: &Experts, context: Context<'_, S>) {
    let Context { s, pool, output, width, rows, weights, mut workspace, .. } = context;
    // The router, then gate, up and down; and the same for the shared expert, with its score first.
    let sets = weights.as_chunks::<4>().0;
    let users: Vec<_> = sets.iter().flat_map(|set| &set[..3]).copied().collect();
    let residual = Table::new(output, rows.len(), width);
    let input = Input::prepare(s, pool, residual, Some(&op.norm), &users, &mut workspace);

    let columns = op.count() + 1;
    let logits = workspace.take(rows.len() * stride(columns));
    let scorers: Vec<_> = sets.iter().map(|set| set[0]).collect();
    let scores = Output::new(logits, columns);
    Projection {
        input: &input,
        weights: &scorers,
        bias: &[],
        finish: Finish::Store,
        output: &scores,
    }
    .run(s, pool, rows);
    let logits = Table::new(logits, rows.len(), columns);

    let mut groups = vec![route(s, pool, op, logits, &mut workspace)];
    if op.shared.is_some() {
        let shares = workspace.take(rows.len());
        for (row, share) in shares.iter_mut().enumerate() {
            *share = 1.0 / (1.0 + f32::exp(-logits.row(row)[op.count()]));
        }
        groups.push(Assignments { rows, shares, batches: batches(0, 0, rows.len()).collect() });
    }

    let inners: Vec<_> = (groups.iter().zip(sets))
        .map(|(group, set)| group.activate(s, pool, &input, &set[1..], &mut workspace))
        .collect();

    // A task owns some columns of the residual and adds every expert to them, in a fixed order.
    let (output, strips) = (Output::new(output, width), width.div_ceil(STRIP));
    let task_strips = (strips / (4 * pool.threads())).clamp(1, 8);
    pool.run(strips.div_ceil(task_strips), &|task, mut scratch| {
        for ((group, set), (inner, counting)) in groups.iter().zip(sets).zip(&inners) {
            for batch in &group.batches {
                let assigned = batch.first..batch.first + batch.count;
                for strip in piece(task, task_strips, strips) {
                    let mut scratch = scratch.rest();
                    let sums = scratch.take(batch.count);
                    let down = set[3].strip(batch.expert, strip);
                    down.multiply(s, inner, &counting[assigned.clone()], sums, scratch);
                    // SAFETY: each strip of columns belongs to one task.
                    unsafe { group.add(s, batch.first, sums, &output, piece(strip, STRIP, width)) };
                }
            }
        }
    });
}

fn batches(expert: usize, first: usize, count: usize) -> impl Iterator<Item = Batch> {
    (0..count).step_by(MOST_ROWS).map(move |done| Batch {
        expert,
        first: first + done,
        count: MOST_ROWS.min(count - done),
    })
}

fn route<'a, S: Simd>(
    s: S,
    pool: &mut Pool,
    op: &Experts,
    logits: Table<'_>,
    workspace: &mut Scratch<'a>,
) -> Assignments<'a> {
    let choices = workspace.take::<Choice>(logits.rows * op.chosen);
    let shared = Shared::new(choices);
    pool.run(logits.rows.div_ceil(ROUTED_ROWS), &|task, _| {
        let best = &mut [Candidate { token: 0, logit: 0.0 }; limits::CHOSEN_EXPERTS][..op.chosen];
        for row in piece(task, ROUTED_ROWS, logits.rows) {
            rank(s, &logits.row(row)[..op.count()], best);
            // SAFETY: each row belongs to one task.
            let choices = unsafe { shared.nth(row, op.chosen) };
            for (choice, expert) in choices.iter_mut().zip(&*best) {
                *choice =
                    Choice { expert: expert.token, share: (expert.logit - best[0].logit).exp() };
            }
            let total: f32 = choices.iter().map(|choice| choice.share).sum();
            choices.iter_mut().for_each(|choice| choice.share /= total);
        }
    });

    // A counting sort by expert.
    let (mut places, mut all, mut first) = (vec![0; op.count()], Vec::new(), 0);
    choices.iter().for_each(|choice| places[choice.expert as usize] += 1);
    for (expert, place) in places.iter_mut().enumerate() {
        let count = std::mem::replace(place, first);
        all.extend(batches(expert, first, count));
        first += count;
    }
    let (rows, shares) = (workspace.take(choices.len()), workspace.take(choices.len()));
    for (index, choice) in choices.iter().enumerate() {
        let place = &mut places[choice.expert as usize];
        (rows[*place], shares[*place]) = ((index / op.chosen) as u32, choice.share);
        *place += 1;
    }
    Assignments { rows, shares, batches: all }
}

impl Assignments<'_> {
    /// Each assignment's gated activations, ready for the down projection, and their row numbers.
    fn activate<'a, S: Simd>(
        &self,
        s: S,
        pool: &mut Pool,
        input: &Input<'_>,
        mlp: &[Weights<'_>],
        workspace: &mut Scratch<'a>,
    ) -> (Input<'a>, &'a [u32]) {
        let (count, width) = (self.rows.len(), mlp[0].rows);
        let inner = workspace.take(count * stride(width));
        let output = &Output::new(inner, width);
        let gated =
            Projection { input, weights: &mlp[..2], bias: &[], finish: Finish::SwiGlu, output };
        let strips = gated.strips();
        pool.run(self.batches.len() * strips, &|task, scratch| {
            let Batch { expert, first, count } = self.batches[task / strips];
            let rows = &self.rows[first..first + count];
            // SAFETY: each strip of each batch belongs to one task.
            unsafe { gated.strip(s, expert, task % strips, rows, first, scratch) };
        });
        let counting = workspace.take(count);
        counting.iter_mut().zip(0..).for_each(|(to, row)| *to = row);
        let inner = Table::new(inner, count, width);
        (Input::prepare(s, pool, inner, None, &mlp[2..], workspace), counting)
    }

    /// Adds the results of the assignments from `first` to their rows.
    ///
    /// # Safety
    /// No other thread may be using these columns.
    unsafe fn add<S: Simd>(
        &self,
        s: S,
        first: usize,
        sums: &[Sums],
        residual: &Output<'_>,
        columns: std::ops::Range<usize>,
    ) {
        kernel!(s, {
            let targets = self.rows[first..].iter().zip(&self.shares[first..]);
            for (sums, (&row, &share)) in sums.iter().zip(targets) {
                // SAFETY: the caller has these columns alone.
                let out = unsafe { residual.part(row as usize, columns.clone()) };
                for (at, sum) in [0, LANES].into_iter().zip(sums) {
                    s.write(out, at, s.fma(s.load(sum), s.splat(share), s.read(out, at)));
                }
            }
        });
    }
}

//! Paged attention: append the step's keys and values, then attend a page at a time.

mod page;
mod rope;
mod shelf;
mod softmax;

use std::ops::Range;

use ninfer_program::{Attention, AttentionMask, Capacity, PAGE_TOKENS, Span, limits};
pub(crate) use rope::Rotations;
use shelf::Shelf;
use softmax::{MOST_QUERIES, Queries};

use super::{Buffers, Context, Step};
use crate::memory::{Scratch, Shared};
use crate::pool::Pool;
use crate::simd::{LANES, Math, Simd, kernel};
use crate::table::{Output, Table, piece};

/// A span of up to this many tokens has too few queries to share out, so its pages are shared out.
const SHORT_SPAN: usize = 8;
/// The least pages in such a share, and the most shares. Neither depends on the number of threads,
/// so results do not either.
const SHARE_PAGES: usize = 4;
const MOST_SHARES: usize = 32;

pub(super) fn page_bytes(op: &Attention, capacity: &Capacity) -> usize {
    Shelf::new(op, capacity).page_bytes()
}

/// Floats in one query's result over a share: its weighted values, top score and total weight.
fn partial_floats(op: &Attention) -> usize {
    (op.head_dim + 2).next_multiple_of(LANES)
}

pub(super) fn workspace_bytes(op: &Attention, capacity: &Capacity) -> usize {
    let tokens = capacity.tokens.min(capacity.spans * SHORT_SPAN);
    let shares = capacity.pages_per_span().div_ceil(SHARE_PAGES).min(MOST_SHARES);
    Scratch::bytes::<f32>(tokens * op.heads * shares * partial_floats(op))
}

/// Queries of one span that read one KV head, numbered token by token and then head by head.
#[derive(Clone)]
struct Group<'a> {
    span: &'a Span<'a>,
    /// The row of the span's first token.
    first: usize,
    kv_head: usize,
    queries: Range<usize>,
    /// The number of tasks that its pages are shared among.
    shares: usize,
    /// Where its partial results start, if it has more than one share.
    partials: usize,
}

/// What all tasks of one op read.
struct Layer<'a> {
    op: &'a Attention,
    shelf: Shelf,
    rotations: &'a Rotations,
    queries: Table<'a>,
    gates: Option<Table<'a>>,
    cache: &'a [u8],
    output: Output<'a>,
}

pub(crate) fn attention<S: Simd>(
    op: &Attention,
    capacity: &Capacity,
    rotations: &mut Rotations,
    context: Context<'_, S>,
) {
    let Context { s, pool, step, inputs, output, width, cache, mut workspace, .. } = context;
    let shelf = Shelf::new(op, capacity);
    rotations.prepare(&op.rope, step, pool);
    Appender { op, shelf, rotations, inputs }.append(s, pool, step, cache);

    let layer = Layer {
        op,
        shelf,
        rotations,
        queries: inputs.columns(op.query),
        gates: op.gate.map(|gate| inputs.columns(gate)),
        cache,
        output: Output::new(output, width),
    };
    let (groups, partials) = groups(op, step);
    let floats = partial_floats(op);
    let partials = workspace.take::<f32>(partials * floats);
    let shared = Shared::new(partials);
    let tasks: Vec<_> = groups
        .iter()
        .flat_map(|group| (0..group.shares).map(move |share| (group, share)))
        .collect();
    pool.run(tasks.len(), &|task, scratch| {
        let (group, share) = tasks[task];
        let pages = layer.horizon(group, group.queries.end - 1).div_ceil(PAGE_TOKENS);
        let pages = share * pages / group.shares..(share + 1) * pages / group.shares;
        let mut queries = Queries::new(s, &layer, group, scratch);
        queries.attend(s, pages);
        let mut whole = [0.0; limits::HEAD_DIM + LANES];
        for index in 0..group.queries.len() {
            if group.shares == 1 {
                queries.result(index, &mut whole);
                // SAFETY: each query belongs to one group, and this one is a single task.
                unsafe { layer.finish(s, group, index, &whole[..floats]) };
            } else {
                // SAFETY: each share of each query has a place of its own.
                let to =
                    unsafe { shared.nth(group.partials + index * group.shares + share, floats) };
                queries.result(index, to);
            }
        }
    });

    let divided: Vec<_> = groups.iter().filter(|group| group.shares > 1).collect();
    pool.run(divided.len(), &|task, _| {
        let group = divided[task];
        let results = partials[group.partials * floats..].chunks(group.shares * floats);
        for (index, shares) in results.take(group.queries.len()).enumerate() {
            // SAFETY: each query belongs to one group, and each group to one task.
            unsafe { layer.finish(s, group, index, shares) };
        }
    });
}

/// The step's queries in groups, and the number of partial results that they need.
fn groups<'a>(op: &Attention, step: &Step<'a>) -> (Vec<Group<'a>>, usize) {
    let (mut groups, mut partials) = (Vec::new(), 0);
    for kv_head in 0..op.kv_heads {
        for &(first, span) in &step.spans {
            let shares = match span.tokens.len() {
                ..=SHORT_SPAN => (span.start / (SHARE_PAGES * PAGE_TOKENS) + 1).min(MOST_SHARES),
                _ => 1,
            };
            let count = span.tokens.len() * (op.heads / op.kv_heads);
            for index in 0..count.div_ceil(MOST_QUERIES) {
                let queries = piece(index, MOST_QUERIES, count);
                let needed = if shares > 1 { queries.len() * shares } else { 0 };
                groups.push(Group { span, first, kv_head, queries, shares, partials });
                partials += needed;
            }
        }
    }
    (groups, partials)
}

impl Layer<'_> {
    /// A query's token in its span, and its columns.
    #[inline(always)]
    fn place(&self, group: &Group<'_>, query: usize) -> (usize, Range<usize>) {
        let sharing = self.op.heads / self.op.kv_heads;
        let start = (group.kv_head * sharing + query % sharing) * self.op.head_dim;
        (query / sharing, start..start + self.op.head_dim)
    }

    /// The number of positions that a query sees.
    #[inline(always)]
    fn horizon(&self, group: &Group<'_>, query: usize) -> usize {
        match self.op.mask {
            AttentionMask::Causal => group.span.start + self.place(group, query).0 + 1,
            AttentionMask::Bidirectional => group.span.end(),
        }
    }

    /// Merges a query's partial results, gates them and writes them out.
    ///
    /// # Safety
    /// No other thread may be finishing the same query.
    unsafe fn finish<S: Simd>(&self, s: S, group: &Group<'_>, index: usize, shares: &[f32]) {
        let (token, columns) = self.place(group, group.queries.start + index);
        let (row, dim) = (group.first + token, self.op.head_dim);
        let gates = self.gates.map(|gates| &gates.row(row)[columns.clone()]);
        // SAFETY: the caller has this query's columns alone.
        let out = unsafe { self.output.part(row, columns) };
        let shares = shares.chunks_exact(partial_floats(self.op));
        kernel!(s, {
            let top = shares.clone().fold(f32::NEG_INFINITY, |top, share| top.max(share[dim]));
            let (mut weights, mut total) = ([0.0; MOST_SHARES], 0.0);
            for (weight, share) in weights.iter_mut().zip(shares.clone()) {
                *weight = if share[dim] == top { 1.0 } else { (share[dim] - top).exp() };
                total += *weight * share[dim + 1];
            }
            for at in (0..dim).step_by(LANES) {
                let mut sum = s.zero();
                for (weight, share) in weights.iter().zip(shares.clone()) {
                    sum = s.fma(s.read(share, at), s.splat(weight / total), sum);
                }
                if let Some(gates) = gates {
                    sum = s.gated(sum, s.read(gates, at));
                }
                s.write(out, at, sum);
            }
        });
    }
}

struct Appender<'a> {
    op: &'a Attention,
    shelf: Shelf,
    rotations: &'a Rotations,
    inputs: Buffers<'a>,
}

impl Appender<'_> {
    /// Writes the step's keys and values: a task for each head of each page.
    fn append<S: Simd>(&self, s: S, pool: &mut Pool, step: &Step<'_>, cache: &mut [u8]) {
        let (op, [keys, values]) = (self.op, self.shelf.sides);
        let (new_keys, new_values) = (self.inputs.columns(op.key), self.inputs.columns(op.value));
        let written = step.spans.iter().flat_map(|&(first, span)| {
            let pages = span.start / PAGE_TOKENS..span.end().div_ceil(PAGE_TOKENS);
            pages.map(move |page| (first, span, page))
        });
        let (written, cache) = (written.collect::<Vec<_>>(), Shared::new(cache));
        pool.run(op.kv_heads * written.len(), &|task, _| {
            let (head, (first, span, page)) = (task / written.len(), written[task % written.len()]);
            // SAFETY: the step's rules let no page be written twice, so this head of it is ours.
            let bytes = unsafe { cache.part(self.shelf.place(span.block_table[page], head)) };
            let (key_bytes, value_bytes) = bytes.split_at_mut(keys.bytes);
            let columns = head * op.head_dim..(head + 1) * op.head_dim;
            kernel!(s, {
                let key = &mut [0.0; limits::HEAD_DIM][..op.head_dim];
                let positions = piece(page, PAGE_TOKENS, span.end());
                for position in positions.start.max(span.start)..positions.end {
                    let (row, at) = (first + position - span.start, position % PAGE_TOKENS);
                    key.copy_from_slice(&new_keys.row(row)[columns.clone()]);
                    self.rotations.turn(s, row, op.key_norm.as_ref(), key);
                    keys.store(key_bytes, at, key);
                    values.store(value_bytes, at, &new_values.row(row)[columns.clone()]);
                }
            });
        });
    }
}

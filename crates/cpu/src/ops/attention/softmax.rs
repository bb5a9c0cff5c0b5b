//! A group of queries on its way through pages, with a running softmax.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use ninfer_program::{KvFormat, PAGE_TOKENS, limits};

use super::{Group, Layer};
use crate::matmul::float::{Columns, Lines};
use crate::matmul::{STRIP, Sums};
use crate::memory::Scratch;
use crate::simd::{LANES, Lanes, Math, Simd, kernel, to_bf16};

/// Queries in one task: enough to pay for decoding a page, and few enough to stay cached.
pub(super) const MOST_QUERIES: usize = 48;
const STREAMED_QUERIES: usize = 4;
const PAGE_STRIPS: usize = PAGE_TOKENS / STRIP;

const COUNTING: [u32; MOST_QUERIES] = {
    let (mut numbers, mut index) = ([0; MOST_QUERIES], 0);
    while index < MOST_QUERIES {
        numbers[index] = index as u32;
        index += 1;
    }
    numbers
};

pub(super) struct Queries<'a> {
    layer: &'a Layer<'a>,
    group: &'a Group<'a>,
    count: usize,
    /// Each query, rotated and scaled, as [`Lines`] of `stride` words.
    queries: &'a mut [u32],
    stride: usize,
    /// The number of positions that each query sees.
    horizons: &'a mut [usize],
    /// The page's scores, by strip and then query.
    scores: &'a mut [Sums],
    /// Their exponentials, as [`Lines`].
    weights: &'a mut [[u32; PAGE_TOKENS]],
    /// Each query's highest score so far, which its weights are relative to.
    tops: &'a mut [f32],
    totals: &'a mut [Lanes],
    /// The weighted values, by strip and then query.
    values: &'a mut [Sums],
    staging: &'a mut [u8],
}

/// Stores `values` as one of [`Lines`].
#[inline(always)]
fn put_line<S: Simd>(s: S, values: &[f32], line: &mut [u32]) {
    if s.has_pairs() {
        for (to, &value) in cast_slice_mut(line).iter_mut().zip(values) {
            *to = to_bf16(value);
        }
    } else {
        line[..values.len()].copy_from_slice(cast_slice(values));
    }
}

impl<'a> Queries<'a> {
    pub(super) fn new<S: Simd>(
        s: S,
        layer: &'a Layer<'a>,
        group: &'a Group<'a>,
        mut scratch: Scratch<'a>,
    ) -> Self {
        let (op, count) = (layer.op, group.queries.len());
        let padded = op.head_dim.next_multiple_of(STRIP);
        let stride = if s.has_pairs() { padded / 2 } else { padded };
        let this = Self {
            layer,
            group,
            count,
            queries: scratch.take(count * stride),
            stride,
            horizons: scratch.take(count),
            scores: scratch.take(PAGE_STRIPS * count),
            weights: scratch.take(count),
            tops: scratch.take(count),
            totals: scratch.take(count),
            values: scratch.take(layer.shelf.sides[1].strips * count),
            staging: scratch.take(limits::HEAD_DIM / 2 * Columns::PAIR_BYTES),
        };
        this.tops.fill(f32::MIN);
        this.totals.fill([0.0; LANES]);
        this.values.fill([[0.0; LANES]; 2]);
        kernel!(s, {
            let mut values = [0.0; limits::HEAD_DIM];
            for (index, query) in group.queries.clone().enumerate() {
                let (token, columns) = layer.place(group, query);
                let (row, head) = (group.first + token, &mut values[..op.head_dim]);
                head.copy_from_slice(&layer.queries.row(row)[columns]);
                layer.rotations.turn(s, row, op.query_norm.as_ref(), head);
                s.scale(head, (op.head_dim as f32).sqrt().recip());
                put_line(s, &values[..padded], &mut this.queries[index * stride..][..stride]);
                this.horizons[index] = layer.horizon(group, query);
            }
            this
        })
    }

    /// Takes in some of the span's pages.
    pub(super) fn attend<S: Simd>(&mut self, s: S, pages: Range<usize>) {
        let ([keys, values], count) = (self.layer.shelf.sides, self.count);
        let start_of = |page: usize| {
            self.layer.shelf.place(self.group.span.block_table[page], self.group.kv_head).start
        };
        for page in pages.clone() {
            let start = start_of(page);
            let next = start_of((page + 1).min(pages.end - 1)) as isize - start as isize;
            // For a few queries, adjacent pages are a stream like any other.
            let streamed = count <= STREAMED_QUERIES
                && keys.format == KvFormat::Bf16
                && next == (keys.bytes + values.bytes) as isize;
            let next = if streamed { s.stream_ahead() } else { next };
            let (key_bytes, value_bytes) = self.layer.cache[start..].split_at(keys.bytes);
            let seen = PAGE_TOKENS.min(self.horizons[count - 1] - page * PAGE_TOKENS);

            let lines =
                Lines { words: self.queries, stride: self.stride, rows: &COUNTING[..count] };
            let strips = self.scores.chunks_exact_mut(count).take(seen.div_ceil(STRIP));
            for (strip, scores) in strips.enumerate() {
                scores.fill([[0.0; LANES]; 2]);
                let (columns, ahead) =
                    keys.strip(s, key_bytes, strip, keys.pairs, next, self.staging);
                columns.accumulate(s, lines, scores, ahead);
            }

            self.weigh(s, page * PAGE_TOKENS);

            let words = self.weights.as_flattened();
            let lines = Lines { words, stride: PAGE_TOKENS, rows: &COUNTING[..count] };
            for (strip, sums) in self.values.chunks_exact_mut(count).enumerate() {
                let (columns, ahead) =
                    values.strip(s, value_bytes, strip, seen.div_ceil(2), next, self.staging);
                columns.accumulate(s, lines, sums, ahead);
            }
        }
    }

    /// Turns the scores of the page that starts at position `start` into weights.
    fn weigh<S: Simd>(&mut self, s: S, start: usize) {
        let count = self.count;
        kernel!(s, {
            for query in 0..count {
                let seen = self.horizons[query].saturating_sub(start);
                let mut scores = [s.zero(); 2 * PAGE_STRIPS];
                for strip in 0..PAGE_STRIPS {
                    let sums = &mut self.scores[strip * count + query];
                    if seen < (strip + 1) * STRIP {
                        let hidden = seen.saturating_sub(strip * STRIP);
                        sums.as_flattened_mut()[hidden..].fill(f32::NEG_INFINITY);
                    }
                    (scores[2 * strip], scores[2 * strip + 1]) =
                        (s.load(&sums[0]), s.load(&sums[1]));
                }
                let top =
                    s.largest(s.max(s.max(scores[0], scores[1]), s.max(scores[2], scores[3])));
                let mut total = s.load(&self.totals[query]);
                if top > self.tops[query] {
                    let fade = s.exp(s.splat(self.tops[query] - top));
                    self.tops[query] = top;
                    total = s.mul(total, fade);
                    for sums in self.values[query..].iter_mut().step_by(count) {
                        for sum in sums {
                            s.store(sum, s.mul(s.load(sum), fade));
                        }
                    }
                }
                let mut weights = [[0.0; LANES]; 2 * PAGE_STRIPS];
                for (to, score) in weights.iter_mut().zip(scores) {
                    let weight = s.exp(s.sub(score, s.splat(self.tops[query])));
                    total = s.add(total, weight);
                    s.store(to, weight);
                }
                s.store(&mut self.totals[query], total);
                put_line(s, weights.as_flattened(), &mut self.weights[query]);
            }
        });
    }

    /// Writes a query's weighted values, then its top score and its total weight.
    pub(super) fn result(&self, query: usize, to: &mut [f32]) {
        let dim = self.layer.op.head_dim;
        let strips = self.values[query..].iter().step_by(self.count);
        for (to, sums) in to[..dim].chunks_mut(STRIP).zip(strips) {
            to.copy_from_slice(&sums.as_flattened()[..to.len()]);
        }
        (to[dim], to[dim + 1]) = (self.tops[query], self.totals[query].iter().sum());
    }
}

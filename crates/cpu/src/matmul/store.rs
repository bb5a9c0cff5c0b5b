//! All of a program's matrices, packed into one region.

use std::collections::{HashMap, HashSet};

use ninfer_program::{Epilogue, Error, Mlp, Op, Program};
use ninfer_weights::{Matrix, MatrixId};

use super::layout::Layout;
use super::pack::{Style, pack_row};
use super::{STRIP, Strip};
use crate::memory::{Region, Shared};
use crate::pool::Pool;
use crate::simd::Simd;
use crate::table::piece;

/// About the bytes that one task packs before it gives the file's pages back.
const TASK_BYTES: usize = 512 << 10;

/// Where one matrix lies.
#[derive(Clone, Copy)]
struct Place {
    layout: Layout,
    start: usize,
    strip_bytes: usize,
    /// Bytes from one strip to the next.
    pitch: usize,
    /// Rows of each expert, which starts a strip of its own. Other matrices are one expert.
    rows: usize,
    experts: usize,
}

impl Place {
    fn strips(&self) -> usize {
        self.experts * self.rows.div_ceil(STRIP)
    }
}

/// An op's matrices in order, each set with its number of experts. The strips of a set's matrices
/// take turns in memory, so that a gate and its up projection are read as one stream.
fn sets(op: &Op) -> Vec<(Vec<&Matrix>, usize)> {
    match op {
        Op::Linear(linear) if linear.epilogue == Epilogue::SwiGlu => vec![(op.matrices(), 1)],
        Op::Experts(op) => {
            let shared = op.shared.iter().map(|shared| (&shared.score, &shared.mlp, 1));
            let all = [(&op.router, &op.routed, op.count())].into_iter().chain(shared);
            all.flat_map(|(scorer, Mlp { gate, up, down }, experts)| {
                [(vec![scorer], 1), (vec![gate, up], experts), (vec![down], experts)]
            })
            .collect()
        }
        _ => op.matrices().into_iter().map(|matrix| (vec![matrix], 1)).collect(),
    }
}

/// Where everything goes.
#[derive(Default)]
struct Plan<'a> {
    distinct: Vec<(&'a Matrix, Place)>,
    by_op: Vec<Vec<Place>>,
    bytes: u64,
}

impl<'a> Plan<'a> {
    fn new(program: &'a Program) -> Self {
        let (mut plan, mut known) = (Self::default(), HashMap::new());
        for op in program.ops() {
            let mut places = Vec::new();
            for (set, experts) in sets(op) {
                let ids: Vec<MatrixId> = set.iter().map(|matrix| matrix.id()).collect();
                let set = known.entry((ids, experts)).or_insert_with(|| plan.add(&set, experts));
                places.extend_from_slice(set);
            }
            plan.by_op.push(places);
        }
        plan
    }

    fn add(&mut self, set: &[&'a Matrix], experts: usize) -> Vec<Place> {
        let layouts = set.iter().map(|matrix| Layout::new(matrix.format(), matrix.cols()));
        let pitch = layouts.clone().map(|layout| layout.strip_bytes()).sum();
        let (mut start, mut places) = (self.bytes, Vec::new());
        for (&matrix, layout) in set.iter().zip(layouts) {
            let (strip_bytes, rows) = (layout.strip_bytes(), matrix.rows() / experts);
            let place = Place { layout, start: start as usize, strip_bytes, pitch, rows, experts };
            start += strip_bytes as u64;
            self.distinct.push((matrix, place));
            places.push(place);
        }
        self.bytes += places[0].strips() as u64 * pitch as u64;
        places
    }
}

pub(crate) struct Store {
    region: Region,
    by_op: Vec<Vec<Place>>,
}

impl Store {
    pub(crate) fn bytes(program: &Program) -> u64 {
        Plan::new(program).bytes
    }

    pub(crate) fn load<S: Simd>(
        program: &Program,
        pool: &mut Pool,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Self, Error> {
        let Plan { distinct, by_op, bytes } = Plan::new(program);
        let mut reported = HashSet::new();
        let mut region = Region::new(bytes)?.huge_from(0);
        for (matrix, place) in distinct {
            pack(matrix, place, Style::of::<S>(), pool, &mut region[place.start..]);
            if reported.insert(matrix.id()) {
                progress(matrix.bytes());
            }
        }
        Ok(Self { region, by_op })
    }

    /// An op's matrices, in the order of [`Op::matrices`].
    pub(crate) fn of_op(&self, index: usize) -> impl Iterator<Item = Weights<'_>> {
        self.by_op[index].iter().map(|place| Weights {
            layout: &place.layout,
            bytes: &self.region[place.start..],
            strip_bytes: place.strip_bytes,
            pitch: place.pitch,
            rows: place.rows,
        })
    }
}

fn pack(matrix: &Matrix, place: Place, style: Style, pool: &mut Pool, to: &mut [u8]) {
    let (to, per_expert) = (Shared::new(to), place.rows.div_ceil(STRIP));
    let rows_of = |strip: usize| {
        let first = strip / per_expert * place.rows;
        let rows = piece(strip % per_expert, STRIP, place.rows);
        first + rows.start..first + rows.end
    };
    let even_share = place.strips().div_ceil(pool.threads());
    let task_strips = TASK_BYTES.div_ceil(place.strip_bytes).min(even_share);
    pool.run(place.strips().div_ceil(task_strips), &|task, _| {
        let strips = piece(task, task_strips, place.strips());
        let mut row = matrix.blank_row();
        for strip in strips.clone() {
            // SAFETY: each strip belongs to one task.
            let bytes =
                unsafe { to.part(strip * place.pitch..strip * place.pitch + place.strip_bytes) };
            for (index, source) in rows_of(strip).enumerate() {
                matrix.read(source, &mut row);
                pack_row(&place.layout, style, &row, index, bytes);
            }
        }
        matrix.release_rows(rows_of(strips.start).start..rows_of(strips.end - 1).end);
    });
}

/// A packed matrix.
#[derive(Clone, Copy)]
pub(crate) struct Weights<'a> {
    pub(super) layout: &'a Layout,
    bytes: &'a [u8],
    strip_bytes: usize,
    pitch: usize,
    /// Rows of the matrix, or of each of its experts.
    pub(crate) rows: usize,
}

impl<'a> Weights<'a> {
    pub(crate) fn strips(&self) -> usize {
        self.rows.div_ceil(STRIP)
    }

    #[inline]
    pub(crate) fn strip(&self, expert: usize, strip: usize) -> Strip<'a> {
        let start = (expert * self.strips() + strip) * self.pitch;
        Strip { layout: self.layout, bytes: &self.bytes[start..][..self.strip_bytes] }
    }
}

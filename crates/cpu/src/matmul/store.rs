//! All of a program's matrices, packed into one region.

use std::collections::HashMap;

use ninfer_program::{Error, Op, Program};
use ninfer_weights::{Matrix, MatrixId};

use super::layout::Layout;
use super::pack::pack_row;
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
    /// Rows of each expert, which starts a strip of its own. Other matrices are one expert.
    rows: usize,
    experts: usize,
}

impl Place {
    fn new(matrix: &Matrix, experts: usize, start: usize) -> Self {
        let layout = Layout::new(matrix.format(), matrix.cols());
        let rows = matrix.rows() / experts;
        Self { layout, start, strip_bytes: layout.strip_bytes(), rows, experts }
    }

    fn strips(&self) -> usize {
        self.experts * self.rows.div_ceil(STRIP)
    }
}

/// Each distinct matrix with its place, the places of each op's matrices, and the size.
fn arrange(program: &Program) -> (Vec<(&Matrix, Place)>, Vec<Vec<Place>>, u64) {
    let (mut distinct, mut bytes) = (Vec::new(), 0u64);
    let mut known: HashMap<(MatrixId, usize), Place> = HashMap::new();
    let mut by_op = Vec::new();
    for op in program.ops() {
        let places = op.matrices().into_iter().map(|matrix| {
            let experts = match op {
                Op::Experts(op)
                    if op.routed.matrices().iter().any(|&m| std::ptr::eq(m, matrix)) =>
                {
                    op.count()
                }
                _ => 1,
            };
            *known.entry((matrix.id(), experts)).or_insert_with(|| {
                let place = Place::new(matrix, experts, bytes as usize);
                bytes += place.strips() as u64 * place.strip_bytes as u64;
                distinct.push((matrix, place));
                place
            })
        });
        by_op.push(places.collect());
    }
    (distinct, by_op, bytes)
}

pub(crate) struct Store {
    region: Region,
    by_op: Vec<Vec<Place>>,
}

impl Store {
    pub(crate) fn bytes(program: &Program) -> u64 {
        arrange(program).2
    }

    pub(crate) fn load<S: Simd>(
        program: &Program,
        pool: &mut Pool,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Self, Error> {
        let (distinct, by_op, bytes) = arrange(program);
        let mut region = Region::new(bytes)?.streamed();
        for (matrix, place) in distinct {
            pack(matrix, place, S::BIASED_BYTES, pool, &mut region[place.start..]);
            progress(matrix.bytes());
        }
        Ok(Self { region, by_op })
    }

    /// An op's matrices, in the order of [`Op::matrices`].
    pub(crate) fn of_op(&self, index: usize) -> impl Iterator<Item = Weights<'_>> {
        self.by_op[index].iter().map(|place| Weights {
            layout: place.layout,
            bytes: &self.region[place.start..],
            strip_bytes: place.strip_bytes,
            rows: place.rows,
        })
    }
}

fn pack(matrix: &Matrix, place: Place, biased: bool, pool: &mut Pool, to: &mut [u8]) {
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
            let bytes = unsafe { to.nth(strip, place.strip_bytes) };
            for (index, source) in rows_of(strip).enumerate() {
                matrix.read(source, &mut row);
                pack_row(&place.layout, biased, &row, index, bytes);
            }
        }
        matrix.release_rows(rows_of(strips.start).start..rows_of(strips.end - 1).end);
    });
}

/// A packed matrix.
#[derive(Clone, Copy)]
pub(crate) struct Weights<'a> {
    pub(super) layout: Layout,
    bytes: &'a [u8],
    pub(crate) strip_bytes: usize,
    /// Rows of the matrix, or of each of its experts.
    pub(crate) rows: usize,
}

impl<'a> Weights<'a> {
    pub(crate) fn strips(&self) -> usize {
        self.rows.div_ceil(STRIP)
    }

    #[inline]
    pub(crate) fn strip(&self, expert: usize, strip: usize) -> Strip<'a> {
        let start = (expert * self.strips() + strip) * self.strip_bytes;
        Strip { layout: self.layout, bytes: &self.bytes[start..][..self.strip_bytes] }
    }
}

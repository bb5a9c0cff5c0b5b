//! A product's input rows, normalised and put in the forms that its matrices multiply.
//!
//! Each form is stored chunk by chunk, so that all rows' parts of one chunk are one stream.

use bytemuck::{Pod, Zeroable};
use ninfer_program::RmsNorm;
use ninfer_weights::Matrix;

use super::Weights;
use super::codes::STEPS;
use super::float::Lines;
use super::layout::{BLOCK, FLOAT_CHUNK, INTEGER_CHUNK, Kind, Layout};
use crate::memory::{Scratch, Shared};
use crate::pool::Pool;
use crate::simd::{LANES, Lanes, Math, ROUNDER, Simd, kernel, to_bf16};
use crate::table::{Table, piece};

/// Values in one task: fewer take less time than handing them to another thread.
const TASK_VALUES: usize = 16 << 10;

/// 32 values rounded to 8 bits, with the sums that weights' offsets are multiplied by.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Block {
    pub(super) steps: [u32; STEPS],
    pub(super) scale: f32,
    /// -128 times the sum of the levels, which cancels the bias of 8-bit weights.
    pub(super) unbias: u32,
    /// The sum of the rounded values.
    pub(super) total: f32,
    /// The same for each half.
    pub(super) halves: [f32; 2],
}

/// One row's part of an integer chunk.
pub(super) type Blocks = [Block; INTEGER_CHUNK / BLOCK];
type Floats = [[Lanes; 2]; FLOAT_CHUNK / BLOCK];
type Pairs = [[u16; BLOCK]; FLOAT_CHUNK / BLOCK];

pub(crate) struct Input<'a> {
    rows: usize,
    blocks: &'a [Blocks],
    floats: &'a [Floats],
    pairs: &'a [Pairs],
}

/// Which forms are needed.
#[derive(Clone, Copy, Default)]
struct Forms {
    blocks: bool,
    floats: bool,
    pairs: bool,
}

impl Forms {
    fn of(kinds: impl Iterator<Item = Kind>, paired: bool) -> Self {
        kinds.fold(Self::default(), |forms, kind| match kind {
            Kind::Integer(_) => Self { blocks: true, ..forms },
            Kind::Bf16 if paired => Self { pairs: true, ..forms },
            Kind::E4m3 if paired => Self { pairs: true, floats: true, ..forms },
            _ => Self { floats: true, ..forms },
        })
    }

    /// Entries of `blocks`, `floats` and `pairs`.
    fn counts(self, rows: usize, width: usize) -> [usize; 3] {
        [(self.blocks, INTEGER_CHUNK), (self.floats, FLOAT_CHUNK), (self.pairs, FLOAT_CHUNK)]
            .map(|(needed, chunk)| usize::from(needed) * rows * width.div_ceil(chunk))
    }
}

impl<'a> Input<'a> {
    /// The most workspace that [`prepare`](Self::prepare) takes, on any instruction set.
    pub(crate) fn bytes(matrices: &[&Matrix], rows: usize) -> usize {
        let bytes = |paired| {
            let kinds = matrices.iter().map(|m| Layout::new(m.format(), m.cols()).kind);
            let [blocks, floats, pairs] = Forms::of(kinds, paired).counts(rows, matrices[0].cols());
            Scratch::bytes::<Blocks>(blocks)
                + Scratch::bytes::<Floats>(floats)
                + Scratch::bytes::<Pairs>(pairs)
        };
        bytes(false).max(bytes(true))
    }

    /// Readies `source` for each of `users`.
    pub(crate) fn prepare<S: Simd>(
        s: S,
        pool: &mut Pool,
        source: Table<'_>,
        norm: Option<&RmsNorm>,
        users: &[Weights<'_>],
        workspace: &mut Scratch<'a>,
    ) -> Self {
        let Table { rows, width, .. } = source;
        let forms = Forms::of(users.iter().map(|weights| weights.layout.kind), s.has_pairs());
        let [blocks, floats, pairs] = forms.counts(rows, width);
        let (blocks, floats, pairs) =
            (workspace.take(blocks), workspace.take(floats), workspace.take(pairs));
        let writer = Writer {
            rows,
            forms,
            blocks: Shared::new(blocks),
            floats: Shared::new(floats),
            pairs: Shared::new(pairs),
        };
        let task_rows = TASK_VALUES.div_ceil(width);
        pool.run(rows.div_ceil(task_rows), &|task, _| {
            for row in piece(task, task_rows, rows) {
                // SAFETY: each row belongs to one task.
                unsafe { writer.write(s, row, source.row(row), norm) };
            }
        });
        Self { rows, blocks, floats, pairs }
    }

    /// Every row's part of an integer chunk.
    #[inline(always)]
    pub(super) fn blocks(&self, chunk: usize) -> &[Blocks] {
        &self.blocks[chunk * self.rows..][..self.rows]
    }

    /// Some rows' parts of a floating-point chunk.
    #[inline]
    pub(super) fn lines<'b>(&'b self, chunk: usize, paired: bool, rows: &'b [u32]) -> Lines<'b> {
        let (words, stride): (&[u32], _) = match paired {
            true => (bytemuck::cast_slice(self.pairs), FLOAT_CHUNK / 2),
            false => (bytemuck::cast_slice(self.floats), FLOAT_CHUNK),
        };
        Lines { words: &words[chunk * self.rows * stride..], stride, rows }
    }
}

struct Writer<'a> {
    rows: usize,
    forms: Forms,
    blocks: Shared<'a, Blocks>,
    floats: Shared<'a, Floats>,
    pairs: Shared<'a, Pairs>,
}

impl Writer<'_> {
    /// # Safety
    /// No other thread may be writing `row`.
    unsafe fn write<S: Simd>(&self, s: S, row: usize, values: &[f32], norm: Option<&RmsNorm>) {
        kernel!(s, {
            let factor = match norm {
                Some(norm) => s.splat(s.norm_factor(values, norm)),
                None => s.zero(),
            };
            for at in (0..values.len()).step_by(BLOCK) {
                let mut x = [s.read(values, at), s.read(values, at + LANES)];
                if let Some(norm) = norm {
                    for (v, x) in x.iter_mut().enumerate() {
                        *x = s.mul(s.mul(*x, factor), s.read(&norm.weight, at + v * LANES));
                    }
                }
                let place = |chunk: usize| (at / chunk * self.rows + row, at % chunk / BLOCK);
                if self.forms.blocks {
                    let (entry, block) = place(INTEGER_CHUNK);
                    // SAFETY: the entry is this row's.
                    quantise(s, x, &mut unsafe { self.blocks.nth(entry, 1) }[0][block]);
                }
                let (entry, block) = place(FLOAT_CHUNK);
                if self.forms.floats {
                    // SAFETY: the entry is this row's.
                    let to = &mut unsafe { self.floats.nth(entry, 1) }[0][block];
                    s.store(&mut to[0], x[0]);
                    s.store(&mut to[1], x[1]);
                }
                if self.forms.pairs {
                    let mut floats = [[0.0; LANES]; 2];
                    s.store(&mut floats[0], x[0]);
                    s.store(&mut floats[1], x[1]);
                    // SAFETY: the entry is this row's.
                    let to = &mut unsafe { self.pairs.nth(entry, 1) }[0][block];
                    for (to, &value) in to.iter_mut().zip(floats.as_flattened()) {
                        *to = to_bf16(value);
                    }
                }
            }
        });
    }
}

#[inline(always)]
fn quantise<S: Simd>(s: S, x: [S::F; 2], block: &mut Block) {
    // The floor keeps the reciprocal finite for a block of zeros.
    let peak = s.largest(s.max(s.abs(x[0]), s.abs(x[1]))).max(1e-30);
    let (scale, inverse) = (peak * (1.0 / 127.0), s.splat(127.0 / peak));
    let bytes: &mut [[u8; LANES]; 2] = bytemuck::cast_mut(&mut block.steps);
    let levels = [s.round(s.mul(x[0], inverse)), s.round(s.mul(x[1], inverse))];
    s.narrow(&mut bytes[0], levels[0]);
    s.narrow(&mut bytes[1], levels[1]);
    // Each half's sum is below 2048, so one exact float carries both through the lanes.
    let both = s.total(s.fma(levels[1], s.splat(4096.0), levels[0]));
    let second = (both * (1.0 / 4096.0) + ROUNDER) - ROUNDER;
    let sums = [both - 4096.0 * second, second];
    let sum = sums[0] + sums[1];
    block.scale = scale;
    block.unbias = ROUNDER.to_bits().wrapping_sub((sum + ROUNDER).to_bits()) << 7;
    block.total = scale * sum;
    block.halves = [scale * sums[0], scale * sums[1]];
}

//! A GEMM's input rows, normalised and put in the forms that its matrices multiply.
//!
//! Each form is stored chunk by chunk, so that all rows' parts of one chunk are one stream.

use ninfer_program::RmsNorm;
use ninfer_weights::{Format, Matrix};

use super::PackedMatrix;
use super::blocks::{Int8Blocks, Int8Chunk, Outliers, RemainderMarks};
use super::float::FloatRows;
use super::layout::{BLOCK, CodeKind, FLOAT_CHUNK, INTEGER_CHUNK, PanelLayout};
use crate::activations::{InputRows, piece, task_rows};
use crate::memory::{Scratch, SharedSlice};
use crate::pool::ThreadPool;
use crate::simd::{LANES, Lanes, Math, Simd, kernel, to_bf16};

type FloatChunk = [[Lanes; 2]; FLOAT_CHUNK / BLOCK];
type PairChunk = [[u16; BLOCK]; FLOAT_CHUNK / BLOCK];

pub(crate) struct PackedInput<'a> {
    rows: usize,
    blocks: &'a [Int8Blocks],
    remainders: &'a [Int8Blocks],
    marks: &'a [RemainderMarks],
    floats: &'a [FloatChunk],
    pairs: &'a [PairChunk],
}

/// Which forms are needed: 8-bit blocks, single precision, and pairs of bf16.
#[derive(Clone, Copy, Default)]
struct Forms {
    blocks: bool,
    floats: bool,
    pairs: bool,
}

impl Forms {
    fn of(kinds: impl Iterator<Item = CodeKind>, paired: bool) -> Self {
        let mut forms = Self::default();
        for kind in kinds {
            match kind {
                CodeKind::Integer(_) | CodeKind::Codebook => forms.blocks = true,
                CodeKind::Bf16 if paired => forms.pairs = true,
                // FP8's GEMV takes floats, and its GEMM pairs.
                CodeKind::E4m3 if paired => {
                    forms.pairs = true;
                    forms.floats = true;
                }
                _ => forms.floats = true,
            }
        }
        forms
    }

    /// Entries of `blocks`, `floats` and `pairs`.
    fn counts(self, rows: usize, width: usize) -> [usize; 3] {
        [(self.blocks, INTEGER_CHUNK), (self.floats, FLOAT_CHUNK), (self.pairs, FLOAT_CHUNK)]
            .map(|(needed, chunk)| usize::from(needed) * rows * width.div_ceil(chunk))
    }
}

impl<'a> PackedInput<'a> {
    /// The most workspace that [`prepare`](Self::prepare) takes, on any instruction set.
    pub(crate) fn bytes(matrices: &[&Matrix], rows: usize) -> usize {
        Self::bytes_for(matrices.iter().map(|matrix| matrix.format()), matrices[0].cols(), rows)
    }

    /// The same, for matrices of these formats.
    pub(crate) fn bytes_for(
        formats: impl Iterator<Item = Format> + Clone,
        cols: usize,
        rows: usize,
    ) -> usize {
        let bytes = |paired| {
            let kinds = formats.clone().map(|format| PanelLayout::new(format, cols).kind);
            let [blocks, floats, pairs] = Forms::of(kinds, paired).counts(rows, cols);
            2 * Scratch::bytes::<Int8Blocks>(blocks)
                + Scratch::bytes::<RemainderMarks>(blocks)
                + Scratch::bytes::<FloatChunk>(floats)
                + Scratch::bytes::<PairChunk>(pairs)
        };
        bytes(false).max(bytes(true))
    }

    /// Readies `source` for each of `users`.
    pub(crate) fn prepare<S: Simd>(
        s: S,
        pool: &mut ThreadPool,
        source: InputRows<'_>,
        norm: Option<&RmsNorm>,
        users: &[PackedMatrix<'_>],
        workspace: &mut Scratch<'a>,
    ) -> Self {
        let InputRows { rows, width, .. } = source;
        let forms = Forms::of(users.iter().map(|weights| weights.layout.kind), s.has_pairs());
        let [blocks, floats, pairs] = forms.counts(rows, width);
        let remainders = workspace.take(blocks);
        let marks = workspace.take(blocks);
        let blocks = workspace.take(blocks);
        let floats = workspace.take(floats);
        let pairs = workspace.take(pairs);
        let writer = InputPacker {
            rows,
            forms,
            blocks: SharedSlice::new(blocks),
            remainders: SharedSlice::new(remainders),
            marks: SharedSlice::new(marks),
            floats: SharedSlice::new(floats),
            pairs: SharedSlice::new(pairs),
        };
        let task_rows = task_rows(width);
        pool.run(rows.div_ceil(task_rows), &|task, _| {
            for row in piece(task, task_rows, rows) {
                // SAFETY: each row belongs to one task.
                unsafe { writer.write(s, row, source.row(row), norm) };
            }
        });
        Self { rows, blocks, remainders, marks, floats, pairs }
    }

    /// Every row's part of an integer chunk.
    #[inline(always)]
    pub(super) fn chunk(&self, chunk: usize) -> Int8Chunk<'_> {
        let entries = chunk * self.rows..(chunk + 1) * self.rows;
        Int8Chunk {
            blocks: &self.blocks[entries.clone()],
            remainders: &self.remainders[entries.clone()],
            marks: &self.marks[entries],
        }
    }

    /// Some rows' parts of a floating-point chunk.
    #[inline]
    pub(super) fn float_rows<'b>(
        &'b self,
        chunk: usize,
        paired: bool,
        rows: &'b [u32],
    ) -> FloatRows<'b> {
        let (words, stride): (&[u32], _) = if paired {
            (bytemuck::cast_slice(self.pairs), FLOAT_CHUNK / 2)
        } else {
            (bytemuck::cast_slice(self.floats), FLOAT_CHUNK)
        };
        FloatRows { words: &words[chunk * self.rows * stride..], stride, rows }
    }
}

struct InputPacker<'a> {
    rows: usize,
    forms: Forms,
    blocks: SharedSlice<'a, Int8Blocks>,
    remainders: SharedSlice<'a, Int8Blocks>,
    marks: SharedSlice<'a, RemainderMarks>,
    floats: SharedSlice<'a, FloatChunk>,
    pairs: SharedSlice<'a, PairChunk>,
}

impl InputPacker<'_> {
    /// # Safety
    /// No other thread may be writing `row`.
    unsafe fn write<S: Simd>(&self, s: S, row: usize, values: &[f32], norm: Option<&RmsNorm>) {
        kernel!(s, {
            let factor = match norm {
                Some(norm) => s.splat(s.norm_factor(values, norm)),
                None => s.zero(),
            };
            let mut outliers = Outliers::default();
            for at in (0..values.len()).step_by(BLOCK) {
                let x = normed(s, values, at, factor, norm);
                let place = |chunk: usize| (at / chunk * self.rows + row, at % chunk / BLOCK);
                if self.forms.blocks {
                    let (entry, block) = place(INTEGER_CHUNK);
                    // SAFETY: the entry is this row's.
                    let block = &mut unsafe { self.blocks.nth(entry, 1) }[0][block];
                    block.round(s, x);
                    outliers.count(block);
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
            if !self.forms.blocks {
                return;
            }
            let limit = outliers.limit();
            for (chunk, start) in (0..values.len()).step_by(INTEGER_CHUNK).enumerate() {
                let entry = chunk * self.rows + row;
                // SAFETY: the entry is this row's.
                let blocks = &unsafe { self.blocks.nth(entry, 1) }[0];
                // SAFETY: the entry is this row's.
                let marks = &mut unsafe { self.marks.nth(entry, 1) }[0];
                // SAFETY: the entry is this row's.
                let remainders = &mut unsafe { self.remainders.nth(entry, 1) }[0];
                *marks = 0;
                for (index, at) in (0..blocks.len()).zip((start..values.len()).step_by(BLOCK)) {
                    if blocks[index].scale > limit {
                        let x = normed(s, values, at, factor, norm);
                        remainders[index].round(s, blocks[index].remainder(s, x));
                        *marks |= 1 << index;
                    }
                }
            }
        });
    }
}

/// The block of `values` from `at`, after a norm whose factor is `factor`.
#[inline(always)]
fn normed<S: Simd>(
    s: S,
    values: &[f32],
    at: usize,
    factor: S::F,
    norm: Option<&RmsNorm>,
) -> [S::F; 2] {
    let mut x = [s.read(values, at), s.read(values, at + LANES)];
    if let Some(norm) = norm {
        for (v, x) in x.iter_mut().enumerate() {
            *x = s.mul(s.mul(*x, factor), s.read(&norm.weight, at + v * LANES));
        }
    }
    x
}

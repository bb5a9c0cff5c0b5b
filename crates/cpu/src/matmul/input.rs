//! A product's input rows, normalised and put in the forms that its matrices multiply.
//!
//! Each form is stored chunk by chunk, so that all rows' parts of one chunk are one stream.

use ninfer_program::RmsNorm;
use ninfer_weights::Matrix;

use super::Weights;
use super::blocks::{Blocks, Chunk, Marks, Outliers};
use super::float::Lines;
use super::layout::{BLOCK, FLOAT_CHUNK, INTEGER_CHUNK, Kind, Layout};
use crate::memory::{Scratch, Shared};
use crate::pool::Pool;
use crate::simd::{LANES, Lanes, Math, Simd, kernel, to_bf16};
use crate::table::{Table, piece, task_rows};

type Floats = [[Lanes; 2]; FLOAT_CHUNK / BLOCK];
type Pairs = [[u16; BLOCK]; FLOAT_CHUNK / BLOCK];

pub(crate) struct Input<'a> {
    rows: usize,
    blocks: &'a [Blocks],
    remainders: &'a [Blocks],
    marks: &'a [Marks],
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
            2 * Scratch::bytes::<Blocks>(blocks)
                + Scratch::bytes::<Marks>(blocks)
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
        let (remainders, marks) = (workspace.take(blocks), workspace.take(blocks));
        let (blocks, floats, pairs) =
            (workspace.take(blocks), workspace.take(floats), workspace.take(pairs));
        let writer = Writer {
            rows,
            forms,
            blocks: Shared::new(blocks),
            remainders: Shared::new(remainders),
            marks: Shared::new(marks),
            floats: Shared::new(floats),
            pairs: Shared::new(pairs),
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
    pub(super) fn chunk(&self, chunk: usize) -> Chunk<'_> {
        let entries = chunk * self.rows..(chunk + 1) * self.rows;
        Chunk {
            blocks: &self.blocks[entries.clone()],
            remainders: &self.remainders[entries.clone()],
            marks: &self.marks[entries],
        }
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
    remainders: Shared<'a, Blocks>,
    marks: Shared<'a, Marks>,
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
                let (blocks, remainders, marks) = unsafe {
                    let (blocks, marks) = (self.blocks.nth(entry, 1), self.marks.nth(entry, 1));
                    (&blocks[0], &mut self.remainders.nth(entry, 1)[0], &mut marks[0])
                };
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

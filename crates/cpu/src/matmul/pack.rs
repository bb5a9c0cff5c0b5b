//! Moves one row's codes and scales to their places in a panel.

use bytemuck::{Pod, cast_slice_mut};
use ninfer_weights::{Row, Scaling};

use super::PANEL_ROWS;
use super::codebook;
use super::codes::{BYTES, IntegerCodes, vector_index, with_codes};
use super::layout::{BLOCK, CodeKind, PanelLayout, has_nibble_scales};
use crate::memory::LINE;
use crate::simd::{LANES, Simd, Words};

/// What undoes the factor that [`Simd::load_e4m3`] leaves.
pub(super) const E4M3_FACTOR: f32 = 256.0;

/// What an instruction set asks of the layout.
#[derive(Clone, Copy)]
pub(crate) struct IsaLayout {
    biased_bytes: bool,
    tile_vectors: usize,
}

impl IsaLayout {
    pub(crate) fn of<S: Simd>() -> Self {
        Self { biased_bytes: S::BIASED_BYTES, tile_vectors: S::TILE_VECTORS }
    }
}

/// Stores `row` as row `index` of a panel that started out as zeros.
pub(crate) fn pack_row(
    layout: &PanelLayout,
    style: IsaLayout,
    row: &Row,
    index: usize,
    panel: &mut [u8],
) {
    if layout.kind == CodeKind::Codebook {
        return codebook::pack_row(layout, row, index, panel);
    }
    // A row may have more padding than a panel, or less.
    let width = layout.format.code().unpacked_bytes();
    let codes = &row.codes[..row.codes.len().min(layout.cols * width)];
    let chunks = codes.chunks(layout.chunk_cols * width).zip(panel.chunks_mut(layout.chunk_bytes));
    for (chunk, (codes, to)) in chunks.enumerate() {
        let (outer, to) = to.split_at_mut(layout.outer_lines * LINE);
        pack_outer(row, chunk, ScaleFields { bytes: outer, row: index });
        match layout.kind {
            CodeKind::Integer(packing) => {
                with_codes!(packing, C => pack_integers::<C>(layout, style, row, chunk, index, to));
            }
            CodeKind::Codebook => unreachable!("it was packed above"),
            CodeKind::F32 => pack_floats::<4>(codes, index, to),
            CodeKind::F16 => pack_floats::<2>(codes, index, to),
            CodeKind::E4m3 => pack_floats::<1>(codes, index, to),
            CodeKind::Bf16 => {
                let (pairs, odd) = codes.as_chunks::<4>();
                let to = cast_slice_mut::<_, [[u8; 4]; PANEL_ROWS]>(to);
                for (to, pair) in to.iter_mut().zip(pairs) {
                    to[index] = *pair;
                }
                if let Some(last) = to.get_mut(pairs.len()) {
                    last[index][..odd.len()].copy_from_slice(odd);
                }
            }
        }
    }
}

fn pack_integers<C: IntegerCodes>(
    layout: &PanelLayout,
    style: IsaLayout,
    row: &Row,
    chunk: usize,
    index: usize,
    mut to: &mut [u8],
) {
    let flip = if C::LOW == 8 && !style.biased_bytes { 0x80 * BYTES } else { 0 };
    for block in 0..layout.blocks(chunk) {
        let start = chunk * layout.chunk_cols + block * BLOCK;
        if block & (layout.sharing_blocks - 1) == 0 {
            let scales;
            (scales, to) = to.split_at_mut(layout.inner_lines * LINE);
            pack_inner(layout, row, start / BLOCK, ScaleFields { bytes: scales, row: index });
        }
        let vectors;
        (vectors, to) = to.split_at_mut(2 * C::VECTORS * LINE);
        let vectors = cast_slice_mut::<_, Words>(vectors);
        let codes = &row.codes[start..];
        let whole = codes.first_chunk().copied().unwrap_or_else(|| padded(codes));
        for (number, word) in C::pack(bytemuck::cast(whole))[..C::VECTORS].iter().enumerate() {
            let vector = vector_index(style.tile_vectors, C::VECTORS, index / LANES, number);
            vectors[vector][index % LANES] = word ^ flip;
        }
    }
}

#[cold]
fn padded(codes: &[u8]) -> [u8; BLOCK] {
    let mut whole = [0; BLOCK];
    whole[..codes.len()].copy_from_slice(codes);
    whole
}

fn pack_floats<const BYTES: usize>(codes: &[u8], row: usize, to: &mut [u8]) {
    let pairs = cast_slice_mut::<_, [[[[u8; BYTES]; LANES]; 2]; 2]>(to);
    for (col, code) in codes.as_chunks().0.iter().enumerate() {
        pairs[col / 2][row / LANES][col % 2][row % LANES] = *code;
    }
}

/// Writes one row's entry in each of some fields of scales.
struct ScaleFields<'a> {
    bytes: &'a mut [u8],
    row: usize,
}

impl ScaleFields<'_> {
    fn put<T: Pod>(&mut self, value: T) {
        let (field, rest) =
            std::mem::take(&mut self.bytes).split_at_mut(PANEL_ROWS * size_of::<T>());
        cast_slice_mut(field)[self.row] = value;
        self.bytes = rest;
    }
}

fn pack_outer(row: &Row, chunk: usize, mut fields: ScaleFields<'_>) {
    match row.format.scaling() {
        Scaling::None | Scaling::Grouped { .. } | Scaling::E8m0Per32 => {}
        Scaling::PerRow => fields.put(row.wide_scales[0]),
        Scaling::Per128 => fields.put(row.wide_scales[chunk]),
        // The kernels multiply by twice each level.
        Scaling::E4m3Per16 => fields.put(row.wide_scales[0] * E4M3_FACTOR / 2.0),
        Scaling::Nested { minima, .. } => {
            fields.put(row.scales[chunk]);
            if minima {
                fields.put(row.minima[chunk]);
            }
        }
    }
}

/// Writes the scales that come before the row's block number `block`.
#[inline(always)]
fn pack_inner(layout: &PanelLayout, row: &Row, block: usize, mut fields: ScaleFields<'_>) {
    match layout.scaling {
        Scaling::Grouped { minima, .. } => {
            let group = block >> layout.sharing_blocks.trailing_zeros();
            fields.put(row.scales[group]);
            if minima {
                fields.put(row.minima[group]);
            }
        }
        Scaling::Nested { .. } if has_nibble_scales(layout.format) => {
            for group in 2 * block..2 * block + 2 {
                fields.put(row.sub_scales[group] | row.sub_minima[group] << 4);
            }
        }
        Scaling::Nested { minima: true, .. } => {
            fields.put(row.sub_scales[block]);
            fields.put(row.sub_minima[block]);
        }
        // Two groups fill the line, whether they make one block or two.
        _ => {
            let first = block * (3 - layout.sharing_blocks);
            for &scale in row.sub_scales[first..].iter().take(2) {
                fields.put(scale);
            }
        }
    }
}

//! Moves one row's codes and scales to their places in a strip.

use bytemuck::{Pod, cast_slice_mut};
use ninfer_weights::{Row, Scaling};

use super::STRIP;
use super::codes::{BYTES, Codes, with_codes};
use super::layout::{BLOCK, Kind, Layout, has_nibble_scales};
use crate::simd::{LANES, Words};

/// What undoes the factor that [`Simd::load_e4m3`](crate::simd::Simd::load_e4m3) leaves.
pub(super) const E4M3_FACTOR: f32 = 256.0;

/// Stores `row` as row `index` of a strip that started out as zeros.
pub(super) fn pack_row(layout: &Layout, biased: bool, row: &Row, index: usize, strip: &mut [u8]) {
    // A row may have more padding than a strip, or less.
    let width = layout.format.code().unpacked_bytes();
    let codes = &row.codes[..row.codes.len().min(layout.cols * width)];
    for (chunk, codes) in codes.chunks(layout.chunk_cols * width).enumerate() {
        let (scales, to) = layout.chunk_mut(strip, chunk);
        pack_scales(layout, row, chunk, Fields { bytes: scales, row: index });
        match layout.kind {
            Kind::Integer(packing) => {
                with_codes!(packing, C => pack_integers::<C>(codes, biased, index, to));
            }
            Kind::F32 => pack_floats::<4>(codes, index, to),
            Kind::F16 => pack_floats::<2>(codes, index, to),
            Kind::E4m3 => pack_floats::<1>(codes, index, to),
            Kind::Bf16 => {
                let (pairs, odd) = codes.as_chunks::<4>();
                let to = cast_slice_mut::<_, [[u8; 4]; STRIP]>(to);
                to.iter_mut().zip(pairs).for_each(|(to, pair)| to[index] = *pair);
                if let Some(last) = to.get_mut(pairs.len()) {
                    last[index][..odd.len()].copy_from_slice(odd);
                }
            }
        }
    }
}

fn pack_integers<C: Codes>(codes: &[u8], biased: bool, row: usize, to: &mut [u8]) {
    let flip = if C::LOW == 8 && !biased { 0x80 * BYTES } else { 0 };
    let blocks = cast_slice_mut::<_, Words>(to).chunks_exact_mut(2 * C::VECTORS);
    for (block, codes) in blocks.zip(codes.chunks(BLOCK)) {
        let whole = codes.first_chunk().copied().unwrap_or_else(|| {
            std::array::from_fn::<_, BLOCK, _>(|col| codes.get(col).copied().unwrap_or(0))
        });
        let vectors = &mut block[row / LANES * C::VECTORS..][..C::VECTORS];
        for (vector, word) in vectors.iter_mut().zip(C::pack(bytemuck::cast(whole))) {
            vector[row % LANES] = word ^ flip;
        }
    }
}

fn pack_floats<const BYTES: usize>(codes: &[u8], row: usize, to: &mut [u8]) {
    let pairs = cast_slice_mut::<_, [[[[u8; BYTES]; LANES]; 2]; 2]>(to);
    for (col, code) in codes.as_chunks().0.iter().enumerate() {
        pairs[col / 2][row / LANES][col % 2][row % LANES] = *code;
    }
}

/// Writes one row's entry in each field of a chunk's scales.
struct Fields<'a> {
    bytes: &'a mut [u8],
    row: usize,
}

impl Fields<'_> {
    fn put<T: Pod>(&mut self, value: T) {
        let (field, rest) = std::mem::take(&mut self.bytes).split_at_mut(STRIP * size_of::<T>());
        cast_slice_mut(field)[self.row] = value;
        self.bytes = rest;
    }
}

fn pack_scales(layout: &Layout, row: &Row, chunk: usize, mut fields: Fields<'_>) {
    let cols = crate::table::piece(chunk, layout.chunk_cols, layout.cols);
    let groups = |group: usize| cols.start / group..cols.end.div_ceil(group);
    match layout.format.scaling() {
        Scaling::None => {}
        Scaling::PerRow => fields.put(row.wide_scales[0] * E4M3_FACTOR),
        Scaling::Per128 => fields.put(row.wide_scales[chunk] * E4M3_FACTOR),
        Scaling::E4m3Per16 => {
            // The kernels multiply by twice each level.
            fields.put(row.wide_scales[0] * E4M3_FACTOR / 2.0);
            groups(16).for_each(|group| fields.put(*row.sub_scales.get(group).unwrap_or(&0)));
        }
        Scaling::Grouped { group, minima } => {
            for group in groups(group) {
                fields.put(row.scales[group]);
                if minima {
                    fields.put(row.minima[group]);
                }
            }
        }
        Scaling::Nested { group, minima } => {
            fields.put(row.scales[chunk]);
            if minima {
                fields.put(row.minima[chunk]);
            }
            for group in groups(group) {
                if has_nibble_scales(layout.format) {
                    fields.put(row.sub_scales[group] | row.sub_minima[group] << 4);
                } else {
                    fields.put(row.sub_scales[group]);
                    if minima {
                        fields.put(row.sub_minima[group]);
                    }
                }
            }
        }
    }
}

//! Turns the indices, signs and scales of 16 rows into codes and floats.

use std::marker::PhantomData;

use bytemuck::cast_slice;

use super::CodebookFormat;
use super::shape::BLOCKS;
use super::tables::{SIGN_BIT, Tables};
use crate::matmul::Panel;
use crate::matmul::codes::{BYTES, field};
use crate::matmul::scales::half;
use crate::memory::prefetch_past;
use crate::simd::{LANES, Math, Simd, Words};

/// Most loads go to the table, which hides the stream from the processor, so GEMV prefetches this
/// far ahead.
const AHEAD: isize = 3072;

/// Room for the indices of each of a chunk's blocks at 16 bits, by entry and then by row.
pub(super) type WideIndices = [[Words; 4]; BLOCKS];

/// What one half of a panel's rows has in a chunk.
pub(super) struct HalfChunk<'a, F> {
    tables: &'a Tables,
    /// The chunk's line of scales.
    scales: &'a Words,
    half: usize,
    lines: &'a [Words],
    wide: &'a WideIndices,
    format: PhantomData<F>,
}

impl<'a, F: CodebookFormat> HalfChunk<'a, F> {
    #[inline(always)]
    pub(super) fn new<S: Simd>(
        s: S,
        tables: &'a Tables,
        panel: Panel<'a>,
        number: usize,
        half: usize,
        wide: &'a mut WideIndices,
    ) -> Self {
        let shape = F::SHAPE;
        let chunk: &[Words] = cast_slice(&panel.bytes[number * panel.layout.chunk_bytes..]);
        let blocks = panel.layout.blocks(number);
        let lines = &chunk[1 + half * shape.half_lines(BLOCKS)..][..shape.half_lines(blocks)];
        if shape.high_bits > 0 {
            for (block, wide) in wide[..blocks].iter_mut().enumerate() {
                for (index, to) in wide.as_chunks_mut().0[..shape.low_lines].iter_mut().enumerate()
                {
                    let low = &lines[shape.half_lines(block) + shape.sign_lines + index];
                    let (line, shift) = shape.high(block, index);
                    let high = s.shr(s.load_words(&lines[line]), shift);
                    widen(s, s.load_words(low), high, shape.high_bits, to);
                }
            }
        }
        Self { tables, scales: &chunk[0], half, lines, wide, format: PhantomData }
    }

    /// Prefetches past the lines that come before the blocks.
    #[inline(always)]
    pub(super) fn prefetch(&self) {
        prefetch_past(self.scales, AHEAD);
        prefetch_past(&self.lines[..F::SHAPE.half_lines(0)], AHEAD);
    }

    /// What turns a level times its [sub-scale](HalfBlock::sub_scale) into a weight.
    #[inline(always)]
    pub(super) fn scale<S: Simd>(&self, s: S) -> S::F {
        s.mul(half(s, self.scales, self.half), s.splat(const { 2.0 * F::SHAPE.codebook.unit() }))
    }

    #[inline(always)]
    pub(super) fn block<S: Simd>(&self, s: S, number: usize) -> HalfBlock<'a, S, F> {
        let shape = F::SHAPE;
        let lines = &self.lines[shape.half_lines(number)..][..shape.sign_lines + shape.low_lines];
        let indices =
            if shape.high_bits > 0 { &self.wide[number] } else { &lines[shape.sign_lines..] };
        let (line, shift) = shape.sub_scale(number, 0);
        HalfBlock {
            tables: self.tables,
            lines,
            indices: indices.as_flattened(),
            sub_scales: s.shr(s.load_words(&self.lines[line]), shift),
            nibbles: s.splat_word(0),
            format: PhantomData,
        }
    }
}

/// Joins each byte of `low` with the lowest `bits` of that byte of `high`: the even bytes, and then
/// the odd ones.
#[inline(always)]
fn widen<S: Simd>(s: S, low: S::I, high: S::I, bits: usize, [even, odd]: &mut [Words; 2]) {
    let low_byte = s.splat_word(0x00ff_00ff);
    let high_byte = s.splat_word(0x0100_0100 * ((1 << bits) - 1));
    s.store_words(even, s.or(s.and(low, low_byte), s.and(s.shl(high, 8), high_byte)));
    s.store_words(odd, s.or(s.and(s.shr(low, 8), low_byte), s.and(high, high_byte)));
}

/// What one half of a panel's rows has in a block.
pub(super) struct HalfBlock<'a, S: Simd, F> {
    tables: &'a Tables,
    lines: &'a [Words],
    /// By entry and then by row, at 8 or 16 bits each.
    indices: &'a [u32],
    /// From the lowest nibble up.
    sub_scales: S::I,
    /// The latest entry of each row, with its signs.
    nibbles: S::I,
    format: PhantomData<F>,
}

impl<S: Simd, F: CodebookFormat> HalfBlock<'_, S, F> {
    #[inline(always)]
    pub(super) fn prefetch(&self) {
        prefetch_past(self.lines, AHEAD);
    }

    /// Half of a group's sub-scale.
    #[inline(always)]
    pub(super) fn sub_scale(&self, s: S, group: usize) -> S::F {
        let nibble = s.and(s.shr(self.sub_scales, 4 * group as u32), s.splat_word(15));
        s.add(s.convert(nibble), s.splat(0.5))
    }

    /// A quad's codes. Quads must be asked for in order, since an entry may hold two.
    #[inline(always)]
    pub(super) fn quad(&mut self, s: S, quad: usize) -> S::I {
        let entry_quads = F::SHAPE.entry_quads;
        if quad.is_multiple_of(entry_quads) {
            self.nibbles = self.entry(s, quad / entry_quads);
        }
        let nibbles = match entry_quads {
            1 => self.nibbles,
            _ => field(s, self.nibbles, 4, quad, 0),
        };
        s.look_up(&self.tables.codes, nibbles)
    }

    /// Each row's entry number `entry`, with its signs.
    #[inline(always)]
    fn entry(&self, s: S, entry: usize) -> S::I {
        let shape = F::SHAPE;
        // Gather instructions are slower than this on AMD's processors, and on many of Intel's.
        // Indices are loaded a word at a time, since it is loads that are scarce.
        let bits = if shape.high_bits > 0 { 16 } else { 8 };
        let mut words = [0; LANES];
        let indices = &self.indices[entry * LANES * bits / 32..][..LANES * bits / 32];
        for (row, word) in words.iter_mut().enumerate() {
            let index = indices[row * bits / 32] >> (row * bits % 32) & ((1 << bits) - 1);
            *word = self.tables.entries[index as usize];
        }
        let words = s.load_words(&words);
        if shape.sign_lines == 0 {
            return words;
        }
        let plane = s.load_words(&self.lines[0]);
        let moved = match entry.checked_sub(SIGN_BIT) {
            Some(down) => s.shr(plane, down as u32),
            None => s.shl(plane, (SIGN_BIT - entry) as u32),
        };
        let nibbles = if shape.entry_quads == 2 { 0x11 } else { 0x01 };
        s.or(words, s.and(moved, s.splat_word((BYTES * nibbles) << SIGN_BIT)))
    }
}

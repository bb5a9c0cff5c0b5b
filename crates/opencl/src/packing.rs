//! Repacks matrices into the bands that kernels/opencl/weights.h describes. No code or scale changes.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_slice};
use ninfer_weights::{Code, Matrix, MatrixId, Row, Scaling};

/// Columns that are decoded together.
pub(crate) const CHUNK: usize = 32;
/// Rows that are interleaved. A band has two strips.
pub(crate) const STRIP: usize = 8;

/// `Format` of weights.h.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Format {
    code: u32,
    bits: u32,
    zero: u32,
    scaling: u32,
    group_shift: u32,
    has_minima: u32,
}

impl Format {
    fn new(format: ninfer_weights::Format) -> Self {
        let (code, zero) = match format.code() {
            Code::F32 => (0, 0),
            Code::F16 => (1, 0),
            Code::Bf16 => (2, 0),
            Code::Int { zero, .. } => (3, zero.into()),
            Code::NonLinear4 => (4, 0),
            Code::E2m1 => (5, 0),
            Code::E4m3 => (6, 0),
        };
        let (scaling, group, minima) = match format.scaling() {
            Scaling::None => (0, CHUNK, false),
            Scaling::Grouped { group, minima } => (1, group, minima),
            Scaling::Nested { group, minima } => (2, group, minima),
            Scaling::PerRow => (3, CHUNK, false),
            Scaling::Per128 => (4, 128, false),
            Scaling::E4m3Per16 => (5, 16, false),
        };
        let bits = format.code().bits() as u32;
        Self { code, bits, zero, scaling, group_shift: group.ilog2(), has_minima: minima.into() }
    }

    /// The fields as C initialisers.
    pub(crate) fn initialisers(self) -> String {
        bytemuck::cast::<_, [u32; 6]>(self).map(|field| field.to_string()).join(", ")
    }
}

/// `Shard` of weights.h.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Shard {
    pub(crate) format: Format,
    pub(crate) chunks: u32,
    strip_bytes: u32,
    /// Where each of [`planes`] begins in a strip.
    planes: [u32; 5],
    pub(crate) first_band: u32,
    pub(crate) bands: u32,
}

/// A row's scales: each plane's bytes, and the size of its elements.
fn planes(row: &Row) -> [(&[u8], usize); 5] {
    [
        (cast_slice(&row.scales), 2),
        (cast_slice(&row.minima), 2),
        (&row.sub_scales, 1),
        (&row.sub_minima, 1),
        (cast_slice(&row.wide_scales), 4),
    ]
}

/// Matrices of one format and width, and how their rows fill bands.
pub(crate) struct Packing {
    pub(crate) sources: Vec<Matrix>,
    /// The sources stacked, whose rows fill both strips of a band; or a gate and an up projection,
    /// with a strip each.
    sides: Vec<Matrix>,
    /// Each expert's rows begin a new band.
    experts: usize,
    /// That of the whole matrix.
    layout: Shard,
}

impl Packing {
    /// The rows of `sources`, one after another.
    pub(crate) fn stacked(sources: &[Matrix], experts: usize) -> Self {
        let stack = Matrix::stack(sources).expect("the caller has grouped them by format");
        Self::new(sources, vec![stack], experts)
    }

    pub(crate) fn gated(gate_and_up: &[Matrix], experts: usize) -> Self {
        Self::new(gate_and_up, gate_and_up.to_vec(), experts)
    }

    fn new(sources: &[Matrix], sides: Vec<Matrix>, experts: usize) -> Self {
        let (format, chunks) = (sides[0].format(), sides[0].cols().div_ceil(CHUNK));
        let mut end = chunks * format.code().bits() * 4 * STRIP;
        let planes = planes(&Row::new(format, chunks * CHUNK)).map(|(plane, _)| {
            end += plane.len() * STRIP;
            (end - plane.len() * STRIP) as u32
        });
        let layout = Shard {
            format: Format::new(format),
            chunks: chunks as u32,
            strip_bytes: end.next_multiple_of(64) as u32,
            planes,
            first_band: 0,
            bands: 0,
        };
        Self { sources: sources.to_vec(), sides, experts, layout }
    }

    /// Equal for packings with the same bytes.
    pub(crate) fn key(&self) -> (Vec<MatrixId>, usize, usize) {
        (self.sources.iter().map(Matrix::id).collect(), self.sides.len(), self.experts)
    }

    pub(crate) fn is_quantised(&self) -> bool {
        self.sides[0].format().scaling() != Scaling::None
    }

    /// The outputs of one expert.
    pub(crate) fn outputs(&self) -> usize {
        self.sides[0].rows() / self.experts
    }

    /// The outputs of one band.
    fn band_outputs(&self) -> usize {
        2 * STRIP / self.sides.len()
    }

    pub(crate) fn expert_bands(&self) -> usize {
        self.outputs().div_ceil(self.band_outputs())
    }

    pub(crate) fn bands(&self) -> usize {
        self.experts * self.expert_bands()
    }

    pub(crate) fn band_bytes(&self) -> usize {
        2 * self.layout.strip_bytes as usize
    }

    pub(crate) fn shard(&self, bands: &Range<usize>) -> Shard {
        Shard { first_band: bands.start as u32, bands: bands.len() as u32, ..self.layout }
    }

    /// The rows of each side that a band holds.
    fn rows(&self, band: usize) -> Range<usize> {
        let (expert, band) = (band / self.expert_bands(), band % self.expert_bands());
        let start = expert * self.outputs() + band * self.band_outputs();
        start..(start + self.band_outputs()).min((expert + 1) * self.outputs())
    }

    /// The bytes of some bands. Their rows of the files are then given back.
    pub(crate) fn pack(&self, bands: Range<usize>) -> Vec<u8> {
        let mut bytes = vec![0; bands.len() * self.band_bytes()];
        let mut row = self.sides[0].blank_row();
        let strip_bytes = self.layout.strip_bytes as usize;
        for (band, bytes) in bands.clone().zip(bytes.chunks_exact_mut(self.band_bytes())) {
            for (side, matrix) in self.sides.iter().enumerate() {
                for (place, index) in (side * STRIP..).zip(self.rows(band)) {
                    matrix.read(index, &mut row);
                    self.put(&row, place % STRIP, &mut bytes[place / STRIP * strip_bytes..]);
                }
            }
        }
        let rows = self.rows(bands.start).start..self.rows(bands.end - 1).end;
        self.sides.iter().for_each(|matrix| matrix.release_rows(rows.clone()));
        bytes
    }

    fn put(&self, row: &Row, lane: usize, strip: &mut [u8]) {
        let bits = self.layout.format.bits as usize;
        let chunks = strip.chunks_exact_mut(bits * 4 * STRIP).take(self.layout.chunks as usize);
        for (chunk, codes) in chunks.zip(row.codes.chunks(CHUNK * bits.div_ceil(8))) {
            if bits >= 8 {
                for (index, quad) in codes.chunks(16).enumerate() {
                    chunk[16 * (index * STRIP + lane)..][..quad.len()].copy_from_slice(quad);
                }
            } else {
                put_narrow(codes, bits, lane, chunk);
            }
        }
        for ((plane, size), start) in planes(row).into_iter().zip(self.layout.planes) {
            let strip = &mut strip[start as usize..];
            match size {
                1 => interleave::<1>(plane, lane, strip),
                2 => interleave::<2>(plane, lane, strip),
                _ => interleave::<4>(plane, lane, strip),
            }
        }
    }
}

fn interleave<const SIZE: usize>(plane: &[u8], lane: usize, strip: &mut [u8]) {
    let places = strip.as_chunks_mut::<SIZE>().0.chunks_exact_mut(STRIP);
    places.zip(plane.as_chunks().0).for_each(|(places, element)| places[lane] = *element);
}

fn put_narrow(codes: &[u8], bits: usize, lane: usize, chunk: &mut [u8]) {
    const ONES: u64 = u64::from_le_bytes([1; 8]);
    let whole = <[u8; CHUNK]>::try_from(codes)
        .unwrap_or_else(|_| std::array::from_fn(|col| codes.get(col).copied().unwrap_or(0)));
    let eights: [u64; 4] = bytemuck::cast(whole);
    let words = chunk.as_chunks_mut::<4>().0;
    let low_bits = bits & 4;
    if low_bits > 0 {
        let quad = eights.map(|eight| nibbles(eight & (15 * ONES)).to_le_bytes());
        words[4 * lane..][..4].copy_from_slice(&quad);
    }
    for bit in low_bits..bits {
        let gathered = (0..4).fold(0, |all, word| all | (eights[word] >> bit & ONES) << word);
        words[bit * STRIP + lane] = nibbles(gathered).to_le_bytes();
    }
}

/// Eight bytes below 16 as eight nibbles.
fn nibbles(bytes: u64) -> u32 {
    let pairs = (bytes | bytes >> 4) & 0x00ff_00ff_00ff_00ff;
    let fours = (pairs | pairs >> 8) & 0x0000_ffff_0000_ffff;
    (fours | fours >> 16) as u32
}

#[cfg(test)]
mod tests {
    use ninfer_weights::Format;

    use super::*;

    #[test]
    fn bands_are_hardly_larger_than_the_file() {
        for format in Format::ALL {
            let matrix = Matrix::random(format, 64, 2048, 0, 1.0);
            let packing = Packing::stacked(std::slice::from_ref(&matrix), 1);
            let growth = (packing.bands() * packing.band_bytes()) as f64 / matrix.bytes() as f64;
            // Sub-scales take a byte each here.
            assert!(growth <= if format == Format::Q2K { 1.2 } else { 1.04 }, "{format}: {growth}");
        }
    }
}

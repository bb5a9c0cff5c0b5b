//! Lazy quantisation: each row is encoded when it is read.
//!
//! The encoders use only exactly rounded operations in a fixed order, so every processor gives the
//! same codes.

mod float;
mod integer;

use std::num::NonZero;
use std::ops::Range;
use std::sync::OnceLock;
use std::thread;

use half::bf16;

use crate::{Format, Matrix, Row, RowSource};

impl Format {
    /// The formats that a model can be quantised to.
    pub const TARGETS: [Self; 7] =
        [Self::Q4, Self::Q5, Self::Q6, Self::Q8, Self::Fp8, Self::Nvfp4, Self::Bf16];
}

impl Matrix {
    /// This matrix in `format`: one of [`Format::TARGETS`], `F32`, or the format it has.
    ///
    /// The result holds only codes and scales that a `.ninfer` file can store. Weights that are not
    /// finite, or are too large for the format's scales, make their group NaN: they are never
    /// passed off as numbers.
    pub fn quantize(&self, format: Format) -> Self {
        if format == Format::Fp8 && self.format() == format {
            return self.like(self.rows(), NarrowScales(self.clone()));
        }
        if format == self.format() {
            return self.clone();
        }
        assert!(format == Format::F32 || Format::TARGETS.contains(&format), "no {format} encoder");
        let source = Quantized { source: self.clone(), global_scale: OnceLock::new() };
        Self::new(format, self.rows(), self.cols(), source)
    }
}

struct Quantized {
    source: Matrix,
    /// NVFP4's scale for the whole matrix, found when the first row is read.
    global_scale: OnceLock<f32>,
}

impl RowSource for Quantized {
    fn read(&self, index: usize, row: &mut Row) {
        if row.format == Format::Nvfp4 {
            let find = || float::nvfp4_global_scale(largest_finite(&self.source));
            row.wide_scales[0] = *self.global_scale.get_or_init(find);
        }
        encode_row(&self.source, index, row);
    }

    fn release(&self, rows: Range<usize>) {
        self.source.release_rows(rows);
    }
}

/// Encodes one row of `source` in the format of `row`, and returns its padded values.
pub(crate) fn encode_row(source: &Matrix, index: usize, row: &mut Row) -> Vec<f32> {
    let mut stored = source.blank_row();
    source.read(index, &mut stored);
    let mut values = vec![0.0; row.format.padded(source.cols())];
    stored.decode(&mut values[..source.cols()]);
    encode(&values, row);
    values
}

/// Encodes padded `values`. An NVFP4 row must already have its global scale.
pub(crate) fn encode(values: &[f32], row: &mut Row) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn encode_avx2(values: &[f32], row: &mut Row) {
            encode_portably(values, row);
        }
        // SAFETY: the processor has AVX2.
        return unsafe { encode_avx2(values, row) };
    }
    encode_portably(values, row);
}

#[inline(always)]
fn encode_portably(values: &[f32], row: &mut Row) {
    match row.format {
        Format::F32 => float::encode_plain(values, row, f32::to_le_bytes),
        Format::Bf16 => float::encode_plain(values, row, |x| bf16::from_f32(x).to_le_bytes()),
        Format::Fp8 => float::encode_fp8(values, row),
        Format::Nvfp4 => float::encode_nvfp4(values, row),
        Format::Q8 => integer::encode_q8(values, row),
        _ => integer::encode_narrow(values, row),
    }
}

/// The largest magnitude, or a value that is not finite if there is one.
#[inline(always)]
fn largest(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().fold(0, |most, value| value.abs().to_bits().max(most)))
}

/// How much a search minds the error of `value`, in a group whose extreme is about `most`. Plain
/// least squares clips a group's outliers, and in trained models those matter most.
#[inline(always)]
fn importance(value: f32, most: f32) -> f32 {
    value * value + 0.15 * most * most
}

/// Clamps in the form that compiles to one vector instruction for each bound.
#[inline(always)]
fn clamp(value: f32, low: f32, high: f32) -> f32 {
    let value = if value > low { value } else { low };
    if value < high { value } else { high }
}

/// The largest magnitude in the rows that are finite throughout.
fn largest_finite(matrix: &Matrix) -> f32 {
    let chunk = (1usize << 22).div_ceil(matrix.cols());
    let chunks = matrix.rows().div_ceil(chunk);
    let threads = thread::available_parallelism().map_or(1, NonZero::get).min(chunks);
    let scan = |first: usize| {
        let mut row = matrix.blank_row();
        let mut values = vec![0.0; matrix.cols()];
        let mut most = 0f32;
        for start in (first * chunk..matrix.rows()).step_by(threads * chunk) {
            let rows = start..matrix.rows().min(start + chunk);
            for index in rows.clone() {
                matrix.read(index, &mut row);
                row.decode(&mut values);
                let in_row = largest(&values);
                if in_row.is_finite() {
                    most = most.max(in_row);
                }
            }
            matrix.release_rows(rows);
        }
        most
    };
    // Not rayon: the callers may be its workers, all waiting for this result.
    thread::scope(|scope| {
        let others: Vec<_> = (1..threads).map(|first| scope.spawn(move || scan(first))).collect();
        let others = others.into_iter().map(|other| other.join().expect("reading cannot fail"));
        others.fold(scan(0), f32::max)
    })
}

/// FP8 rows with their scales rounded to BF16.
struct NarrowScales(Matrix);

impl RowSource for NarrowScales {
    fn read(&self, index: usize, row: &mut Row) {
        self.0.read(index, row);
        row.wide_scales[0] = bf16::from_f32(row.wide_scales[0]).to_f32();
    }

    fn release(&self, rows: Range<usize>) {
        self.0.release_rows(rows);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn vector_and_portable_encoders_agree() {
        let values = Matrix::random(Format::Nvfp4, 1, 4096, 1, 0.02).to_values();
        for format in Format::TARGETS {
            let mut fast = Row::new(format, values.len());
            fast.wide_scales.fill(float::nvfp4_global_scale(largest(&values)));
            let mut portable = fast.clone();
            encode(&values, &mut fast);
            encode_portably(&values, &mut portable);
            assert_eq!(fast, portable, "{format}");
        }
    }
}

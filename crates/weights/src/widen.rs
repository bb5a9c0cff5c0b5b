//! Widening: a matrix in a format that a back end has no kernels for, as one in a format that it has.

use std::ops::Range;

use half::f16;

use crate::{Code, Format, Matrix, Row, RowSource, Scaling};

impl Format {
    /// The format that stands in for this one where only some formats have kernels: itself, or else
    /// the smallest that holds its values exactly, or else `Q8`, which every back end has.
    pub fn widened(self, has_kernels: impl Fn(Self) -> bool) -> Self {
        if has_kernels(self) {
            return self;
        }
        let exact = Self::ALL.into_iter().filter(|&wide| has_kernels(wide) && wide.holds(self));
        exact.min_by_key(|wide| wide.row_bytes(Scaling::NESTED_BLOCK)).unwrap_or(Self::Q8)
    }

    /// Whether each of `narrow`'s codes and scales can be copied into this format.
    fn holds(self, narrow: Self) -> bool {
        let levels = |format: Self| match format.code() {
            Code::Sign => Some(-1..=1),
            Code::Int { bits, zero } => Some(-i32::from(zero)..=(1 << bits) - 1 - i32::from(zero)),
            _ => None,
        };
        let holds_levels = self.code() != Code::Sign
            && levels(self).zip(levels(narrow)).is_some_and(|(wide, narrow)| {
                wide.contains(narrow.start()) && wide.contains(narrow.end())
            });
        match (self.scaling(), narrow.scaling()) {
            (
                Scaling::Grouped { group, minima },
                Scaling::Grouped { group: coarse, minima: needed },
            ) => holds_levels && coarse.is_multiple_of(group) && minima == needed,
            _ => false,
        }
    }
}

impl Matrix {
    /// This matrix in its format's [`widened`](Format::widened) form. Where that is not exact, each
    /// weight moves by less than 1% of the largest of the 32 around it.
    pub fn widened(&self, has_kernels: impl Fn(Format) -> bool) -> Self {
        let wide = self.format().widened(has_kernels);
        if wide == self.format() {
            self.clone()
        } else if wide.holds(self.format()) {
            Self::new(wide, self.rows(), self.cols(), Copied(self.clone()))
        } else {
            Self::new(wide, self.rows(), self.cols(), Requantised(self.clone()))
        }
    }
}

/// The rows of a matrix in `Q8`. A narrow format has so few levels that their rounding errors do not
/// average out, and would make the whole matrix too large or too small. So each scale is fitted to
/// its codes.
struct Requantised(Matrix);

impl RowSource for Requantised {
    fn read(&self, index: usize, row: &mut Row) {
        let values = crate::quantize::encode_row(&self.0, index, row);
        let group = row.format.scaling().block();
        let groups = values.chunks(group).zip(row.codes.chunks(group));
        for (scale, (values, codes)) in row.scales.iter_mut().zip(groups) {
            let levels = codes.iter().map(|&code| Format::Q8.code().level(&[code]));
            let squares: f32 = levels.clone().map(|level| level * level).sum();
            if squares > 0.0 {
                let products: f32 = levels.zip(values).map(|(level, value)| level * value).sum();
                *scale = f16::from_f32(products / squares);
            }
        }
    }

    fn release(&self, rows: Range<usize>) {
        self.0.release_rows(rows);
    }
}

/// The rows of a matrix, in a format that [holds](Format::holds) them.
struct Copied(Matrix);

impl RowSource for Copied {
    fn read(&self, index: usize, row: &mut Row) {
        let mut narrow = self.0.blank_row();
        self.0.read(index, &mut narrow);
        let Code::Int { zero, .. } = row.format.code() else {
            unreachable!("only integer codes hold others")
        };
        // A wide code is `factor * code + shift`.
        let (factor, shift) = match narrow.format.code() {
            Code::Int { zero: narrow_zero, .. } => (1, zero - narrow_zero),
            _ => (2, zero - 1),
        };
        for (code, narrow) in row.codes.iter_mut().zip(&narrow.codes) {
            *code = factor * narrow + shift;
        }
        let share = narrow.format.scaling().block() / row.format.scaling().block();
        for (wide, narrow) in [(&mut row.scales, &narrow.scales), (&mut row.minima, &narrow.minima)]
        {
            for (groups, &value) in wide.chunks_mut(share).zip(narrow) {
                groups.fill(value);
            }
        }
    }

    fn release(&self, rows: Range<usize>) {
        self.0.release_rows(rows);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_integers_are_copied_into_the_smallest_format_that_has_kernels() {
        use Format::{Q1_0, Q2_0, Q4, Q4_1, Q4Z, Q8, Tq1_0, Tq2_0};
        let cases = [
            (Q1_0, &[Q2_0, Q4, Q8][..], Q2_0),
            (Q1_0, &[Q4, Q4_1, Q8], Q4),
            (Tq1_0, &[Q2_0, Q4, Q8], Q2_0),
            (Tq2_0, &[Q8], Q8),
            (Q4Z, &[Q4, Q4_1, Q8], Q4_1),
        ];
        for (format, kernels, expected) in cases {
            let matrix = Matrix::random(format, 3, 331, 1, 0.02);
            let wide = matrix.widened(|format| kernels.contains(&format));
            assert_eq!(wide.format(), expected);
            assert_eq!(wide.to_values(), matrix.to_values(), "{format}");
        }
    }

    #[test]
    fn any_format_becomes_q8_within_a_step_and_keeps_its_size() {
        for format in Format::ALL {
            let matrix = Matrix::random(format, 16, 512, 1, 0.02);
            let wide = matrix.widened(|format| format == Format::Q8);
            assert_eq!(wide.format(), Format::Q8);
            let dot = |other: &Matrix| -> f64 {
                let pairs = matrix.to_values().into_iter().zip(other.to_values());
                pairs.map(|(a, b)| f64::from(a * b)).sum()
            };
            let gain = dot(&wide) / dot(&matrix);
            assert!((gain - 1.0).abs() < 2e-4, "{format}: {gain}");
            for (before, after) in matrix.to_values().chunks(32).zip(wide.to_values().chunks(32)) {
                let largest = before.iter().fold(0f32, |most, value| most.max(value.abs()));
                for (before, after) in before.iter().zip(after) {
                    assert!((before - after).abs() <= largest / 127.0 + 4e-6, "{format}");
                }
            }
        }
    }

    #[test]
    fn a_matrix_that_has_kernels_is_left_alone() {
        let matrix = Matrix::random(Format::Iq3S, 1, 256, 1, 1.0);
        assert_eq!(matrix.widened(|_| true).id(), matrix.id());
    }
}

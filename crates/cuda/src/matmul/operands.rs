//! Which Linears the FP8 and FP4 tensor cores may take, and in what form their inputs go there.

use ninfer_program::{Linear, Rows};
use ninfer_weights::{Format, Matrix};

use super::layout::{DeviceMatrix, TILE_COLS, TileLayout};
use crate::features::KernelFeature;

/// The type of both factors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operands {
    /// Inputs are rounded to E4M3.
    Fp8,
    /// Inputs are sums of this many NVFP4 terms. Two are 8 bits, and three lose less than bf16.
    Fp4 { terms: u32 },
}

const FP8: &[Format] = &[Format::Fp8, Format::Fp8Block];
const FP4: &[Format] = &[Format::Nvfp4];

impl Operands {
    /// What some of the op's matrices could be multiplied as. Any others keep to bf16.
    pub(crate) fn of(op: &Linear, rows: Rows) -> Option<Self> {
        // An output head gains too little to give up any precision.
        let is_head = rows == Rows::Logits;
        // Whether all matrices in these formats allow narrow inputs; `None` if there is no such one.
        let narrow = |formats: &[Format]| {
            let own = op.matrices.iter().filter(|matrix| formats.contains(&matrix.format()));
            own.map(Matrix::allows_narrow_inputs).reduce(|a, b| a && b).map(|all| all && !is_head)
        };
        match (narrow(FP4), narrow(FP8)) {
            (Some(narrow), _) => Some(Self::Fp4 { terms: if narrow { 2 } else { 3 } }),
            (None, Some(true)) => Some(Self::Fp8),
            (None, _) => None,
        }
    }

    pub(crate) fn feature(self) -> KernelFeature {
        if self == Self::Fp8 { KernelFeature::Fp8Linear } else { KernelFeature::Fp4Linear }
    }

    pub(super) fn takes(self, matrix: &DeviceMatrix) -> bool {
        let formats = if self == Self::Fp8 { FP8 } else { FP4 };
        formats.iter().any(|&format| TileLayout::of(format).number() == matrix.layout)
    }

    /// The codes and scales of one token for one tile.
    pub(super) fn input_bytes(self) -> usize {
        match self {
            Self::Fp8 => TILE_COLS + 4,
            Self::Fp4 { terms } => terms as usize * (TILE_COLS / 2 + TILE_COLS / 16),
        }
    }
}

#[cfg(test)]
mod tests {
    use ninfer_program::{Builder, Epilogue};

    use super::*;

    fn operands(matrices: &[(Format, bool)], rows: Rows) -> Option<Operands> {
        let buffer = Builder::default().buffer(rows, 64);
        let matrix =
            |&(format, narrow)| Matrix::random(format, 8, 64, 0, 1.0).with_narrow_inputs(narrow);
        let op = Linear {
            input: buffer,
            norm: None,
            matrices: matrices.iter().map(matrix).collect(),
            bias: None,
            epilogue: Epilogue::Store,
            output: buffer,
        };
        Operands::of(&op, rows)
    }

    #[test]
    fn inputs_are_narrowed_only_where_every_matrix_that_gets_them_allows_it() {
        use Format::{Bf16, Fp8, Fp8Block, Nvfp4, Q4};
        let of = |matrices: &[_]| operands(matrices, Rows::Tokens);
        assert_eq!(of(&[(Nvfp4, true), (Bf16, false)]), Some(Operands::Fp4 { terms: 2 }));
        assert_eq!(of(&[(Nvfp4, true), (Nvfp4, false)]), Some(Operands::Fp4 { terms: 3 }));
        assert_eq!(of(&[(Bf16, false), (Fp8Block, true)]), Some(Operands::Fp8));
        assert_eq!(of(&[(Fp8, true), (Fp8Block, false)]), None);
        assert_eq!(of(&[(Q4, true)]), None);
        assert_eq!(operands(&[(Fp8, true)], Rows::Logits), None);
    }
}

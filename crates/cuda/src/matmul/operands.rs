//! Which Linears the INT8, FP8 and FP4 tensor cores may take, and in what form their inputs go there.

use ninfer_program::{Linear, Rows};
use ninfer_weights::{Format, Matrix, Scaling};

use super::gemm_tiling::QuantisedShapes;
use super::layout::{DeviceMatrix, TILE_COLS, TileLayout};
use crate::card::Card;
use crate::features::KernelFeature;

/// The type of both factors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operands {
    /// Inputs and weights are rotated, and rounded to INT8.
    Int8,
    /// Inputs are rounded to E4M3.
    Fp8,
    /// Inputs are sums of this many NVFP4 terms. Two are 8 bits, and three lose less than bf16.
    Fp4 { terms: u32 },
}

const FP8: &[Format] = &[Format::Fp8, Format::Fp8Block];
const FP4: &[Format] = &[Format::Nvfp4];
/// With fewer rows or columns, an op's time goes to its inputs and outputs, and INT8 saves none.
pub(crate) const MIN_INT8_SIZE: usize = 512;

/// Whether its weights may be rounded to INT8. Those of 16 and 32 bits never are.
pub(crate) fn is_quantised(format: Format) -> bool {
    format.scaling() != Scaling::None
}

impl Operands {
    /// What the card multiplies some of the op's matrices as, in a step of up to `tokens`. Any others
    /// keep to bf16.
    pub(crate) fn of(op: &Linear, rows: Rows, card: &Card, tokens: usize) -> Option<Self> {
        // An output head gains too little to give up any precision.
        let is_head = rows == Rows::Logits;
        // Whether all matrices in these formats allow narrow inputs; `None` if there is no such one.
        let narrow = |formats: &[Format]| {
            let own = op.matrices.iter().filter(|matrix| formats.contains(&matrix.format()));
            own.map(Matrix::allows_narrow_inputs).reduce(|a, b| a && b).map(|all| all && !is_head)
        };
        let quantised = op.matrices.iter().filter(|matrix| is_quantised(matrix.format()));
        let size = quantised.map(Matrix::rows).sum::<usize>().min(op.matrices[0].cols());
        let best_first = [
            narrow(FP4).map(|narrow| Self::Fp4 { terms: if narrow { 2 } else { 3 } }),
            (narrow(FP8) == Some(true)).then_some(Self::Fp8),
            (size >= MIN_INT8_SIZE && !is_head).then_some(Self::Int8),
        ];
        best_first.into_iter().flatten().find(|&operands| {
            card.features.has(operands.feature())
                && tokens >= QuantisedShapes::of(operands, card)[0].min_tokens as usize
        })
    }

    pub(crate) fn feature(self) -> KernelFeature {
        match self {
            Self::Int8 => KernelFeature::Int8Linear,
            Self::Fp8 => KernelFeature::Fp8Linear,
            Self::Fp4 { .. } => KernelFeature::Fp4Linear,
        }
    }

    pub(super) fn takes(self, matrix: &DeviceMatrix) -> bool {
        let format = TileLayout::numbered(matrix.layout).format();
        match self {
            Self::Int8 => is_quantised(format),
            Self::Fp8 => FP8.contains(&format),
            Self::Fp4 { .. } => FP4.contains(&format),
        }
    }

    /// The codes and scales of one token for one tile.
    pub(super) fn input_bytes(self) -> usize {
        match self {
            Self::Int8 | Self::Fp8 => TILE_COLS + 4,
            Self::Fp4 { terms } => terms as usize * (TILE_COLS / 2 + TILE_COLS / 16),
        }
    }
}

#[cfg(test)]
mod tests {
    use ninfer_program::{Builder, Epilogue};

    use super::*;
    use crate::NarrowInputs;
    use crate::features::KernelFeatures;

    /// An op of square matrices, and the card and step that it meets.
    #[derive(Clone, Copy)]
    struct Setting {
        sm: &'static str,
        narrow_inputs: NarrowInputs,
        rows: Rows,
        size: usize,
        tokens: usize,
    }

    const USUAL: Setting = Setting {
        sm: "120a",
        narrow_inputs: NarrowInputs::Auto,
        rows: Rows::Tokens,
        size: 512,
        tokens: 2048,
    };

    impl Setting {
        fn operands(self, matrices: &[(Format, bool)]) -> Option<Operands> {
            let Self { rows, size, .. } = self;
            let buffer = Builder::default().buffer(rows, size);
            let matrix = |&(format, narrow)| {
                Matrix::random(format, size, size, 0, 1.0).with_narrow_inputs(narrow)
            };
            let op = Linear {
                input: buffer,
                norm: None,
                matrices: matrices.iter().map(matrix).collect(),
                bias: None,
                epilogue: Epilogue::Store,
                output: buffer,
            };
            let mut card = Card::portable(self.sm, 80, 99 << 10);
            card.features = KernelFeatures::built_with(card.capabilities).under(self.narrow_inputs);
            Operands::of(&op, rows, &card, self.tokens)
        }
    }

    #[test]
    fn small_floats_are_inputs_only_where_every_matrix_that_gets_them_allows_it() {
        use Format::{Bf16, Fp8, Fp8Block, Nvfp4};
        let setting = Setting { narrow_inputs: NarrowInputs::Fp8, size: 64, ..USUAL };
        let of = |matrices: &[_]| setting.operands(matrices);
        assert_eq!(of(&[(Nvfp4, true), (Bf16, false)]), Some(Operands::Fp4 { terms: 2 }));
        assert_eq!(of(&[(Nvfp4, true), (Nvfp4, false)]), Some(Operands::Fp4 { terms: 3 }));
        assert_eq!(of(&[(Bf16, false), (Fp8Block, true)]), Some(Operands::Fp8));
        assert_eq!(of(&[(Fp8, true), (Fp8Block, false)]), None);
        assert_eq!(Setting { rows: Rows::Logits, ..setting }.operands(&[(Fp8, true)]), None);
    }

    #[test]
    fn by_default_every_quantised_format_takes_int8_and_no_float_format_does() {
        for format in Format::ALL {
            let is_float = [Format::Bf16, Format::F16, Format::F32].contains(&format);
            let operands = Setting { sm: "89", ..USUAL }.operands(&[(format, true)]);
            assert_eq!(operands, (!is_float).then_some(Operands::Int8), "{format}");
            let off = Setting { narrow_inputs: NarrowInputs::Off, ..USUAL };
            assert_eq!(off.operands(&[(format, true)]), None, "{format}");
        }
    }

    #[test]
    fn heads_small_matrices_and_short_steps_keep_to_bf16() {
        for setting in [
            Setting { rows: Rows::Logits, ..USUAL },
            Setting { size: 256, ..USUAL },
            Setting { tokens: 32, ..USUAL },
            Setting { sm: "90a", tokens: 384, ..USUAL },
        ] {
            assert_eq!(setting.operands(&[(Format::Q4K, true)]), None);
        }
    }
}

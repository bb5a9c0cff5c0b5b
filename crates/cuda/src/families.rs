//! The families of kernels that only some packages have. The portable kernels can stand in for each.

use std::fmt;

use ninfer_program::{KvDtype, Op, Program};

use crate::Kernels;
use crate::matmul::Operands;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Family {
    Fp8Linear,
    Fp4Linear,
    Fp4Attention,
}

impl Family {
    pub(crate) const ALL: [Self; 3] = [Self::Fp8Linear, Self::Fp4Linear, Self::Fp4Attention];

    /// One of its translation units.
    fn unit(self) -> &'static str {
        match self {
            Self::Fp8Linear => "linear_fp8_128",
            Self::Fp4Linear => "linear_fp4_128",
            Self::Fp4Attention => "attention-prefill-fp4",
        }
    }

    /// Whether a step of `program` might run it.
    pub(crate) fn serves(self, program: &Program, kv: KvDtype) -> bool {
        program.ops().iter().any(|op| match op {
            Op::Linear(op) => Operands::of(op, program.shape(op.input).rows)
                .is_some_and(|operands| operands.family() == self),
            Op::Attention(_) => self == Self::Fp4Attention && kv == KvDtype::Nvfp4,
            _ => false,
        })
    }
}

impl fmt::Display for Family {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Fp8Linear => "FP8 Linear",
            Self::Fp4Linear => "FP4 Linear",
            Self::Fp4Attention => "FP4 attention",
        })
    }
}

/// A set of families.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Families([bool; Family::ALL.len()]);

impl Families {
    /// Those that were compiled, which kernels/manifest.toml decides.
    pub(crate) fn among(kernels: &Kernels) -> Self {
        let compiled = |unit| kernels.modules().iter().any(|module| module.0 == unit);
        Self(Family::ALL.map(|family| compiled(family.unit())))
    }

    pub(crate) fn has(self, family: Family) -> bool {
        self.0[family as usize]
    }

    pub(crate) fn without(mut self, family: Family) -> Self {
        self.0[family as usize] = false;
        self
    }
}

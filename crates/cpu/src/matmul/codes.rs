//! How integer codes are packed, and unpacked in registers.
//!
//! A *step* is four columns of 16 rows: one vector with a byte for each code. A block's eight steps
//! are stored as a plane of low bits and perhaps one of high bits. A plane of `n` bits is `n`
//! vectors, and its steps fill each byte from the bottom.

use ninfer_weights::{Code, IQ4_LEVELS};

use crate::simd::{Math, Simd, Words};

/// Steps in a block.
pub(super) const STEPS: usize = 8;
/// A one in each byte.
pub(super) const BYTES: u32 = 0x0101_0101;
/// What [`E2M1_CODES`] adds to twice a level, to make it unsigned.
pub(super) const E2M1_ZERO: u8 = 12;
const E2M1_CODES: [u8; 16] = [12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0];

/// Names a type that implements [`Codes`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Packing {
    Two,
    Three,
    Four,
    Five,
    Six,
    Eight,
    NonLinear,
    E2m1,
}

impl Packing {
    pub(super) fn of(code: Code) -> Self {
        match (code, code.bits()) {
            (Code::NonLinear4, _) => Self::NonLinear,
            (Code::E2m1, _) => Self::E2m1,
            (_, 2) => Self::Two,
            (_, 3) => Self::Three,
            (_, 4) => Self::Four,
            (_, 5) => Self::Five,
            (_, 6) => Self::Six,
            _ => Self::Eight,
        }
    }
}

/// Evaluates `$body` with `$codes` naming the packing's type.
macro_rules! with_codes {
    ($packing:expr, $codes:ident => $body:expr) => {
        with_codes!(@ $packing, $codes, $body, Two Three Four Five Six Eight NonLinear E2m1)
    };
    (@ $packing:expr, $codes:ident, $body:expr, $($name:ident)*) => {
        match $packing {
            $($crate::matmul::codes::Packing::$name => {
                type $codes = $crate::matmul::codes::$name;
                $body
            })*
        }
    };
}
pub(super) use with_codes;

pub(super) trait Codes {
    /// Bits in the low plane.
    const LOW: usize;
    /// Bits in the high plane.
    const HIGH: usize;
    /// Vectors in one block of 16 rows.
    const VECTORS: usize = Self::LOW + Self::HIGH;
    /// Steps under one scale.
    const GROUP: usize;
    /// Steps that [`Simd::dot_codes`] can sum in one run, or 0 for levels that fill a byte.
    const RUN: usize;
    /// The same codes at a byte each.
    type Unpacked: Codes;

    /// Turns what the planes hold into what is multiplied.
    #[inline(always)]
    fn translate<S: Simd>(_s: S, codes: S::I) -> S::I {
        codes
    }

    /// One step of a block.
    #[inline(always)]
    fn step<S: Simd>(s: S, block: &[Words], step: usize) -> S::I {
        if Self::LOW == 8 {
            return s.load_words(&block[step]);
        }
        let mut codes = field(s, block, Self::LOW, step, 0);
        if Self::HIGH > 0 {
            codes = s.or(codes, field(s, &block[Self::LOW..], Self::HIGH, step, Self::LOW));
        }
        Self::translate(s, codes)
    }

    /// One row's word of each vector of a block.
    #[inline(always)]
    fn pack(steps: [u32; STEPS]) -> [u32; STEPS] {
        let mut words = [0; STEPS];
        for (first, bits) in [(0, Self::LOW), (Self::LOW, Self::HIGH)] {
            for (step, codes) in steps.into_iter().enumerate().filter(|_| bits > 0) {
                let field = codes >> first & (BYTES * ((1 << bits) - 1));
                words[first + step * bits / 8] |= field << (step * bits % 8);
            }
        }
        words
    }
}

/// A step's bits of one plane, moved to start at bit `to` of each byte.
#[inline(always)]
fn field<S: Simd>(s: S, plane: &[Words], bits: usize, step: usize, to: usize) -> S::I {
    let (words, from) = (s.load_words(&plane[step * bits / 8]), step * bits % 8);
    let moved = if from >= to {
        s.shr(words, (from - to) as u32)
    } else {
        s.shl(words, (to - from) as u32)
    };
    s.and(moved, s.splat_word((BYTES * ((1 << bits) - 1)) << to))
}

/// Codes in planes of `LOW` and `HIGH` bits.
pub(super) struct Planes<const LOW: usize, const HIGH: usize, const GROUP: usize, const RUN: usize>;

impl<const LOW: usize, const HIGH: usize, const GROUP: usize, const RUN: usize> Codes
    for Planes<LOW, HIGH, GROUP, RUN>
{
    const LOW: usize = LOW;
    const HIGH: usize = HIGH;
    const GROUP: usize = GROUP;
    const RUN: usize = RUN;
    type Unpacked = Planes<8, 0, GROUP, RUN>;
}

pub(super) type Two = Planes<2, 0, 4, 4>;
pub(super) type Three = Planes<2, 1, 4, 4>;
pub(super) type Four = Planes<4, 0, 8, 8>;
pub(super) type Five = Planes<4, 1, 8, 4>;
pub(super) type Six = Planes<4, 2, 4, 2>;
pub(super) type Eight = Planes<8, 0, 8, 0>;

pub(super) struct NonLinear;

impl Codes for NonLinear {
    const LOW: usize = 4;
    const HIGH: usize = 0;
    const GROUP: usize = 8;
    const RUN: usize = 0;
    type Unpacked = Eight;

    #[inline(always)]
    fn translate<S: Simd>(s: S, codes: S::I) -> S::I {
        s.look_up(const { &byte_levels(S::BIASED_BYTES) }, codes)
    }
}

const fn byte_levels(biased: bool) -> [u8; 16] {
    let (mut bytes, mut index) = ([0; 16], 0);
    while index < 16 {
        bytes[index] = IQ4_LEVELS[index] as u8 ^ if biased { 0x80 } else { 0 };
        index += 1;
    }
    bytes
}

pub(super) struct E2m1;

impl Codes for E2m1 {
    const LOW: usize = 4;
    const HIGH: usize = 0;
    const GROUP: usize = 4;
    const RUN: usize = 4;
    type Unpacked = Planes<8, 0, 4, 4>;

    #[inline(always)]
    fn translate<S: Simd>(s: S, codes: S::I) -> S::I {
        s.look_up(&E2M1_CODES, codes)
    }
}

/// Repeats `$body` for each step, so that its shifts and branches are settled when it is compiled.
macro_rules! for_steps {
    (|$step:ident| $body:block) => {
        for_steps!(@ $step, $body, 0 1 2 3 4 5 6 7)
    };
    (@ $step:ident, $body:block, $($index:literal)*) => {
        $({
            let $step: usize = $index;
            $body
        })*
    };
}
pub(super) use for_steps;

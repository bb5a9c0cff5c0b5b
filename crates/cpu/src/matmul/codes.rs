//! How integer codes are packed, and unpacked in registers.
//!
//! A *step* is four columns of 16 rows: one vector with a byte for each code. A block's eight steps
//! are stored as a plane of low bits and perhaps one of high bits. A plane of `n` bits is `n`
//! vectors, and its steps fill each byte from the bottom. All of a block's vectors lie in the order
//! that a tile first needs them, since processors fetch ahead best for rising addresses.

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

    /// Where a step's vectors of low and of high bits come among those of 16 rows.
    #[inline(always)]
    fn slots(step: usize) -> [usize; 2] {
        let (low, high) = (step * Self::LOW / 8, step * Self::HIGH / 8);
        match Self::LOW.checked_div(Self::HIGH) {
            Some(lows) => [low + high + 1, high * (lows + 1)],
            None => [low, 0],
        }
    }

    /// The next step of a tile's part of a block. `planes` carries vectors from step to step.
    #[inline(always)]
    fn step<S: Simd>(s: S, part: &[Words], step: usize, planes: &mut [[S::I; 2]; 2]) -> [S::I; 2] {
        let [low, high] = planes;
        if Self::HIGH > 0 && (step * Self::HIGH).is_multiple_of(8) {
            fetch(s, part, Self::slots(step)[1], high);
        }
        if (step * Self::LOW).is_multiple_of(8) {
            fetch(s, part, Self::slots(step)[0], low);
        }
        let mut codes = *low;
        if Self::LOW < 8 {
            for v in 0..S::TILE_VECTORS {
                codes[v] = field(s, low[v], Self::LOW, step, 0);
                if Self::HIGH > 0 {
                    codes[v] = s.or(codes[v], field(s, high[v], Self::HIGH, step, Self::LOW));
                }
                codes[v] = Self::translate(s, codes[v]);
            }
        }
        codes
    }

    /// One row's word in each slot of a block.
    #[inline(always)]
    fn pack(steps: [u32; STEPS]) -> [u32; STEPS] {
        let mut words = [0; STEPS];
        for (step, codes) in steps.into_iter().enumerate() {
            let planes = [(0, Self::LOW), (Self::LOW, Self::HIGH)];
            for (slot, (first, bits)) in Self::slots(step).into_iter().zip(planes) {
                words[slot] |= (codes >> first & (BYTES * ((1 << bits) - 1))) << (step * bits % 8);
            }
        }
        words
    }
}

/// The vector of a block that holds `slot` of `slots` for one `half` of a strip's rows, when tiles
/// take `tile_vectors` halves at once.
#[inline(always)]
pub(super) fn place(tile_vectors: usize, slots: usize, half: usize, slot: usize) -> usize {
    if tile_vectors == 2 { 2 * slot + half } else { half * slots + slot }
}

#[inline(always)]
fn fetch<S: Simd>(s: S, part: &[Words], slot: usize, to: &mut [S::I; 2]) {
    for v in 0..S::TILE_VECTORS {
        to[v] = s.pin(s.load_words(&part[slot * S::TILE_VECTORS + v]));
    }
}

/// A step's bits of one plane, moved to start at bit `to` of each byte.
#[inline(always)]
fn field<S: Simd>(s: S, plane: S::I, bits: usize, step: usize, to: usize) -> S::I {
    let moved = match (step * bits % 8).checked_sub(to) {
        Some(down) => s.shr(plane, down as u32),
        None => s.shl(plane, (to - step * bits % 8) as u32),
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
    ($simd:ty, |$step:ident| $body:block) => {
        if const { <$simd>::UNROLLED } {
            for_steps!(@ $step, $body, 0 1 2 3 4 5 6 7);
        } else {
            for $step in 0..std::hint::black_box(STEPS).min(STEPS) $body
        }
    };
    (@ $step:ident, $body:block, $($index:literal)*) => {
        $({
            let $step: usize = $index;
            $body
        })*
    };
}
pub(super) use for_steps;

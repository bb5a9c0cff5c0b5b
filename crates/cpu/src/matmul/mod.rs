//! Matrix products from packed weights.
//!
//! A matrix is cut into *strips* of 32 rows, which lie across the lanes of two vectors. An input
//! value is broadcast to all lanes, so no product ends in a horizontal sum, and one layout serves
//! one input row and many. A strip is a run of *chunks* of columns, with the scales among the
//! codes, so a thread reads one rising stream.

mod blocks;
mod codes;
pub(crate) mod float;
mod input;
mod integer;
mod layout;
mod pack;
mod scales;
mod store;

pub(crate) use input::Input;
use layout::{Kind, Layout};
pub(crate) use store::{Store, Weights};

use crate::memory::Scratch;
use crate::simd::{LANES, Lanes, Simd};

/// Matrix rows in a strip.
pub(crate) const STRIP: usize = 2 * LANES;
/// The most input rows in one call of [`Strip::multiply`]: their sums stay in the nearest cache.
pub(crate) const MOST_ROWS: usize = 144;

/// One input row's products with a strip.
pub(crate) type Sums = [Lanes; 2];

/// 32 rows of a packed matrix.
#[derive(Clone, Copy)]
pub(crate) struct Strip<'a> {
    layout: &'a Layout,
    bytes: &'a [u8],
}

impl Strip<'_> {
    /// Sets `sums` to the products with the listed rows of `input`.
    pub(crate) fn multiply<S: Simd>(
        self,
        s: S,
        input: &Input<'_>,
        rows: &[u32],
        sums: &mut [Sums],
        scratch: Scratch<'_>,
    ) {
        let sums = &mut sums[..rows.len()];
        sums.fill([[0.0; LANES]; 2]);
        match self.layout.kind {
            Kind::Integer(_) => integer::multiply(s, self, input, rows, sums, scratch),
            _ => float::multiply(s, self, input, rows, sums, scratch),
        }
    }

    /// Decodes one of the strip's rows.
    pub(crate) fn decode<S: Simd>(self, s: S, row: usize, out: &mut [f32], scratch: Scratch<'_>) {
        match self.layout.kind {
            Kind::Integer(_) => integer::decode(s, self, row, out, scratch),
            _ => float::decode(self, row, out),
        }
    }
}

/// Covers `$count` input rows with tiles of at most `$most`. `$body` sees each tile's first row,
/// and its height as a constant.
macro_rules! for_tiles {
    ($count:expr, $most:expr, |$first:ident, $height:ident| $body:expr) => {{
        let mut $first = 0;
        while $first < $count {
            let left = $count - $first;
            $first += for_tiles!(@pick left, $most, $height, $body, 6 4 3 2);
        }
    }};
    (@pick $left:ident, $most:expr, $height:ident, $body:expr, $size:literal $($smaller:literal)*) => {
        // A small last tile would leave the processor waiting on its own sums.
        if const { $most >= $size } && ($left == $size || $left > $size + $size / 3) {
            const $height: usize = $size;
            $body;
            $size
        } else {
            for_tiles!(@pick $left, $most, $height, $body, $($smaller)*)
        }
    };
    (@pick $left:ident, $most:expr, $height:ident, $body:expr,) => {{
        const $height: usize = 1;
        $body;
        1
    }};
}
use for_tiles;

//! GEMM and GEMV over packed weights.
//!
//! A matrix is packed into *panels* of 32 rows, as in BLIS. A panel's rows lie across the lanes of
//! two vectors and an input value is broadcast to all lanes, so no product ends in a horizontal sum,
//! and one layout serves GEMV and GEMM. A panel is a run of *chunks* of columns, with the scales
//! among the codes, so a thread reads its bytes in rising order. A *tile* is the few input rows whose
//! sums with a panel stay in registers.

mod blocks;
mod codebook;
mod codes;
pub(crate) mod float;
mod input;
mod integer;
mod layout;
mod pack;
mod scales;
mod staged;
mod store;
mod tile;

pub(crate) use input::PackedInput;
use layout::CodeKind;
pub(crate) use layout::{PanelLayout, has_kernels};
pub(crate) use pack::{IsaLayout, pack_row};
pub(crate) use store::{PackedMatrix, WeightStore};

use crate::memory::Scratch;
use crate::simd::{LANES, Lanes, Simd};

/// Matrix rows in a panel.
pub(crate) const PANEL_ROWS: usize = 2 * LANES;
const _: () = assert!(PANEL_ROWS == ninfer_program::PANEL_ROWS);
/// The most input rows in one call of [`Panel::multiply`]: their sums stay in the L1 cache.
pub(crate) const MOST_ROWS: usize = 144;

/// One input row's products with a panel.
pub(crate) type PanelSums = [Lanes; 2];

/// 32 rows of a packed matrix.
#[derive(Clone, Copy)]
pub(crate) struct Panel<'a> {
    layout: &'a PanelLayout,
    bytes: &'a [u8],
}

impl Panel<'_> {
    /// Sets `sums` to the products with the listed rows of `input`.
    pub(crate) fn multiply<S: Simd>(
        self,
        s: S,
        input: &PackedInput<'_>,
        rows: &[u32],
        sums: &mut [PanelSums],
        scratch: Scratch<'_>,
    ) {
        let sums = &mut sums[..rows.len()];
        sums.fill([[0.0; LANES]; 2]);
        match self.layout.kind {
            CodeKind::Integer(_) => integer::multiply(s, self, input, rows, sums, scratch),
            CodeKind::Codebook => codebook::multiply(s, self, input, rows, sums, scratch),
            _ => float::multiply(s, self, input, rows, sums, scratch),
        }
    }

    /// Decodes one of the panel's rows.
    pub(crate) fn decode<S: Simd>(self, s: S, row: usize, out: &mut [f32], scratch: Scratch<'_>) {
        match self.layout.kind {
            CodeKind::Integer(_) => integer::decode(s, self, row, out, scratch),
            CodeKind::Codebook => codebook::decode(s, self, row, out, scratch),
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
            $first += for_tiles!(@height left, $most, $height, $body, 6 4 3 2);
        }
    }};
    (@height $left:ident, $most:expr, $height:ident, $body:expr, $size:literal $($smaller:literal)*) => {
        // A small last tile would leave the processor waiting on its own sums.
        if const { $most >= $size } && ($left == $size || $left > $size + $size / 3) {
            const $height: usize = $size;
            $body;
            $size
        } else {
            for_tiles!(@height $left, $most, $height, $body, $($smaller)*)
        }
    };
    (@height $left:ident, $most:expr, $height:ident, $body:expr,) => {{
        const $height: usize = 1;
        $body;
        1
    }};
}
use for_tiles;

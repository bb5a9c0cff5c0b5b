//! The sizes of each format's tile. kernels/cuda/formats/ says what its bytes mean.

use ninfer_weights::{Code, Format, Scaling};

use super::codebook::Planes;
use crate::driver::Ptr;

pub(crate) const TILE_ROWS: usize = 16;
pub(crate) const TILE_COLS: usize = 128;

/// The formats that have a layout, in the order of `with_layout` in tile.cuh.
const LAYOUTS: [Format; 31] = {
    use Format::*;
    [
        Bf16, Q4, Q5, Q6, Q8, Fp8, Fp8Block, Nvfp4, Q4_0, Q4_1, Q5_0, Q5_1, Q2K, Q3K, Q4K, Q5K,
        Q6K, Iq4Nl, Iq4Xs, Mxfp4, Q2_0, Q4Z, Q8Z, Iq1S, Iq1M, Iq2Xxs, Iq2Xs, Iq2S, Iq3Xxs, Iq3S,
        F16,
    ]
};

/// Whether a format has a layout.
pub(crate) fn has_kernels(format: Format) -> bool {
    LAYOUTS.contains(&TileLayout::of(format).0)
}

/// How one format's tiles are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TileLayout(Format);

impl TileLayout {
    /// The kernels multiply in bf16, so F32 is rounded to it once, when it loads.
    pub(crate) fn of(format: Format) -> Self {
        Self(if format == Format::F32 { Format::Bf16 } else { format })
    }

    pub(super) fn numbered(number: u32) -> Self {
        Self(LAYOUTS[number as usize])
    }

    /// The format whose bits it holds.
    pub(crate) fn format(self) -> Format {
        self.0
    }

    pub(crate) fn number(self) -> u32 {
        LAYOUTS.iter().position(|&format| format == self.0).expect("every format is listed") as u32
    }

    pub(super) fn code_bytes(self) -> usize {
        TILE_ROWS * TILE_COLS * self.0.code().bits() / 8
    }

    /// The words of scales that each row of a tile has.
    pub(super) fn record_words(self) -> usize {
        match self.0.scaling() {
            Scaling::None | Scaling::PerRow => 0,
            Scaling::Grouped { group, minima } => (1 + usize::from(minima)) * 64 / group,
            Scaling::Nested { minima: true, .. } => 3,
            Scaling::Nested { group, minima: false } => 1 + 32 / group,
            Scaling::Per128 | Scaling::E8m0Per32 => 1,
            Scaling::E4m3Per16 => 2,
        }
    }

    pub(crate) fn tile_bytes(self) -> usize {
        match self.codebook_planes() {
            Some(planes) => planes.tile_bytes(),
            None => self.code_bytes() + 4 * TILE_ROWS * self.record_words(),
        }
    }

    /// A format with a codebook has these in place of codes and records.
    pub(super) fn codebook_planes(self) -> Option<Planes> {
        match self.0.code() {
            Code::Vector(codebook) => Some(Planes::new(codebook, self.0.scaling())),
            _ => None,
        }
    }

    pub(crate) fn has_row_scales(self) -> bool {
        matches!(self.0.scaling(), Scaling::PerRow | Scaling::E4m3Per16)
    }
}

/// `DeviceMatrix` of tile.cuh: a matrix on the card.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct DeviceMatrix {
    pub(crate) tiles: Ptr,
    pub(crate) row_scales: Ptr,
    pub(crate) codebook: Ptr,
    pub(crate) layout: u32,
    pub(crate) tile_bytes: u32,
    /// Groups of 16 whole rows.
    pub(crate) row_blocks: u32,
    /// The tiles in each row block.
    pub(crate) k_tiles: u32,
}

impl DeviceMatrix {
    pub(crate) fn row_block_bytes(&self) -> usize {
        self.k_tiles as usize * self.tile_bytes as usize
    }

    pub(super) fn bytes(&self) -> usize {
        self.row_blocks as usize * self.row_block_bytes()
    }

    /// The time that a tile takes, as the bytes that could be read in it. A codebook's tiles are small,
    /// but its look-ups take as long as a Q4_K tile does.
    pub(super) fn tile_cost(&self) -> u32 {
        if self.codebook == Ptr::NULL {
            self.tile_bytes
        } else {
            TileLayout(Format::Q4K).tile_bytes() as u32
        }
    }

    #[cfg(test)]
    pub(super) fn sized(row_blocks: u32, k_tiles: u32, tile_bytes: u32) -> Self {
        Self { row_blocks, k_tiles, tile_bytes, ..Self::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernels_number_the_layouts_alike() {
        let header = include_str!("../../../../kernels/cuda/formats/tile.cuh");
        for format in Format::ALL.into_iter().filter(|&format| has_kernels(format)) {
            let layout = TileLayout::of(format);
            assert!(header.contains(&format!("LAYOUT({}, {},", layout.number(), layout.0)));
        }
    }

    #[test]
    fn tiles_are_hardly_larger_than_the_file() {
        for format in LAYOUTS {
            let tiles = 2 * TileLayout(format).tile_bytes();
            let file = 16 * format.row_bytes(256);
            // IQ1_S has one sign for the shift of 32 columns, where the tiles have four.
            let percent = if format == Format::Iq1S { 112 } else { 110 };
            assert!(100 * tiles <= percent * file, "{format}: {tiles} for {file}");
        }
    }
}

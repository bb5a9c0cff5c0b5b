//! Cuts scaled pixels into a tower's rows: each a patch, and then its place in the position table.

use std::fmt;
use std::sync::Arc;

use ninfer_picture::{Rgb, Size};
use ninfer_program::{ImageTile, Picture};
use rayon::prelude::*;

use crate::tower::{Parts, Piece, Shape};

/// Rows that are worth a thread.
const RUN: usize = 256;

/// What the host needs of a tower.
pub(super) struct Cutter {
    pub(super) shape: Shape,
    positions: Vec<f32>,
}

/// The part of some frames that one sheet shows.
#[derive(Clone, Copy, Debug)]
pub(super) struct Window {
    /// The first of the frames. The last that there is stands in for any after it.
    pub(super) first: usize,
    pub(super) left: u32,
    pub(super) top: u32,
    pub(super) size: Size,
}

pub(super) struct Sheets {
    pub(super) cutter: Arc<Cutter>,
    /// The value of each byte of each channel.
    pub(super) levels: [[f32; 256]; 3],
    pub(super) frames: Vec<Rgb>,
    pub(super) windows: Vec<Window>,
}

impl Cutter {
    pub(super) fn new(tower: &Parts) -> Self {
        let positions = tower.weights[&Piece::Positions.of(None)].to_values();
        Self { shape: tower.shape, positions }
    }

    /// The tokens across and down a sheet of `size`.
    pub(super) fn token_grid(&self, size: Size) -> Size {
        let side = (self.shape.patch * self.shape.merge) as u32;
        Size::new(size.width / side, size.height / side)
    }

    /// Writes the table's value at a patch of `grid`, stretched so that their corners meet.
    fn copy_position(&self, [_, row, column]: [u32; 3], grid: Size, values: &mut [f32]) {
        let (side, width) = (self.shape.side(), self.shape.width);
        let neighbours = |index: u32, count: u32| {
            let place = f64::from(index) * (side - 1) as f64 / f64::from(count - 1).max(1.0);
            let (low, share) = (place as usize, place.fract() as f32);
            [(low, 1.0 - share), (low + 1, share)].into_iter().filter(|&(_, share)| share > 0.0)
        };
        // A new page that is read before it is written faults twice.
        values.fill(0.0);
        for (y, down) in neighbours(row, grid.height) {
            for (x, across) in neighbours(column, grid.width) {
                let entry = &self.positions[(y * side + x) * width..][..width];
                values.iter_mut().zip(entry).for_each(|(sum, value)| *sum += down * across * value);
            }
        }
    }
}

impl Sheets {
    fn copy_patch(&self, window: &Window, [_, row, column]: [u32; 3], values: &mut [f32]) {
        let Shape { patch, frames, .. } = self.cutter.shape;
        let left = window.left as usize + column as usize * patch;
        for (plane, values) in values.chunks_exact_mut(patch * patch).enumerate() {
            let (channel, frame) = (plane / frames, window.first + plane % frames);
            let (levels, frame) =
                (&self.levels[channel], &self.frames[frame.min(self.frames.len() - 1)]);
            for (y, values) in
                (window.top + row * patch as u32..).zip(values.chunks_exact_mut(patch))
            {
                let pixels = &frame.row(y).as_chunks::<3>().0[left..];
                for (value, pixel) in values.iter_mut().zip(pixels) {
                    *value = levels[usize::from(pixel[channel])];
                }
            }
        }
    }
}

impl Picture for Sheets {
    /// The patches go token by token, and in row order both among tokens and within one.
    fn tile(&self, index: usize) -> ImageTile {
        let (window, shape) = (&self.windows[index], &self.cutter.shape);
        let (tokens, merge) = (self.cutter.token_grid(window.size), shape.merge as u32);
        let grid = Size::new(tokens.width * merge, tokens.height * merge);
        let coordinate = |patch: u32| {
            let (token, inner) = (patch / (merge * merge), patch % (merge * merge));
            let row = token / tokens.width * merge + inner / merge;
            [0, row, token % tokens.width * merge + inner % merge]
        };
        let coordinates: Vec<_> = (0..grid.width * grid.height).map(coordinate).collect();
        let width = shape.patch_values() + shape.width;
        let mut values = vec![0.0; coordinates.len() * width];
        #[cfg(target_os = "linux")]
        prefer_huge_pages(&mut values);
        let rows = values.par_chunks_exact_mut(width).zip(&coordinates).with_min_len(RUN);
        rows.for_each(|(row, &coordinate)| {
            let (patch, position) = row.split_at_mut(shape.patch_values());
            self.copy_patch(window, coordinate, patch);
            self.cutter.copy_position(coordinate, grid, position);
        });
        ImageTile { pixel_values: values, coordinates }
    }
}

/// A photograph's sheet takes half a gigabyte, and faulting that in by small pages costs more than
/// filling it.
#[cfg(target_os = "linux")]
fn prefer_huge_pages(values: &mut [f32]) {
    const HUGE_PAGE: usize = 2 << 20;
    let first = values.as_ptr().align_offset(HUGE_PAGE).min(values.len());
    let aligned = &mut values[first..];
    let bytes = size_of_val(aligned) / HUGE_PAGE * HUGE_PAGE;
    if bytes > 0 {
        // SAFETY: The range lies within `values`, and this advice leaves its contents as they are.
        unsafe { libc::madvise(aligned.as_mut_ptr().cast(), bytes, libc::MADV_HUGEPAGE) };
    }
}

impl fmt::Debug for Cutter {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.shape.fmt(formatter)
    }
}

//! An op's weights in host memory. A *record* is all that one expert, or one Linear, needs: the panels
//! of each matrix, and any row scales as the card wants them. So one copy uploads it.

use std::ops::Range;

use ninfer_program::{HostKernels, HostMatrix, PANEL_ROWS, PanelShape};
use ninfer_weights::Matrix;
use rayon::prelude::*;

use crate::CudaError;
use crate::driver::HostRegion;
use crate::loader::Loader;
use crate::matmul::{Packing, TILE_COLS, TILE_ROWS, TileLayout, unsign_scales};

/// About the bytes that one task packs before it gives the file's pages back.
const TASK_BYTES: usize = 512 << 10;

/// A matrix as the processor sees it.
pub(super) struct Source {
    /// The rows of all records.
    matrix: Matrix,
    /// The rows in one.
    rows: usize,
    /// Where its panels begin in a record.
    pub(super) start: usize,
    pub(super) shape: PanelShape,
}

impl Source {
    pub(super) fn panels(&self) -> usize {
        self.rows.div_ceil(PANEL_ROWS)
    }
}

/// A matrix as the card sees it.
pub(super) struct Target {
    pub(super) packing: Packing,
    /// Which of the record's sources it is made from.
    pub(super) sources: Range<usize>,
    pub(super) layout: TileLayout,
    /// Of one record.
    pub(super) row_blocks: usize,
    pub(super) k_tiles: usize,
    /// Where its row scales begin in a record, if it has any.
    pub(super) row_scales: Option<usize>,
}

impl Target {
    pub(super) fn tile_bytes(&self) -> usize {
        self.row_blocks * self.k_tiles * self.layout.tile_bytes()
    }

    pub(super) fn row_scale_bytes(&self) -> usize {
        self.row_scales.map_or(0, |_| 4 * TILE_ROWS * self.row_blocks)
    }
}

/// Where everything lies in each of `count` records.
pub(super) struct RecordLayout {
    pub(super) sources: Vec<Source>,
    pub(super) targets: Vec<Target>,
    pub(super) count: usize,
    /// Of one record: a multiple of 64.
    pub(super) bytes: usize,
}

impl RecordLayout {
    pub(super) fn new(kernels: &dyn HostKernels, packings: Vec<Packing>, count: usize) -> Self {
        let mut layout = Self { sources: Vec::new(), targets: Vec::new(), count, bytes: 0 };
        for packing in packings {
            let whole = packing.whole();
            let tiles = TileLayout::of(whole.format());
            let first_source = layout.sources.len();
            let sources = if packing.interleaving.is_some() {
                &packing.parts[..]
            } else {
                std::slice::from_ref(&whole)
            };
            for matrix in sources {
                // The card rounds F32 to BF16, so the processor gets the same weights.
                let matrix = if matrix.format() == tiles.format() {
                    matrix.clone()
                } else {
                    matrix.quantize(tiles.format())
                };
                let shape = kernels.panel_shape(matrix.format(), matrix.cols());
                let rows = matrix.rows() / count;
                let source = Source { matrix, rows, start: layout.bytes, shape };
                layout.bytes += source.panels() * shape.bytes;
                layout.sources.push(source);
            }
            let target = Target {
                sources: first_source..layout.sources.len(),
                layout: tiles,
                row_blocks: whole.rows().div_ceil(TILE_ROWS) / count,
                k_tiles: whole.cols().div_ceil(TILE_COLS),
                row_scales: tiles.has_row_scales().then_some(layout.bytes),
                packing,
            };
            layout.bytes += target.row_scale_bytes();
            layout.targets.push(target);
        }
        layout
    }
}

/// The records, one after another. In a dry load there are none.
pub(super) struct Records {
    pub(super) layout: RecordLayout,
    pub(super) region: HostRegion,
}

/// Some panels that one task packs.
struct PackTask<'a> {
    source: &'a Source,
    rows: Range<usize>,
    panels: &'a mut [u8],
}

impl Records {
    pub(super) fn load(
        loader: &mut Loader,
        kernels: &dyn HostKernels,
        layout: RecordLayout,
    ) -> Result<Self, CudaError> {
        if loader.is_dry() {
            return Ok(Self { layout, region: HostRegion::new(0)? });
        }
        let mut region = HostRegion::new(layout.count * layout.bytes)?;
        pack_row_scales(&layout, region.bytes_mut());
        pack_tasks(&layout, region.bytes_mut()).into_par_iter().for_each(|task| task.run(kernels));
        for part in layout.targets.iter().flat_map(|target| &target.packing.parts) {
            loader.report_done(part);
        }
        Ok(Self { layout, region })
    }

    pub(super) fn host_bytes(&self) -> usize {
        self.layout.count * self.layout.bytes
    }

    pub(super) fn is_pinned(&self) -> bool {
        self.region.card_address().is_some()
    }

    /// The bytes of some consecutive records.
    pub(super) fn span(&self, records: Range<usize>) -> Range<usize> {
        records.start * self.layout.bytes..records.end * self.layout.bytes
    }

    /// One of the sources, for the processor.
    pub(super) fn matrix(&self, index: usize) -> HostMatrix<'_> {
        let Source { matrix, rows, start, .. } = &self.layout.sources[index];
        HostMatrix {
            format: matrix.format(),
            rows: *rows,
            cols: matrix.cols(),
            bytes: &self.region.bytes()[*start..],
            expert_pitch: self.layout.bytes,
        }
    }
}

fn pack_tasks<'a>(layout: &'a RecordLayout, all: &'a mut [u8]) -> Vec<PackTask<'a>> {
    let mut tasks = Vec::new();
    for (record, mut rest) in all.chunks_exact_mut(layout.bytes).enumerate() {
        // From the end, so that what is left still begins at the record's start.
        for source in layout.sources.iter().rev() {
            let own;
            (rest, own) = rest.split_at_mut(source.start);
            let task_panels = TASK_BYTES.div_ceil(source.shape.bytes);
            let pieces = own[..source.panels() * source.shape.bytes]
                .chunks_mut(task_panels * source.shape.bytes);
            let end = (record + 1) * source.rows;
            for (index, panels) in pieces.enumerate() {
                let first = record * source.rows + index * task_panels * PANEL_ROWS;
                let rows = first..end.min(first + task_panels * PANEL_ROWS);
                tasks.push(PackTask { source, rows, panels });
            }
        }
    }
    tasks
}

impl PackTask<'_> {
    fn run(self, kernels: &dyn HostKernels) {
        let Source { matrix, shape, .. } = self.source;
        let mut row = matrix.blank_row();
        for (index, source_row) in self.rows.clone().enumerate() {
            matrix.read(source_row, &mut row);
            unsign_scales(&mut row);
            let panel = &mut self.panels[index / PANEL_ROWS * shape.bytes..][..shape.bytes];
            kernels.pack_row(&row, matrix.cols(), index % PANEL_ROWS, panel);
        }
        matrix.release_rows(self.rows);
    }
}

fn pack_row_scales(layout: &RecordLayout, all: &mut [u8]) {
    for target in &layout.targets {
        let Some(start) = target.row_scales else { continue };
        let whole = target.packing.whole();
        let rows = TILE_ROWS * target.row_blocks;
        all.par_chunks_exact_mut(layout.bytes).enumerate().for_each(|(record, bytes)| {
            let scales: &mut [f32] = bytemuck::cast_slice_mut(&mut bytes[start..][..4 * rows]);
            let indices = record * rows..whole.rows().min((record + 1) * rows);
            scales.par_iter_mut().zip(indices).for_each_init(
                || whole.blank_row(),
                |row, (scale, index)| {
                    whole.read(index, row);
                    *scale = row.wide_scales[0];
                },
            );
        });
    }
}

//! Streams a program's matrices to the card: each core repacks a few row blocks at a time, straight
//! into memory that the card copies from.
//!
//! Matrices get their addresses as ops are lowered, and their tiles afterwards, all in one run. So no
//! core waits for the end of a matrix, and the host never holds more than a few pieces.

use std::array;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::Instant;

use ninfer_program::MatrixProgress;
use ninfer_weights::{Matrix, Row};

use super::layout::{DeviceMatrix, TILE_COLS, TILE_ROWS, TileLayout};
use super::packing::Packing;
use super::repack;
use crate::CudaError;
use crate::driver::{CudaStream, Ptr, RingWriter, UploadRing};
use crate::loader::Loader;

/// Large enough to hide the cost of a copy, and small enough to stay in a core's cache.
const PIECE_BYTES: usize = 1 << 20;
/// With many cores, pieces shrink to keep the ring within this.
const RING_BYTES: usize = 32 << 20;
/// The pieces that a core takes at once. It then gives up their pages of the file, which interrupts
/// every other core.
const TASK_PIECES: usize = 4;
/// Pinning a byte takes longer than copying it, so it pays only if the ring is filled this often.
const PINNED_ROUNDS: usize = 4;

/// Gives a matrix memory of its own, which the load's [`Uploads`] will fill.
pub(super) fn reserve(loader: &mut Loader, packing: &Packing, codebook: Ptr) -> DeviceMatrix {
    let whole = packing.whole();
    let layout = TileLayout::of(whole.format());
    let row_blocks = whole.rows().div_ceil(TILE_ROWS);
    let k_tiles = whole.cols().div_ceil(TILE_COLS);
    let tiles = loader.alloc_weights(row_blocks * k_tiles * layout.tile_bytes());
    let row_scales = if layout.has_row_scales() {
        loader.alloc_weights(4 * row_blocks * TILE_ROWS)
    } else {
        Ptr::NULL
    };
    let packed = DeviceMatrix {
        tiles,
        row_scales,
        codebook,
        layout: layout.number(),
        tile_bytes: layout.tile_bytes() as u32,
        row_blocks: row_blocks as u32,
        k_tiles: k_tiles as u32,
    };
    if let Some(uploads) = loader.uploads() {
        let parts = packing.parts.clone();
        let row_blocks_left = AtomicUsize::new(row_blocks);
        uploads.matrices.push(PendingMatrix { whole, parts, packed, row_blocks_left });
    }
    packed
}

/// The matrices of one load that have their memory, but not yet their tiles.
pub(crate) struct Uploads<'a> {
    matrices: Vec<PendingMatrix>,
    progress: Mutex<MatrixProgress<'a>>,
}

impl<'a> Uploads<'a> {
    pub(crate) fn new(progress: MatrixProgress<'a>) -> Self {
        Self { matrices: Vec::new(), progress: Mutex::new(progress) }
    }

    /// Reports that one of the program's matrices is in its place.
    pub(crate) fn report_done(&self, matrix: &Matrix) {
        self.progress.lock().unwrap_or_else(PoisonError::into_inner).done(matrix);
    }

    /// Uploads all the tiles, after what is now in `stream`, while this thread runs `other`. If either
    /// fails the upload stops, and however this returns, no copy is left in flight.
    pub(crate) fn run_beside<T>(
        self,
        stream: &CudaStream,
        other: impl FnOnce() -> Result<T, CudaError>,
    ) -> Result<T, CudaError> {
        let began = Instant::now();
        let cores = rayon::current_num_threads();
        let piece_bytes = PIECE_BYTES.min(RING_BYTES / (2 * cores));
        let tasks: Vec<_> = self.matrices.iter().flat_map(|it| it.tasks(piece_bytes)).collect();
        let Some(buffer_bytes) = tasks.iter().map(Task::piece_bytes).max() else { return other() };
        let threads = cores.min(tasks.len());
        let bytes: usize = self.matrices.iter().map(|matrix| matrix.packed.bytes()).sum();

        // Freeing or pinning memory may spoil a graph that is being recorded, so the ring is made
        // before `other` begins, and dropped after it has ended.
        let mut ring = UploadRing::new(&stream.context, threads, buffer_bytes)?;
        if bytes >= PINNED_ROUNDS * ring.bytes() {
            ring.pin_if_spared();
        }
        let kind = if ring.is_pinned() { "pinned" } else { "pageable" };
        stream.wait()?;
        let queue = TaskQueue { tasks, next: AtomicUsize::new(0), failure: OnceLock::new() };
        let outcome = ring.write_with(|writers| {
            let outcome = rayon::in_place_scope(|scope| {
                for writer in writers {
                    scope.spawn(|_| self.work(&queue, writer));
                }
                other().inspect_err(|_| queue.close())
            });
            queue.failure.into_inner().map_or(outcome, Err)
        })?;
        tracing::debug!(
            "{} MiB of weights took {:.3} s to upload, on {threads} threads through {kind} memory",
            bytes >> 20,
            began.elapsed().as_secs_f64()
        );
        Ok(outcome)
    }

    fn work(&self, queue: &TaskQueue, mut writer: RingWriter) {
        while let Some(task) = queue.take() {
            if let Err(error) = task.run(&mut writer) {
                return queue.fail(error);
            }
            let done = task.row_blocks.len();
            if task.matrix.row_blocks_left.fetch_sub(done, Relaxed) == done {
                task.matrix.parts.iter().for_each(|part| self.report_done(part));
            }
        }
    }
}

struct PendingMatrix {
    /// All rows, in the card's order.
    whole: Matrix,
    /// The program's own matrices, which the progress counts.
    parts: Vec<Matrix>,
    packed: DeviceMatrix,
    row_blocks_left: AtomicUsize,
}

impl PendingMatrix {
    /// A piece is larger than `piece_bytes` only if one row block is.
    fn tasks(&self, piece_bytes: usize) -> impl Iterator<Item = Task<'_>> {
        let per_piece = (piece_bytes / self.packed.row_block_bytes()).max(1);
        let parts = split(0..self.packed.row_blocks as usize, TASK_PIECES * per_piece);
        parts.map(move |row_blocks| Task { matrix: self, row_blocks, per_piece })
    }
}

/// Some consecutive pieces of one matrix.
struct Task<'a> {
    matrix: &'a PendingMatrix,
    row_blocks: Range<usize>,
    /// The row blocks in one piece.
    per_piece: usize,
}

impl Task<'_> {
    fn piece_bytes(&self) -> usize {
        self.per_piece.min(self.row_blocks.len()) * self.matrix.packed.row_block_bytes()
    }

    fn run(&self, writer: &mut RingWriter) -> Result<(), CudaError> {
        let PendingMatrix { whole, packed, .. } = self.matrix;
        let has_row_scales = TileLayout::of(whole.format()).has_row_scales();
        let row_block_words = packed.row_block_bytes() / 4;
        let mut rows: [Row; TILE_ROWS] = array::from_fn(|_| whole.blank_row());
        for piece in split(self.row_blocks.clone(), self.per_piece) {
            let mut row_scales = Vec::new();
            let tiles = packed.tiles.offset(4 * piece.start * row_block_words);
            writer.write(tiles, piece.len() * row_block_words, |words| {
                for (row_block, words) in piece.clone().zip(words.chunks_mut(row_block_words)) {
                    // Rows past the matrix's last keep what they held. That is finite, and their
                    // products are never stored.
                    for (row, index) in rows.iter_mut().zip(row_block * TILE_ROWS..whole.rows()) {
                        whole.read(index, row);
                        repack::unsign_scales(row);
                    }
                    repack::row_block(&rows, words);
                    if has_row_scales {
                        row_scales.extend(rows.iter().map(|row| row.wide_scales[0].to_bits()));
                    }
                }
            })?;
            if has_row_scales {
                let to = packed.row_scales.offset(4 * piece.start * TILE_ROWS);
                writer.write(to, row_scales.len(), |words| words.copy_from_slice(&row_scales))?;
            }
        }
        let Range { start, end } = self.row_blocks;
        whole.release_rows(start * TILE_ROWS..whole.rows().min(end * TILE_ROWS));
        Ok(())
    }
}

/// Hands out tasks in the program's order, so that a file that is not cached is read nearly in order.
struct TaskQueue<'a> {
    tasks: Vec<Task<'a>>,
    next: AtomicUsize,
    /// The first one.
    failure: OnceLock<CudaError>,
}

impl TaskQueue<'_> {
    fn take(&self) -> Option<&Task<'_>> {
        self.tasks.get(self.next.fetch_add(1, Relaxed))
    }

    /// Hands out no more.
    fn close(&self) {
        self.next.store(self.tasks.len(), Relaxed);
    }

    fn fail(&self, error: CudaError) {
        self.failure.get_or_init(|| error);
        self.close();
    }
}

/// Parts of `len` each, and then what is left.
fn split(range: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(len).map(move |start| start..range.end.min(start + len))
}

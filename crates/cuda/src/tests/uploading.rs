//! Streaming matrices to the card.

use std::array;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ninfer_program::MatrixProgress;
use ninfer_weights::{Format, Matrix};

use super::mock::{Mock, refuses};
use super::models::{CAPACITY, open, program};
use crate::card::Card;
use crate::driver::{CudaStream, Ptr};
use crate::features::KernelFeatures;
use crate::loader::{LoadTarget, Loader};
use crate::matmul::{
    DeviceMatrix, DeviceWeights, Packing, TILE_ROWS, Uploads, pack_row_block, unsign_scales,
};
use crate::{Capabilities, CudaError};

/// Enough for two threads to pin their ring. The first has several tasks, and the second row scales.
fn matrices() -> [Matrix; 3] {
    let repeated = |format, rows, cols| {
        Matrix::random(format, 37, cols, 1, 1.0).select((0..rows).map(|row| row % 37).collect())
    };
    [
        repeated(Format::Q6K, 8000, 2304),
        repeated(Format::Nvfp4, 4000, 1024),
        repeated(Format::F32, 16, 5),
    ]
}

/// On two threads, beside `other`.
fn upload(
    mock: &Mock,
    matrices: &[Matrix],
    progress: &(dyn Fn(u64) + Sync),
    other: impl FnOnce() -> Result<(), CudaError> + Send,
) -> Result<Vec<DeviceMatrix>, CudaError> {
    let stream = &CudaStream::new(&open(mock).context)?;
    let card = Card::new(Capabilities::default(), 82, KernelFeatures::default());
    let uploads = Uploads::new(MatrixProgress::new(progress));
    let target = LoadTarget { stream, starts: [Ptr(1 << 40); 3], scratch_bytes: 0, uploads };
    let mut loader = Loader::new(&program("synthetic:tiny"), &CAPACITY, &card, None, Some(target));
    let mut weights = DeviceWeights::default();
    let pack = |matrix| weights.pack(&mut loader, &Packing::stacked(matrix));
    let packed = matrices.chunks(1).map(pack).collect();
    let uploads = loader.into_uploads().unwrap();
    let pool = rayon::ThreadPoolBuilder::new().num_threads(2).build().unwrap();
    pool.install(|| uploads.run_beside(stream, other)).and(packed)
}

/// What the mock's `upload sum` gains if each row block is packed and copied alone.
fn upload_sum(matrix: &Matrix, packed: &DeviceMatrix) -> u64 {
    let mut sum = 0u64;
    let mut copy = |to: Ptr, words: &[u32]| {
        for (index, &word) in words.iter().enumerate() {
            sum = sum.wrapping_add(to.offset(4 * index).0.wrapping_mul(word.into()));
        }
    };
    let mut rows = array::from_fn(|_| matrix.blank_row());
    let mut words = vec![0; (packed.k_tiles * packed.tile_bytes / 4) as usize];
    for row_block in 0..packed.row_blocks as usize {
        for (row, index) in rows.iter_mut().zip(row_block * TILE_ROWS..) {
            matrix.read(index, row);
            unsign_scales(row);
            if packed.row_scales != Ptr::NULL {
                copy(packed.row_scales.offset(4 * index), &[row.wide_scales[0].to_bits()]);
            }
        }
        pack_row_block(&rows, &mut words);
        copy(packed.tiles.offset(4 * row_block * words.len()), &words);
    }
    sum
}

#[track_caller]
fn assert_all_given_back(mock: &Mock) {
    assert_eq!(mock.get("cuMemHostUnregister"), mock.get("registered"));
    assert_eq!(mock.get("cuStreamDestroy_v2"), mock.get("cuStreamCreate"));
    assert_eq!(mock.get("freed in flight"), 0);
}

#[test]
fn every_tile_reaches_its_place_once_through_pinned_or_pageable_memory() {
    let matrices = matrices();
    for (pinnable, pins) in [(1 << 30, 1), (0, 0)] {
        let mock = Mock::new();
        mock.set("pinnable", pinnable).set("sum uploads", 1);
        let reported = AtomicU64::new(0);
        let report = |bytes| {
            reported.fetch_add(bytes, Relaxed);
        };
        let packed = upload(&mock, &matrices, &report, || Ok(())).unwrap();
        let sums = matrices.iter().zip(&packed).map(|(matrix, packed)| upload_sum(matrix, packed));
        assert_eq!(mock.get("upload sum"), sums.fold(0, u64::wrapping_add));
        assert_eq!(reported.into_inner(), matrices.iter().map(Matrix::bytes).sum::<u64>());
        assert_eq!(mock.get("registered"), pins);
        assert_all_given_back(&mock);
    }
}

#[test]
fn a_failure_on_either_side_is_reported_and_leaves_no_copy_in_flight() {
    let (mock, matrices) = (Mock::new(), matrices());
    let no_graph = || Err(CudaError::Kernels("no graph".into()));
    refuses(upload(&mock, &matrices, &|_| {}, no_graph), &["no graph"]);
    assert_all_given_back(&mock);

    // Whichever matrix is done first, pieces of a later one are still to come.
    let fail = |_| {
        mock.set("fail cuMemcpyHtoDAsync_v2", 700);
    };
    let twice = [matrices.clone(), self::matrices()].concat();
    refuses(upload(&mock, &twice, &fail, || Ok(())), &["illegal memory access"]);
    assert_all_given_back(&mock);
}

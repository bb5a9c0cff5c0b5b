//! Makes a plan's allocations and fills them.

use std::ops::Range;
use std::sync::Arc;

use ninfer_program::{Error, MatrixProgress};
use rayon::prelude::*;

use crate::device::{ClBuffer, OpenDevice};
use crate::error::{OpenClError, Result};
use crate::packing::WeightPacking;
use crate::plan::{Allocation, Content};
use crate::queue::InOrderQueue;

/// Each thread packs about this much at a time, and that is all that the host ever holds.
const PIECE_BYTES: usize = 1 << 20;

pub(crate) fn upload(
    device: &Arc<OpenDevice>,
    queue: &InOrderQueue,
    allocations: &[Allocation],
    progress: &(dyn Fn(u64) + Sync),
) -> Result<Vec<ClBuffer>, Error> {
    // All of it first, so that a model that does not fit is refused before any weight is read.
    let memory: Vec<ClBuffer> =
        allocations.iter().map(|it| allocate(device, queue, it.bytes)).collect::<Result<_, _>>()?;
    let mut progress = MatrixProgress::new(progress);
    for (allocation, memory) in allocations.iter().zip(&memory) {
        match &allocation.content {
            Content::Floats(values) if !values.is_empty() => queue.write(memory, 0, values)?,
            Content::Weights(packing, row_blocks) => {
                write_weights(queue, memory, packing, row_blocks)?;
                if row_blocks.end == packing.row_blocks() {
                    for matrix in &packing.sources {
                        progress.done(matrix);
                    }
                }
            }
            _ => {}
        }
    }
    Ok(memory)
}

/// Refuses what the plan could not split finely enough.
pub(crate) fn check_sizes(device: &OpenDevice, allocations: &[Allocation]) -> Result<()> {
    let limit = device.tuning.max_allocation;
    let Some(&Allocation { bytes, ref content }) = allocations.iter().find(|it| it.bytes > limit)
    else {
        return Ok(());
    };
    let (what, remedy) = match content {
        Content::KvCache => ("one head's KV cache", "lower --max-context, or use --kv-dtype"),
        Content::States => ("one layer's recurrent states", "run fewer sequences at once"),
        Content::Activations => ("a step's activations", "lower --prefill-chunk"),
        Content::Floats(_) | Content::Weights(..) => ("a few rows of weights", "use --backend cpu"),
    };
    Err(OpenClError::TooLarge { what, remedy, device: device.info.name.clone(), bytes, limit })
}

/// Zeros, which are written now so that a lack of memory shows now.
fn allocate(device: &Arc<OpenDevice>, queue: &InOrderQueue, bytes: u64) -> Result<ClBuffer, Error> {
    let cleared = device.allocate(bytes).and_then(|memory| queue.clear(&memory).map(|()| memory));
    cleared.map_err(|error| {
        if error.is_out_of_memory() {
            Error::OutOfMemory { device: device.info.name.clone(), bytes }
        } else {
            error.into()
        }
    })
}

fn write_weights(
    queue: &InOrderQueue,
    memory: &ClBuffer,
    packing: &WeightPacking,
    row_blocks: &Range<usize>,
) -> Result<()> {
    let each = PIECE_BYTES.div_ceil(packing.row_block_bytes());
    row_blocks.clone().into_par_iter().step_by(each).try_for_each(|first| {
        let piece = packing.pack(first..row_blocks.end.min(first + each));
        queue.write(memory, (first - row_blocks.start) * packing.row_block_bytes(), &piece)
    })
}

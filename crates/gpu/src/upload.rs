//! Fills a plan's allocations.

use std::ops::Range;

use ninfer_program::{Error, MatrixProgress};
use rayon::prelude::*;

use crate::packing::WeightPacking;
use crate::plan::{Allocation, Content};
use crate::{Device, MemoryId, Queue};

/// Each thread packs about this much at a time.
const PIECE_BYTES: usize = 1 << 20;

pub(crate) fn upload(
    queue: &dyn Queue,
    allocations: &[Allocation],
    progress: &(dyn Fn(u64) + Sync),
) -> Result<(), Error> {
    let mut progress = MatrixProgress::new(progress);
    for (index, allocation) in allocations.iter().enumerate() {
        let memory = MemoryId(index);
        match &allocation.content {
            Content::Floats(values) if !values.is_empty() => {
                queue.upload(memory, 0, bytemuck::cast_slice(values))?;
            }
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
    Ok(())
}

/// Refuses what the plan could not split finely enough.
pub(crate) fn check_sizes(device: &dyn Device, allocations: &[Allocation]) -> Result<(), Error> {
    let limit = device.tuning().max_allocation;
    let Some(Allocation { bytes, content }) = allocations.iter().find(|it| it.bytes > limit) else {
        return Ok(());
    };
    let (what, remedy) = match content {
        Content::KvCache => ("one head's KV cache", "lower --max-context, or use --kv-dtype"),
        Content::States => ("one layer's recurrent states", "run fewer sequences at once"),
        Content::Activations => ("a step's activations", "lower --prefill-chunk"),
        Content::Floats(_) | Content::Weights(..) => ("a few rows of weights", "use --backend cpu"),
    };
    let message = format!(
        "{what} would take {} MiB, and {} allows {} MiB in one piece; {remedy}",
        bytes.div_ceil(1 << 20),
        device.name(),
        limit >> 20
    );
    Err(Error::Device(message.into()))
}

fn write_weights(
    queue: &dyn Queue,
    memory: MemoryId,
    packing: &WeightPacking,
    row_blocks: &Range<usize>,
) -> Result<(), Error> {
    let block_bytes = packing.row_block_bytes();
    let each = PIECE_BYTES.div_ceil(block_bytes);
    row_blocks.clone().into_par_iter().step_by(each).try_for_each(|first| {
        let piece = packing.pack(first..row_blocks.end.min(first + each));
        queue.upload(memory, (first - row_blocks.start) * block_bytes, &piece)
    })?;
    match packing.codebook() {
        [] => Ok(()),
        codebook => queue.upload(memory, row_blocks.len() * block_bytes, codebook),
    }
}

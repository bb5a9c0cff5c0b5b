//! Makes a plan's allocations and fills them.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use ninfer_program::Error;
use rayon::prelude::*;

use crate::device::{Device, Memory};
use crate::error::{OpenClError, Result};
use crate::packing::Packing;
use crate::plan::{Allocation, Content};
use crate::queue::Queue;

/// Each thread packs about this much at a time, and that is all that the host ever holds.
const PIECE_BYTES: usize = 1 << 20;

pub(crate) fn upload(
    device: &Arc<Device>,
    queue: &Queue,
    allocations: &[Allocation],
    progress: &(dyn Fn(u64) + Sync),
) -> Result<Vec<Memory>, Error> {
    // All of it first, so that a model that does not fit is refused before any weight is read.
    let memory: Vec<Memory> =
        allocations.iter().map(|it| allocate(device, queue, it.bytes)).collect::<Result<_, _>>()?;
    let mut reported = HashSet::new();
    for (allocation, memory) in allocations.iter().zip(&memory) {
        match &allocation.content {
            Content::Floats(values) if !values.is_empty() => queue.write(memory, 0, values)?,
            Content::Bands(packing, bands) => {
                write_bands(queue, memory, packing, bands)?;
                let done = packing.sources.iter().filter(|_| bands.end == packing.bands());
                done.filter(|it| reported.insert(it.id())).for_each(|it| progress(it.bytes()));
            }
            _ => {}
        }
    }
    Ok(memory)
}

/// Refuses what the plan could not split finely enough.
pub(crate) fn check_sizes(device: &Device, allocations: &[Allocation]) -> Result<()> {
    let limit = device.tuning.max_allocation;
    let Some(&Allocation { bytes, ref content }) = allocations.iter().find(|it| it.bytes > limit)
    else {
        return Ok(());
    };
    let (what, remedy) = match content {
        Content::KvCache => ("one head's KV cache", "lower --max-context, or use --kv-dtype"),
        Content::States => ("one layer's recurrent states", "run fewer sequences at once"),
        Content::Activations => ("a step's activations", "lower --prefill-chunk"),
        Content::Floats(_) | Content::Bands(..) => ("a few rows of weights", "use --backend cpu"),
    };
    Err(OpenClError::TooLarge { what, remedy, device: device.info.name.clone(), bytes, limit })
}

/// Zeros, which are written now so that a lack of memory shows now.
fn allocate(device: &Arc<Device>, queue: &Queue, bytes: u64) -> Result<Memory, Error> {
    let cleared = device.allocate(bytes).and_then(|memory| queue.clear(&memory).map(|()| memory));
    cleared.map_err(|error| match error.is_out_of_memory() {
        true => Error::OutOfMemory { device: device.info.name.clone(), bytes },
        false => error.into(),
    })
}

fn write_bands(
    queue: &Queue,
    memory: &Memory,
    packing: &Packing,
    bands: &Range<usize>,
) -> Result<()> {
    let each = PIECE_BYTES.div_ceil(packing.band_bytes());
    bands.clone().into_par_iter().step_by(each).try_for_each(|first| {
        let piece = packing.pack(first..bands.end.min(first + each));
        queue.write(memory, (first - bands.start) * packing.band_bytes(), &piece)
    })
}

//! Measures how fast a device reads its memory, which bounds how fast it decodes.

use std::sync::Arc;
use std::time::Instant;

use crate::commands::InOrderQueue;
use crate::device::OpenDevice;
use crate::error::Result;
use crate::sources::{PROBE, Variant};

/// What one work-item of probe.cl reads.
const ITEM_BYTES: u64 = 256;
/// Far past any cache.
const MOST_BYTES: u64 = 1 << 30;
const ROUNDS: u32 = 8;

pub(crate) fn read_bandwidth(device: &Arc<OpenDevice>) -> Result<f64> {
    let variant = Variant::new(&PROBE, device.tuning.group, &device.abilities);
    let kernel = device.kernel(&variant, "read_all")?;
    let mut queue = InOrderQueue::new(device)?;
    let group_bytes = ITEM_BYTES * variant.group as u64;
    let bytes = MOST_BYTES.min(device.tuning.max_allocation).min(device.info.memory / 8);
    let groups = bytes.div_ceil(group_bytes);
    let data = device.allocate(groups * group_bytes)?;
    let sink = device.allocate(4)?;
    queue.clear(&data)?;
    let mut read = |rounds| -> Result<f64> {
        let start = Instant::now();
        for _ in 0..rounds {
            // SAFETY: these are the kernel's two buffers, and `data` has what each group reads.
            unsafe {
                kernel.set_arg(0, &data.handle())?;
                kernel.set_arg(1, &sink.handle())?;
                queue.launch(&kernel, variant.group, [groups as usize, 1, 1])?;
            }
        }
        queue.finish()?;
        Ok(f64::from(rounds) * data.bytes() as f64 / start.elapsed().as_secs_f64())
    };
    read(1)?;
    read(ROUNDS)
}

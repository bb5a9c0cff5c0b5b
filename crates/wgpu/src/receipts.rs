//! Proof that each submission ran to its end. On Metal and OpenGL, wgpu reports one that the system
//! aborted as done, and the step would return what an earlier one left.

use wgpu::{Buffer, BufferDescriptor, BufferUsages, CommandEncoder};

use crate::device::OpenDevice;
use crate::error::Result;

/// Submissions between two checks.
const MOST_RECEIPTS: u64 = 4096;

/// Each submission ends by copying the number of the next check to a word of its own.
pub(crate) struct Receipts {
    stamp: Buffer,
    stamped: Buffer,
    check: u32,
    expected: u64,
}

impl Receipts {
    pub(crate) fn new(device: &OpenDevice) -> Self {
        let buffer = |words: u64, usage| {
            let usage = usage | BufferUsages::COPY_DST;
            let wanted =
                BufferDescriptor { label: None, size: 4 * words, usage, mapped_at_creation: false };
            device.handles.device.create_buffer(&wanted)
        };
        Self {
            stamp: buffer(1, BufferUsages::COPY_SRC),
            stamped: buffer(MOST_RECEIPTS, BufferUsages::MAP_READ),
            check: 1,
            expected: 0,
        }
    }

    /// Whether [`wait_and_check`](Self::wait_and_check) must come before the next submission.
    pub(crate) fn is_full(&self) -> bool {
        self.expected == MOST_RECEIPTS
    }

    /// Ends a submission's commands.
    pub(crate) fn sign(&mut self, device: &OpenDevice, encoder: &mut CommandEncoder) {
        if self.expected == 0 {
            device.handles.queue.write_buffer(&self.stamp, 0, &self.check.to_le_bytes());
        }
        encoder.copy_buffer_to_buffer(&self.stamp, 0, &self.stamped, 4 * self.expected, 4);
        self.expected += 1;
    }

    /// Waits for all that was submitted, and fails if any of it has left no receipt.
    pub(crate) fn wait_and_check(&mut self, device: &OpenDevice) -> Result<()> {
        let words = ..4 * std::mem::take(&mut self.expected);
        if words.end == 0 {
            return device.wait(None);
        }
        // A failure shows when the mapping is asked for.
        self.stamped.map_async(wgpu::MapMode::Read, words, drop);
        device.wait(None)?;
        let mapped = self.stamped.get_mapped_range(words).map_err(|error| device.failure(error))?;
        let is_whole = mapped.chunks(4).all(|word| word == self.check.to_le_bytes());
        drop(mapped);
        self.stamped.unmap();
        self.check = self.check.wrapping_add(1);
        if !is_whole {
            device.fail("the system stopped the GPU's work, for lack of memory or of time");
        }
        device.check()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Api, Options};

    #[test]
    fn a_submission_that_never_ran_is_noticed() {
        let device = match OpenDevice::open(Api::BUILT[0], 0, &Options::default()) {
            Ok(device) => device,
            Err(reason) => return eprintln!("skipped: {reason}"),
        };
        let mut receipts = Receipts::new(&device);
        let mut round = |runs: [bool; 3]| {
            for runs in runs {
                let mut encoder = device.handles.device.create_command_encoder(&Default::default());
                receipts.sign(&device, &mut encoder);
                device.handles.queue.submit(runs.then(|| encoder.finish()));
            }
            receipts.wait_and_check(&device)
        };
        round([true; 3]).unwrap();
        let error = round([true, false, true]).unwrap_err();
        assert!(error.to_string().contains("stopped the GPU's work"), "{error}");
    }
}

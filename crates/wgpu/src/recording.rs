//! The commands that have not been submitted yet, and their submission.

use std::mem;

use wgpu::{CommandEncoder, ComputePass, SubmissionIndex};

use crate::Api;
use crate::device::OpenDevice;
use crate::error::Result;
use crate::receipts::Receipts;

/// wgpu holds a copy of what is written until the device has taken it. At twice this, uploading waits.
const UPLOAD_BYTES: usize = 32 << 20;

pub(crate) struct Recording {
    // Before the encoder, which it locks.
    pass: Option<ComputePass<'static>>,
    encoder: Option<CommandEncoder>,
    /// Written since `earlier_uploads` were submitted.
    written: usize,
    earlier_uploads: Option<SubmissionIndex>,
    /// Vulkan has no need of them: it reports a lost device.
    receipts: Option<Receipts>,
}

impl Recording {
    pub(crate) fn new(device: &OpenDevice) -> Self {
        let receipts = (device.api != Api::Vulkan).then(|| Receipts::new(device));
        Self { pass: None, encoder: None, written: 0, earlier_uploads: None, receipts }
    }

    pub(crate) fn encoder(&mut self, device: &OpenDevice) -> &mut CommandEncoder {
        self.pass = None;
        self.encoder.get_or_insert_with(|| new_encoder(device))
    }

    pub(crate) fn pass(&mut self, device: &OpenDevice) -> &mut ComputePass<'static> {
        let pass = self.pass.take().unwrap_or_else(|| {
            self.encoder(device).begin_compute_pass(&Default::default()).forget_lifetime()
        });
        self.pass.insert(pass)
    }

    /// To be called before `bytes` are written. wgpu puts a write ahead of the next submission, so what
    /// is recorded is sent first.
    pub(crate) fn before_write(&mut self, device: &OpenDevice, bytes: usize) -> Result<()> {
        self.flush(device)?;
        self.written += bytes;
        Ok(())
    }

    /// The same, but it waits if the device has fallen behind.
    pub(crate) fn before_upload(&mut self, device: &OpenDevice, bytes: usize) -> Result<()> {
        if self.written > UPLOAD_BYTES {
            self.written = 0;
            let submitted = self.submit(device)?;
            if let Some(earlier) = mem::replace(&mut self.earlier_uploads, submitted) {
                device.wait(Some(earlier))?;
            }
        }
        self.before_write(device, bytes)
    }

    pub(crate) fn flush(&mut self, device: &OpenDevice) -> Result<()> {
        if self.encoder.is_some() {
            self.submit(device)?;
        }
        Ok(())
    }

    /// Submits all commands and writes, and waits for them.
    pub(crate) fn finish(&mut self, device: &OpenDevice) -> Result<()> {
        if mem::take(&mut self.written) > 0 || self.encoder.is_some() {
            self.submit(device)?;
        }
        match &mut self.receipts {
            Some(receipts) => receipts.wait_and_check(device),
            None => device.wait(None),
        }
    }

    fn submit(&mut self, device: &OpenDevice) -> Result<Option<SubmissionIndex>> {
        device.check()?;
        self.pass = None;
        let mut encoder = self.encoder.take().unwrap_or_else(|| new_encoder(device));
        if let Some(receipts) = &mut self.receipts {
            if receipts.is_full() {
                receipts.wait_and_check(device)?;
            }
            receipts.sign(device, &mut encoder);
        }
        Ok(device.handles.queue.submit([encoder.finish()]))
    }
}

fn new_encoder(device: &OpenDevice) -> CommandEncoder {
    device.handles.device.create_command_encoder(&Default::default())
}

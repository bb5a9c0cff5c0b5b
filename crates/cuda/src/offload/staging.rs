//! Memory on the card that records are uploaded to while kernels run.

use std::ops::Range;

use ninfer_program::HostWorkers;

use super::records::Records;
use crate::CudaError;
use crate::driver::{CudaStream, HostRegion, Ptr};

/// The least size of the bounce buffer.
pub(super) const BOUNCE_BYTES: usize = 16 << 20;

/// A buffer, and the stream that fills it. Its owner declares it before the records that it reads, so
/// that it is dropped first, which waits for the stream.
pub(super) struct Staging {
    stream: CudaStream,
    pub(super) start: Ptr,
    pub(super) bytes: usize,
    /// Pinned memory that pageable records pass through. The driver would copy them on one thread,
    /// at a fraction of the link's rate.
    pub(super) bounce: HostRegion,
}

impl Staging {
    /// Make it before any records are pinned, so that the system can still spare the bounce buffer.
    pub(super) fn new(
        main: &CudaStream,
        start: Ptr,
        bytes: usize,
        bounce_bytes: usize,
    ) -> Result<Self, CudaError> {
        let mut bounce = HostRegion::new(bounce_bytes)?;
        bounce.pin_if_spared(&main.context);
        Ok(Self { stream: CudaStream::new(&main.context)?, start, bytes, bounce })
    }

    /// Starts to copy some parts of the records, one after another, to the start of the buffer. If
    /// they are pageable, the call lasts nearly as long as the upload.
    pub(super) fn upload(
        &mut self,
        records: &Records,
        parts: impl IntoIterator<Item = Range<usize>>,
        workers: &mut dyn HostWorkers,
    ) -> Result<(), CudaError> {
        let is_bounced = !records.is_pinned() && self.bounce.card_address().is_some();
        if is_bounced {
            // An earlier upload may still be reading either half.
            self.stream.wait()?;
        }
        let half_bytes = self.bounce.bytes().len() / 2;
        let mut halves = [0, half_bytes].into_iter().cycle();
        let mut at = 0;
        for part in parts {
            assert!(at + part.len() <= self.bytes);
            let to = self.start.offset(at);
            at += part.len();
            if !is_bounced {
                // SAFETY: records never change once they are packed, and they outlive this stream.
                unsafe { records.region.start_upload(&self.stream, part, to) }?;
                continue;
            }
            let pieces = records.region.bytes()[part].chunks(half_bytes).enumerate();
            for ((index, piece), half) in pieces.zip(&mut halves) {
                let place = half..half + piece.len();
                workers.copy(&mut self.bounce.bytes_mut()[place.clone()], piece);
                // The other half is filled next, so its upload must have ended.
                self.stream.wait()?;
                // SAFETY: this half is left alone until the wait after the next piece.
                unsafe {
                    self.bounce.start_upload(&self.stream, place, to.offset(index * half_bytes))
                }?;
            }
        }
        Ok(())
    }

    /// Has `main` wait for the uploads so far, before `read` launches what reads them. Later uploads
    /// then wait for that, and for nothing after it.
    pub(super) fn hand_over(
        &self,
        main: &CudaStream,
        read: impl FnOnce() -> Result<(), CudaError>,
    ) -> Result<(), CudaError> {
        main.follow(&self.stream)?;
        read()?;
        self.stream.follow(main)
    }

    pub(super) fn wait(&self) -> Result<(), CudaError> {
        self.stream.wait()
    }
}

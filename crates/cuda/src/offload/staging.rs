//! Memory on the card that records are uploaded to while kernels run.

use std::ops::Range;

use super::records::Records;
use crate::CudaError;
use crate::driver::{CudaStream, Ptr};

/// A buffer, and the stream that fills it. Its owner declares it before the records that it reads, so
/// that it is dropped first, which waits for the stream.
pub(super) struct Staging {
    stream: CudaStream,
    pub(super) start: Ptr,
    pub(super) bytes: usize,
}

impl Staging {
    pub(super) fn new(main: &CudaStream, start: Ptr, bytes: usize) -> Result<Self, CudaError> {
        Ok(Self { stream: CudaStream::new(&main.context)?, start, bytes })
    }

    /// Starts to copy some `bytes` of the records to byte `at` of the buffer.
    pub(super) fn upload(
        &self,
        records: &Records,
        bytes: Range<usize>,
        at: usize,
    ) -> Result<(), CudaError> {
        assert!(at + bytes.len() <= self.bytes);
        // SAFETY: records never change once they are packed, and they outlive this stream.
        unsafe { records.region.start_upload(&self.stream, bytes, self.start.offset(at)) }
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

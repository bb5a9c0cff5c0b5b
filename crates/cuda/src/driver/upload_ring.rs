//! Host buffers through which several threads upload at once.

use std::sync::Arc;

use super::{CudaContext, CudaStream, HostRegion, Ptr};
use crate::CudaError;

/// Streams take memory on the card, so threads beyond this number share them.
const MAX_STREAMS: usize = 16;

/// Two buffers for each thread, which fills one while the card reads the other.
pub(crate) struct UploadRing {
    /// Dropped before the region, which waits for their copies.
    streams: Vec<CudaStream>,
    region: HostRegion,
    buffer_words: usize,
}

impl UploadRing {
    /// It is pageable until [`pin_if_spared`](Self::pin_if_spared) succeeds.
    pub(crate) fn new(
        context: &Arc<CudaContext>,
        threads: usize,
        buffer_bytes: usize,
    ) -> Result<Self, CudaError> {
        let buffer_words = buffer_bytes.div_ceil(4);
        let streams = (0..threads.min(MAX_STREAMS)).map(|_| CudaStream::new(context));
        Ok(Self {
            streams: streams.collect::<Result<_, _>>()?,
            region: HostRegion::new(threads * 2 * 4 * buffer_words)?,
            buffer_words,
        })
    }

    /// The driver copies pageable memory on one thread, at a fraction of the link's rate.
    pub(crate) fn pin_if_spared(&mut self) {
        self.region.pin_if_spared(&self.streams[0].context);
    }

    pub(crate) fn is_pinned(&self) -> bool {
        self.region.card_address().is_some()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.region.bytes().len()
    }

    /// Gives `write` a writer for each thread, and then waits for all their copies.
    pub(crate) fn write_with<T>(
        mut self,
        write: impl FnOnce(Vec<RingWriter<'_>>) -> Result<T, CudaError>,
    ) -> Result<T, CudaError> {
        let words: &mut [u32] = bytemuck::cast_slice_mut(self.region.bytes_mut());
        let pairs = words.chunks_exact_mut(2 * self.buffer_words);
        let writers = pairs.zip(self.streams.iter().cycle()).map(|(pair, stream)| RingWriter {
            stream,
            buffers: pair.split_at_mut(self.buffer_words).into(),
        });
        let written = write(writers.collect())?;
        self.streams.iter().try_for_each(CudaStream::wait)?;
        Ok(written)
    }
}

/// One thread's part of a ring.
pub(crate) struct RingWriter<'a> {
    stream: &'a CudaStream,
    /// No copy is reading the first.
    buffers: [&'a mut [u32]; 2],
}

impl RingWriter<'_> {
    /// Has `fill` overwrite `count` words, which must fit a buffer, and starts to copy them.
    pub(crate) fn write(
        &mut self,
        to: Ptr,
        count: usize,
        fill: impl FnOnce(&mut [u32]),
    ) -> Result<(), CudaError> {
        fill(&mut self.buffers[0][..count]);
        // The other buffer is filled next. Its copy has usually ended long ago.
        self.stream.wait()?;
        self.buffers.swap(0, 1);
        // SAFETY: this buffer is left alone until the next call has waited for the stream, and the
        // ring waits for it before the region is freed.
        unsafe { self.stream.start_upload(to, self.buffers[1].as_ptr().cast(), 4 * count) }
    }
}

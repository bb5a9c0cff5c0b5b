//! Carries activations to the processor and back.

use crate::CudaError;
use crate::driver::{CudaStream, HostRegion, Kernel, KernelParameters, LaunchConfig, Ptr};
use crate::loader::Loader;
use crate::step::CardStep;

const THREADS: usize = 512;

#[derive(Clone, Copy)]
#[repr(C)]
struct CopyParameters {
    to: Ptr,
    from: Ptr,
    pieces: u64,
}

// SAFETY: it mirrors `CopyParameters` of fetch.cu, and `RowLink` checks each size against its memory.
unsafe impl KernelParameters for CopyParameters {}

/// The bytes of the rows that go to the processor, and of those that it computes. Each is a multiple
/// of 16.
#[derive(Clone, Copy, Default)]
pub(super) struct RowSizes {
    pub(super) inputs: usize,
    pub(super) results: usize,
}

impl RowSizes {
    pub(super) fn max(self, other: Self) -> Self {
        Self { inputs: self.inputs.max(other.inputs), results: self.results.max(other.results) }
    }
}

/// Host memory for one op's inputs and results. The host touches it only after the card has said, or
/// been waited for to know, that it has finished with it.
pub(super) struct RowLink {
    /// The inputs, and then the results.
    region: HostRegion,
    room: RowSizes,
    copy: Kernel<CopyParameters>,
}

impl RowLink {
    pub(super) fn new(
        loader: &Loader,
        stream: &CudaStream,
        room: RowSizes,
    ) -> Result<Self, CudaError> {
        let room = RowSizes { inputs: room.inputs.next_multiple_of(64), ..room };
        let mut region = HostRegion::new(room.inputs + room.results)?;
        if room.inputs > 0 {
            region.pin(&stream.context);
        }
        Ok(Self { region, room, copy: loader.kernel("offload", "offload_copy")? })
    }

    /// Where kernels find the inputs and the results, if they can.
    pub(super) fn card_addresses(&self) -> Option<[Ptr; 2]> {
        self.region.card_address().map(|start| [start, start.offset(self.room.inputs)])
    }

    /// The start of the inputs and of the results.
    pub(super) fn rows(&mut self, sizes: RowSizes) -> (&mut [u8], &mut [u8]) {
        let (inputs, results) = self.region.bytes_mut().split_at_mut(self.room.inputs);
        (&mut inputs[..sizes.inputs], &mut results[..sizes.results])
    }

    /// Fetches the inputs, and what the results start from if they are added to. It waits for them.
    pub(super) fn receive(
        &mut self,
        step: &CardStep,
        sizes: RowSizes,
        inputs: Ptr,
        results: Option<Ptr>,
    ) -> Result<(), CudaError> {
        let addresses = self.card_addresses();
        let (host_inputs, host_results) = self.rows(sizes);
        let Some([to_inputs, to_results]) = addresses else {
            step.stream.download(host_inputs, inputs)?;
            return results.map_or(Ok(()), |from| step.stream.download(host_results, from));
        };
        self.launch_copy(step, to_inputs, inputs, sizes.inputs)?;
        if let Some(from) = results {
            self.launch_copy(step, to_results, from, sizes.results)?;
        }
        step.stream.wait()
    }

    /// Enqueues a copy of the results to the card.
    pub(super) fn send(
        &mut self,
        step: &CardStep,
        sizes: RowSizes,
        to: Ptr,
    ) -> Result<(), CudaError> {
        let addresses = self.card_addresses();
        let (_, results) = self.rows(sizes);
        match addresses {
            Some([_, from]) => self.launch_copy(step, to, from, sizes.results),
            None => step.stream.upload(to, results),
        }
    }

    fn launch_copy(
        &self,
        step: &CardStep,
        to: Ptr,
        from: Ptr,
        bytes: usize,
    ) -> Result<(), CudaError> {
        let pieces = bytes / 16;
        let launch = LaunchConfig::new([pieces.div_ceil(THREADS) as u32, 1, 1], THREADS as u32);
        step.launch(&self.copy, launch, &CopyParameters { to, from, pieces: pieces as u64 })
    }
}

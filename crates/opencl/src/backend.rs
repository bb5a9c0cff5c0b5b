//! The back end.

use std::sync::Arc;

use ninfer_gpu::{Allocation, Device, GemmShape, Kernel, Queue, Tile, Tuning};
use ninfer_host::free_host_memory;
use ninfer_program::{Backend, Capacity, Error, Executor, Program, Support, limits};
use ninfer_weights::Format;

use crate::device::OpenDevice;
use crate::queue::ClQueue;
use crate::{DeviceInfo, OpenClError, Options, devices, kernels, shapes};

/// OpenCL cannot say what the driver and the desktop hold of a card's memory, so this share is left.
const RESERVED_SHARE: u64 = 16;

/// One OpenCL device.
#[derive(Clone)]
pub struct OpenCl(pub(crate) Arc<OpenDevice>);

impl OpenCl {
    /// What it can run.
    pub const SUPPORT: Support =
        Support { backend: "opencl", lacks: limits::exceeded_by, has_kernels: kernels::can_decode };

    /// Opens a device by its place in [`devices`](crate::devices). `None` takes the best GPU, or
    /// else the first device.
    pub fn open(device: Option<usize>) -> Result<Self, OpenClError> {
        Self::open_with(device, Options::default())
    }

    /// [`open`](Self::open), with other than the default options.
    pub fn open_with(device: Option<usize>, options: Options) -> Result<Self, OpenClError> {
        Ok(Self(Arc::new(OpenDevice::open(devices::choose(device)?, options)?)))
    }

    /// The device that was opened.
    pub fn device(&self) -> &DeviceInfo {
        &self.0.info
    }
}

impl Backend for OpenCl {
    fn description(&self) -> String {
        let OpenDevice { info, abilities, .. } = &*self.0;
        let sub_groups = if abilities.sub_groups { ", sub-groups" } else { "" };
        let half = if abilities.half { ", fp16" } else { "" };
        format!("opencl ({}{sub_groups}{half})", info.name)
    }

    fn support(&self) -> Support {
        Self::SUPPORT
    }

    fn free_memory(&self) -> Result<u64, Error> {
        let OpenDevice { info, shares_memory, .. } = &*self.0;
        let unused = info.memory.saturating_sub(self.0.allocated());
        if !shares_memory {
            return Ok(unused.saturating_sub(info.memory / RESERVED_SHARE));
        }
        Ok(unused.min(free_host_memory()))
    }

    fn pins_host_memory(&self) -> bool {
        self.0.shares_memory
    }

    fn footprint(&self, program: &Program, capacity: &Capacity) -> u64 {
        ninfer_gpu::footprint(self, &Self::SUPPORT.widen(program), capacity)
    }

    /// Longer steps gain little, and a GPU that draws the desktop is reset if a kernel takes too long.
    fn preferred_step_tokens(&self) -> usize {
        if self.0.shares_memory { 128 } else { 512 }
    }

    fn load(
        &self,
        program: &Program,
        capacity: &Capacity,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Box<dyn Executor>, Error> {
        Self::SUPPORT.check(program, &[])?;
        ninfer_gpu::load(self, &Self::SUPPORT.widen(program), capacity, progress)
    }
}

impl Device for OpenCl {
    fn name(&self) -> &str {
        &self.0.info.name
    }

    fn tuning(&self) -> Tuning {
        self.0.tuning
    }

    fn tiles(&self, _: &[Format]) -> &'static [Tile] {
        shapes::tiles(&self.0.abilities)
    }

    fn gemm_shape(&self, tile: Tile, format: Format, chunks: usize) -> GemmShape {
        shapes::gemm_shape(&self.0.abilities, self.0.tuning.group, tile, format, chunks)
    }

    fn footprint(&self, allocations: &[Allocation]) -> u64 {
        allocations.iter().fold(0, |bytes, allocation| bytes.saturating_add(allocation.bytes))
    }

    fn open_queue(
        &self,
        kernels: &[Kernel],
        allocations: &[Allocation],
    ) -> Result<Box<dyn Queue>, Error> {
        Ok(Box::new(ClQueue::new(&self.0, kernels, allocations)?))
    }
}

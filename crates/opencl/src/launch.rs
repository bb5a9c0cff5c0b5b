//! Queues a step's kernels and writes. Nothing here waits for the device.

use std::ptr;

use bytemuck::Pod;
use opencl3::kernel::Kernel;

use crate::device::ClBuffer;
use crate::error::Result;
use crate::queue::InOrderQueue;

/// A driver may hold commands back until it is flushed, and the device would wait for the whole step
/// to be queued.
const LAUNCHES_PER_FLUSH: usize = 32;

/// Names one of a plan's allocations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct MemoryId(pub(crate) usize);

/// Names one of a plan's kernels.
#[derive(Clone, Copy, Debug)]
pub(crate) struct KernelId {
    pub(crate) index: usize,
    /// The work-items in each of its groups.
    pub(crate) group: usize,
}

impl KernelId {
    /// The groups that give one work-item to each of `items`.
    pub(crate) fn groups(self, items: usize) -> usize {
        items.div_ceil(self.group)
    }
}

/// A plan's kernels and allocations on the device, with the queue that uses them.
pub(crate) struct Launcher {
    // First, so that dropping it waits for the device before any memory goes.
    pub(crate) queue: InOrderQueue,
    kernels: Vec<Kernel>,
    memory: Vec<ClBuffer>,
    /// Launches since the last flush.
    unflushed: usize,
}

impl Launcher {
    pub(crate) fn new(queue: InOrderQueue, kernels: Vec<Kernel>, memory: Vec<ClBuffer>) -> Self {
        Self { queue, kernels, memory, unflushed: 0 }
    }

    pub(crate) fn memory(&self, id: MemoryId) -> &ClBuffer {
        &self.memory[id.0]
    }

    /// Queues a write of `words` from byte `start` on.
    pub(crate) fn write(&mut self, id: MemoryId, start: usize, words: Vec<u32>) -> Result<()> {
        self.queue.start_write(&self.memory[id.0], start, words)
    }

    /// Queues a kernel, unless there are no groups.
    pub(crate) fn launch(
        &mut self,
        id: KernelId,
        groups: [usize; 3],
        arguments: &[&dyn Argument],
    ) -> Result<()> {
        if groups.contains(&0) {
            return Ok(());
        }
        let kernel = &self.kernels[id.index];
        for (index, argument) in (0..).zip(arguments) {
            argument.set(kernel, index, &self.memory)?;
        }
        // SAFETY: the plan sized each allocation for the capacity, and `StepRules` has held the step,
        // with every token, page and slot that it names, to that capacity.
        unsafe { self.queue.launch(kernel, id.group, groups) }?;
        self.unflushed += 1;
        if self.unflushed == LAUNCHES_PER_FLUSH {
            self.flush()?;
        }
        Ok(())
    }

    /// Has the device start on what is queued.
    pub(crate) fn flush(&mut self) -> Result<()> {
        self.unflushed = 0;
        self.queue.flush()
    }
}

/// What a kernel can be given.
pub(crate) trait Argument {
    fn set(&self, kernel: &Kernel, index: u32, memory: &[ClBuffer]) -> Result<()>;
}

/// Numbers, or a struct of them.
pub(crate) struct ByValue<T>(pub(crate) T);

impl<T: Pod> Argument for ByValue<T> {
    fn set(&self, kernel: &Kernel, index: u32, _: &[ClBuffer]) -> Result<()> {
        // SAFETY: it is plain data, whose size the driver checks against the parameter's.
        Ok(unsafe { kernel.set_arg(index, &self.0) }?)
    }
}

/// A `uint`.
impl Argument for usize {
    fn set(&self, kernel: &Kernel, index: u32, memory: &[ClBuffer]) -> Result<()> {
        ByValue(*self as u32).set(kernel, index, memory)
    }
}

/// A pointer that may be null.
impl Argument for Option<MemoryId> {
    fn set(&self, kernel: &Kernel, index: u32, memory: &[ClBuffer]) -> Result<()> {
        let handle = self.map_or(ptr::null_mut(), |id| memory[id.0].handle());
        // SAFETY: the handle is null, which OpenCL allows for a buffer, or lives as long as the kernel.
        Ok(unsafe { kernel.set_arg(index, &handle) }?)
    }
}

impl Argument for MemoryId {
    fn set(&self, kernel: &Kernel, index: u32, memory: &[ClBuffer]) -> Result<()> {
        Some(*self).set(kernel, index, memory)
    }
}

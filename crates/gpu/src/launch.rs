//! Queues a step's kernels, and decides when they are sent to the device. Nothing here waits for it.

use bytemuck::Pod;
use ninfer_program::Error;

use crate::{Queue, Tuning};

/// Without a flush, the device would wait for the whole step to be queued.
const LAUNCHES_PER_FLUSH: usize = 32;

/// Names one of a plan's allocations, by its place in their list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MemoryId(pub usize);

/// Names one of a plan's kernels.
#[derive(Clone, Copy, Debug)]
pub(crate) struct KernelId(pub(crate) usize);

pub(crate) struct Launcher {
    pub(crate) queue: Box<dyn Queue>,
    pub(crate) tuning: Tuning,
    /// Since the last flush.
    launches: usize,
    /// The multiplications of those launches.
    work: u64,
}

impl Launcher {
    pub(crate) fn new(queue: Box<dyn Queue>, tuning: Tuning) -> Self {
        Self { queue, tuning, launches: 0, work: 0 }
    }

    /// Queues a kernel, unless there are no groups.
    pub(crate) fn launch(
        &mut self,
        kernel: KernelId,
        groups: [usize; 3],
        arguments: &[&dyn Argument],
    ) -> Result<(), Error> {
        if groups.contains(&0) {
            return Ok(());
        }
        // SAFETY: the plan sized each allocation for the capacity, and `StepRules` has held the step,
        // with every token, page and slot that it names, to that capacity.
        unsafe { self.queue.launch(kernel.0, groups, arguments) }?;
        self.launches += 1;
        if self.launches == LAUNCHES_PER_FLUSH {
            self.flush()?;
        }
        Ok(())
    }

    /// Queues a kernel that has a work-item for each of the first of `counts`.
    pub(crate) fn launch_items(
        &mut self,
        kernel: KernelId,
        [items, y, z]: [usize; 3],
        arguments: &[&dyn Argument],
    ) -> Result<(), Error> {
        self.launch(kernel, [self.tuning.groups(items), y, z], arguments)
    }

    /// Cuts `count` pieces of `work` multiplications each into runs that are short enough to send at
    /// once, and has `launch` queue each run from its first piece and their number.
    pub(crate) fn in_short_runs(
        &mut self,
        count: usize,
        work: u64,
        mut launch: impl FnMut(&mut Self, usize, usize) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let most = self.tuning.launch_work;
        let runs = (count as u64 * work).div_ceil(most).max(1);
        let each = (count as u64).div_ceil(runs).max(1) as usize;
        for first in (0..count).step_by(each) {
            let pieces = each.min(count - first);
            if self.work + pieces as u64 * work > most {
                self.flush()?;
            }
            self.work += pieces as u64 * work;
            launch(self, first, pieces)?;
        }
        Ok(())
    }

    /// Has the device start on what is queued.
    pub(crate) fn flush(&mut self) -> Result<(), Error> {
        self.launches = 0;
        self.work = 0;
        self.queue.flush()
    }
}

/// What a kernel can be given.
pub trait Argument {
    /// As the API needs it.
    fn passed(&self) -> Passed<'_>;
}

/// One argument of a kernel.
pub enum Passed<'a> {
    /// An allocation, or none where the kernel can do without.
    Memory(Option<MemoryId>),
    /// A number.
    Word(u32),
    /// A struct of 32-bit numbers.
    Words(&'a [u32]),
}

/// A struct of 32-bit numbers.
#[derive(Clone, Copy)]
pub(crate) struct ByValue<T>(pub(crate) T);

impl<T: Pod> Argument for ByValue<T> {
    fn passed(&self) -> Passed<'_> {
        Passed::Words(bytemuck::cast_slice(std::slice::from_ref(&self.0)))
    }
}

impl Argument for usize {
    fn passed(&self) -> Passed<'_> {
        Passed::Word(*self as u32)
    }
}

impl Argument for f32 {
    fn passed(&self) -> Passed<'_> {
        Passed::Word(self.to_bits())
    }
}

impl Argument for Option<MemoryId> {
    fn passed(&self) -> Passed<'_> {
        Passed::Memory(*self)
    }
}

impl Argument for MemoryId {
    fn passed(&self) -> Passed<'_> {
        Passed::Memory(Some(*self))
    }
}

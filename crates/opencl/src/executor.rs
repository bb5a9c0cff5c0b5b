//! A plan on its device.

use std::cell::Cell;
use std::ptr;
use std::sync::Arc;

use bytemuck::Pod;
use ninfer_program::{Error, Executor, Op, Program, Selection, Span, StepRules};
use opencl3::kernel::Kernel;
use rayon::prelude::*;

use crate::device::{Device, Memory};
use crate::error::Result;
use crate::plan::{Entry, Mem, Plan, Stage, Table};
use crate::queue::Queue;
use crate::step::Step;
use crate::{select, upload};

/// A driver may hold commands back until it is flushed, and the device would wait for the whole step
/// to be queued.
const LAUNCHES_PER_FLUSH: usize = 32;

pub(crate) struct Loaded {
    rules: StepRules,
    stages: Vec<Stage>,
    slots: Vec<(Mem, usize)>,
    step: Mem,
    logits: Table,
    vocab: usize,
    /// Kept between steps, like `host_logits`, only to save allocating them.
    table: Vec<u32>,
    host_logits: Vec<f32>,
    queue: Queue,
    kernels: Vec<Kernel>,
    memory: Vec<Memory>,
}

impl Loaded {
    pub(crate) fn new(
        device: &Arc<Device>,
        program: &Program,
        plan: Plan,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Self, Error> {
        let Some(Op::Select(select)) = program.ops().last() else {
            unreachable!("a program ends with its selection")
        };
        upload::check_sizes(device, &plan.allocations)?;
        let kernels = plan.kernels.par_iter().map(|(variant, name)| device.kernel(variant, name));
        let kernels = kernels.collect::<Result<_>>()?;
        let queue = Queue::new(device)?;
        Ok(Self {
            memory: upload::upload(device, &queue, &plan.allocations, progress)?,
            rules: StepRules::new(program, &plan.capacity),
            logits: plan.buffer(select.logits),
            vocab: select.vocab,
            stages: plan.stages,
            slots: plan.slots,
            step: plan.step,
            table: Vec::new(),
            host_logits: Vec::new(),
            queue,
            kernels,
        })
    }
}

impl Executor for Loaded {
    fn run(&mut self, spans: &[Span<'_>]) -> Result<Vec<Selection>, Error> {
        self.rules.check(spans)?;
        let step = Step::new(spans, &mut self.table);
        self.queue.write(&self.memory[self.step.0], 0, &self.table)?;
        let run = Run { step, loaded: self, launches: Cell::new(0) };
        self.stages.iter().try_for_each(|stage| stage(&run))?;
        if step.picks == 0 {
            self.queue.finish()?;
            return Ok(Vec::new());
        }

        let stride = self.logits.stride();
        self.host_logits.resize(step.picks * stride, 0.0);
        self.queue.read(&self.memory[self.logits.mem.0], &mut self.host_logits)?;
        let picks: Vec<_> = spans.iter().flat_map(|span| span.picks).collect();
        let rows = self.host_logits.par_chunks_mut(stride).zip(picks);
        Ok(rows.map(|(row, pick)| select::answer(&mut row[..self.vocab], pick)).collect())
    }

    fn copy_state(&mut self, from: u32, to: u32) -> Result<(), Error> {
        self.rules.check_slot(from)?;
        self.rules.check_slot(to)?;
        for &(mem, bytes) in self.slots.iter().filter(|_| from != to) {
            let [from, to] = [from, to].map(|slot| slot as usize * bytes);
            self.queue.copy(&self.memory[mem.0], from, to, bytes)?;
        }
        Ok(())
    }
}

/// A step that is being queued.
pub(crate) struct Run<'a> {
    pub(crate) step: Step,
    loaded: &'a Loaded,
    launches: Cell<usize>,
}

impl Run<'_> {
    /// Queues a kernel, unless there are no groups.
    pub(crate) fn launch(
        &self,
        entry: Entry,
        groups: [usize; 3],
        arguments: &[&dyn Argument],
    ) -> Result<()> {
        if groups.contains(&0) {
            return Ok(());
        }
        let Loaded { queue, kernels, memory, .. } = self.loaded;
        let kernel = &kernels[entry.index];
        for (index, argument) in (0..).zip(arguments) {
            argument.set(kernel, index, memory)?;
        }
        // SAFETY: the plan sized each allocation for the capacity, and `StepRules` has held the step,
        // with every token, page and slot that it names, to that capacity.
        unsafe { queue.launch(kernel, entry.group, groups) }?;
        self.launches.update(|launches| launches + 1);
        if self.launches.get().is_multiple_of(LAUNCHES_PER_FLUSH) { queue.flush() } else { Ok(()) }
    }
}

/// What a kernel can be given.
pub(crate) trait Argument {
    fn set(&self, kernel: &Kernel, index: u32, memory: &[Memory]) -> Result<()>;
}

/// Numbers, or a struct of them.
pub(crate) struct Value<T>(pub(crate) T);

impl<T: Pod> Argument for Value<T> {
    fn set(&self, kernel: &Kernel, index: u32, _: &[Memory]) -> Result<()> {
        // SAFETY: it is plain data, whose size the driver checks against the parameter's.
        Ok(unsafe { kernel.set_arg(index, &self.0) }?)
    }
}

/// A `uint`.
impl Argument for usize {
    fn set(&self, kernel: &Kernel, index: u32, memory: &[Memory]) -> Result<()> {
        Value(*self as u32).set(kernel, index, memory)
    }
}

/// A pointer that may be null.
impl Argument for Option<Mem> {
    fn set(&self, kernel: &Kernel, index: u32, memory: &[Memory]) -> Result<()> {
        let handle = self.map_or(ptr::null_mut(), |mem| memory[mem.0].handle());
        // SAFETY: the handle is null, which OpenCL allows for a buffer, or lives as long as the kernel.
        Ok(unsafe { kernel.set_arg(index, &handle) }?)
    }
}

impl Argument for Mem {
    fn set(&self, kernel: &Kernel, index: u32, memory: &[Memory]) -> Result<()> {
        Some(*self).set(kernel, index, memory)
    }
}

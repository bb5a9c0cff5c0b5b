//! A plan on its device.

use std::cell::Cell;
use std::ptr;
use std::sync::Arc;

use bytemuck::Pod;
use ninfer_host::free_host_memory;
use ninfer_program::{
    Error, Executor, InFlight, LogitsOutput, Pass, Program, Span, StepRules, SwapBytes, SwapSpace,
    Transfer,
};
use opencl3::kernel::Kernel;
use rayon::prelude::*;

use crate::device::{Device, Memory};
use crate::error::Result;
use crate::plan::{Entry, Mem, Parts, Plan, Stage};
use crate::queue::Queue;
use crate::spill::{Places, bytes};
use crate::step::Step;
use crate::upload;

/// A driver may hold commands back until it is flushed, and the device would wait for the whole step
/// to be queued.
const LAUNCHES_PER_FLUSH: usize = 32;

pub(crate) struct Loaded {
    rules: StepRules,
    stages: Vec<Stage>,
    draft_stage: usize,
    pages: Parts,
    slots: Parts,
    /// `None` where the device computes from the host's memory.
    places: Option<Places>,
    step: Mem,
    in_flight: InFlight<Vec<LogitsOutput>>,
    /// Kept between steps only to save allocating it.
    table: Vec<u32>,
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
        upload::check_sizes(device, &plan.allocations)?;
        let kernels = plan.kernels.par_iter().map(|(variant, name)| device.kernel(variant, name));
        let kernels = kernels.collect::<Result<_>>()?;
        let queue = Queue::new(device)?;
        Ok(Self {
            memory: upload::upload(device, &queue, &plan.allocations, progress)?,
            rules: StepRules::new(program, &plan.capacity),
            stages: plan.stages,
            draft_stage: plan.draft_stage,
            pages: plan.pages,
            slots: plan.slots,
            places: device.spills.then(Places::default),
            step: plan.step,
            in_flight: InFlight::default(),
            table: Vec::new(),
            queue,
            kernels,
        })
    }
}

impl Loaded {
    fn compute(&mut self, pass: Pass, spans: &[Span<'_>]) -> Result<Vec<LogitsOutput>, Error> {
        self.rules.check(pass, spans)?;
        let step = Step::new(spans, &mut self.table);
        self.queue.write(&self.memory[self.step.0], 0, &self.table)?;
        let run =
            Run { step, spans, selections: Cell::default(), loaded: self, launches: Cell::new(0) };
        let (main, draft) = self.stages.split_at(self.draft_stage);
        if pass == Pass::Main { main } else { draft }.iter().try_for_each(|stage| stage(&run))?;
        self.queue.finish()?;
        Ok(run.selections.take())
    }
}

impl Executor for Loaded {
    fn submit(&mut self, pass: Pass, spans: &[Span<'_>]) -> Result<(), Error> {
        self.in_flight.check_idle()?;
        let outputs = self.compute(pass, spans)?;
        self.in_flight.set(outputs);
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<LogitsOutput>, Error> {
        self.in_flight.take()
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

    fn swap_bytes(&self) -> Option<SwapBytes> {
        self.places.as_ref()?;
        Some(SwapBytes { page: bytes(&self.pages) as u64, slot: bytes(&self.slots) as u64 })
    }

    fn reserve_swap(&mut self, wanted: SwapSpace) -> Option<SwapSpace> {
        let places = self.places.as_mut()?;
        *places = Places::default();
        *places = Places::new(wanted, [&self.pages, &self.slots], free_host_memory());
        Some(places.reserved())
    }

    fn swap(&mut self, transfers: &[Transfer]) -> Result<(), Error> {
        let Some(places) = &mut self.places else {
            return Err(Error::Step("no host memory is set aside".into()));
        };
        self.rules.check_transfers(transfers, places.reserved())?;
        for transfer in transfers {
            places.copy(transfer, [&self.pages, &self.slots], &self.queue, &self.memory)?;
        }
        Ok(())
    }
}

/// A step that is being queued.
pub(crate) struct Run<'a> {
    pub(crate) step: Step,
    pub(crate) spans: &'a [Span<'a>],
    /// The pass's last stage leaves the answers here.
    pub(crate) selections: Cell<Vec<LogitsOutput>>,
    loaded: &'a Loaded,
    launches: Cell<usize>,
}

impl Run<'_> {
    pub(crate) fn queue(&self) -> &Queue {
        &self.loaded.queue
    }

    pub(crate) fn memory(&self, mem: Mem) -> &Memory {
        &self.loaded.memory[mem.0]
    }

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

//! A plan on its device. One in-order queue carries all of its work.

use ninfer_host::free_host_memory;
use ninfer_program::{
    Buffer, Capacity, Error, Executor, InFlight, LogitsOutput, Pass, Program, Span, StepRules,
    Stored, SwapBytes, SwapSpace, Transfer,
};

use crate::launch::{Launcher, MemoryId};
use crate::ops::{self, PassPlan, PendingOutputs, ProgramPlan};
use crate::plan::{CachePools, DeviceRows};
use crate::step::StepTable;
use crate::swap::SwapPlaces;
use crate::{Device, Read, upload};

const PAST_ANY_MEMORY: u64 = 1 << 50;

/// [`Backend::footprint`](ninfer_program::Backend::footprint), of a program whose formats the device
/// has kernels for.
pub fn footprint(device: &dyn Device, program: &Program, capacity: &Capacity) -> u64 {
    let allocations = ops::plan(device, program, capacity).resources.allocations;
    // Caches are sized by asking for footprints, and must stop growing where they could not be loaded.
    let limit = device.tuning().max_allocation;
    let is_too_large = allocations.iter().any(|it| it.is_cache() && it.bytes > limit);
    device.footprint(&allocations).max(if is_too_large { PAST_ANY_MEMORY } else { 0 })
}

/// [`Backend::load`](ninfer_program::Backend::load), of such a program.
pub fn load(
    device: &dyn Device,
    program: &Program,
    capacity: &Capacity,
    progress: &(dyn Fn(u64) + Sync),
) -> Result<Box<dyn Executor>, Error> {
    let ProgramPlan { resources, main, mtp } = ops::plan(device, program, capacity);
    upload::check_sizes(device, &resources.allocations)?;
    // All memory is taken first, so that a model that does not fit is refused before a weight is read.
    let mut queue = device.open_queue(&resources.kernels, &resources.allocations)?;
    upload::upload(&*queue, &resources.allocations, progress)?;
    queue.finish()?;
    Ok(Box::new(GpuExecutor {
        rules: StepRules::new(program, capacity),
        launcher: Launcher::new(queue, resources.tuning),
        main,
        mtp,
        step_table: resources.step_table,
        buffers: resources.buffers,
        pools: resources.pools,
        places: resources.tuning.swaps.then(SwapPlaces::default),
        in_flight: InFlight::default(),
    }))
}

struct GpuExecutor {
    rules: StepRules,
    launcher: Launcher,
    main: PassPlan,
    mtp: Option<PassPlan>,
    step_table: MemoryId,
    buffers: Vec<DeviceRows>,
    pools: CachePools,
    /// `None` where the device computes from the host's memory.
    places: Option<SwapPlaces>,
    /// A stage that is not the last has no outputs.
    in_flight: InFlight<Option<PendingOutputs>>,
}

impl Executor for GpuExecutor {
    fn submit(&mut self, pass: Pass, spans: &[Span<'_>]) -> Result<(), Error> {
        self.in_flight.check_idle()?;
        self.rules.check(pass, spans)?;
        let pass = match pass {
            Pass::Main => &self.main,
            Pass::Mtp => self.mtp.as_ref().expect("the rules refuse a pass that is absent"),
        };
        let step = StepTable::new(spans, pass.inputs);
        self.launcher.queue.write(self.step_table, 0, step.words())?;
        let pending = pass.enqueue(&mut self.launcher, &step)?;
        self.launcher.flush()?;
        self.in_flight.set(pending);
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<LogitsOutput>, Error> {
        let queue = &mut *self.launcher.queue;
        // Only a step writes the logits and their rankings, so copies since `submit` left them alone.
        let outputs = self.in_flight.take()?.map(|pending| pending.read(queue)).transpose()?;
        // A step without outputs has read nothing, and so has not waited yet.
        queue.finish()?;
        Ok(outputs.unwrap_or_default())
    }

    fn is_asynchronous(&self) -> bool {
        true
    }

    fn write_rows(&mut self, buffer: Buffer, first: usize, values: &[f32]) -> Result<(), Error> {
        self.in_flight.check_idle()?;
        self.rules.check_rows(buffer, first, values)?;
        let rows = self.buffers[buffer.index()];
        rows.write(&mut *self.launcher.queue, first, values.chunks_exact(rows.width))
    }

    fn read_rows(&mut self, buffer: Buffer, values: &mut [f32]) -> Result<(), Error> {
        self.in_flight.check_idle()?;
        self.rules.check_rows(buffer, 0, values)?;
        let rows = self.buffers[buffer.index()];
        if values.is_empty() {
            return Ok(());
        }
        let mut padded = vec![0.0_f32; values.len() / rows.width * rows.stride()];
        let into = bytemuck::cast_slice_mut(&mut padded);
        self.launcher.queue.read(&mut [Read { memory: rows.memory, start: 0, into }])?;
        for (values, row) in values.chunks_exact_mut(rows.width).zip(padded.chunks(rows.stride())) {
            values.copy_from_slice(&row[..rows.width]);
        }
        Ok(())
    }

    fn copy_state(&mut self, from: u32, to: u32) -> Result<(), Error> {
        self.rules.check_slot(from)?;
        self.rules.check_slot(to)?;
        if from == to {
            return Ok(());
        }
        for pool in self.pools.of(Stored::Slot) {
            self.launcher.queue.copy(pool.memory, pool.start(from), pool.start(to), pool.bytes)?;
        }
        Ok(())
    }

    fn swap_bytes(&self) -> Option<SwapBytes> {
        self.places.is_some().then(|| self.pools.bytes())
    }

    fn reserve_swap(&mut self, wanted: SwapSpace) -> Option<SwapSpace> {
        let places = self.places.as_mut()?;
        // The old places go first, so that their memory counts as free.
        *places = SwapPlaces::default();
        *places = SwapPlaces::new(wanted, self.pools.bytes(), free_host_memory());
        Some(places.reserved())
    }

    fn swap(&mut self, transfers: &[Transfer]) -> Result<(), Error> {
        let Some(places) = &mut self.places else {
            return Err(Error::Step("no host memory is set aside".into()));
        };
        self.rules.check_transfers(transfers, places.reserved())?;
        for transfer in transfers {
            places.copy(transfer, &self.pools, &mut *self.launcher.queue)?;
        }
        Ok(())
    }
}

//! A plan's kernels and allocations on the device, with the queue that uses them.

use std::ptr;
use std::sync::{Arc, Mutex};

use ninfer_gpu::{Allocation, Argument, Kernel, MemoryId, Passed, Queue, Read};
use ninfer_program::Error;
use rayon::prelude::*;

use crate::commands::InOrderQueue;
use crate::device::{ClBuffer, OpenDevice};
use crate::error::{OpenClError, Result};
use crate::kernels;

pub(crate) struct ClQueue {
    // First, so that dropping it waits for the device before any memory goes.
    commands: InOrderQueue,
    /// Each with the work-items of its groups. Threads may not share a kernel, and only the mutex lets
    /// them share the rest.
    kernels: Mutex<Vec<(opencl3::kernel::Kernel, usize)>>,
    memory: Vec<ClBuffer>,
}

impl ClQueue {
    pub(crate) fn new(
        device: &Arc<OpenDevice>,
        kernels: &[Kernel],
        allocations: &[Allocation],
    ) -> Result<Self, Error> {
        let compile = |&kernel| {
            let (variant, name) = kernels::locate(kernel, device);
            Ok((device.kernel(&variant, name)?, variant.group))
        };
        let kernels = Mutex::new(kernels.par_iter().map(compile).collect::<Result<_>>()?);
        let commands = InOrderQueue::new(device)?;
        let zeros = |allocation: &Allocation| zeros(device, &commands, allocation.bytes);
        let memory = allocations.iter().map(zeros).collect::<Result<_, _>>()?;
        Ok(Self { commands, kernels, memory })
    }
}

/// They are written now, so that a lack of memory shows now.
fn zeros(device: &Arc<OpenDevice>, queue: &InOrderQueue, bytes: u64) -> Result<ClBuffer, Error> {
    let cleared = device.allocate(bytes).and_then(|memory| queue.clear(&memory).map(|()| memory));
    cleared.map_err(|error| {
        if error.is_out_of_memory() {
            Error::OutOfMemory { device: device.info.name.clone(), bytes }
        } else {
            error.into()
        }
    })
}

impl Queue for ClQueue {
    fn upload(&self, memory: MemoryId, start: usize, bytes: &[u8]) -> Result<(), Error> {
        Ok(self.commands.write(&self.memory[memory.0], start, bytes)?)
    }

    fn write(&mut self, memory: MemoryId, start: usize, words: Vec<u32>) -> Result<(), Error> {
        Ok(self.commands.start_write(&self.memory[memory.0], start, words)?)
    }

    unsafe fn launch(
        &mut self,
        kernel: usize,
        groups: [usize; 3],
        arguments: &[&dyn Argument],
    ) -> Result<(), Error> {
        let (kernel, group) = &self.kernels.get_mut().expect("it is never locked")[kernel];
        for (index, argument) in (0..).zip(arguments) {
            let set = match argument.passed() {
                Passed::Memory(memory) => {
                    let handle = memory.map_or(ptr::null_mut(), |id| self.memory[id.0].handle());
                    // SAFETY: the handle is null, which OpenCL allows for a buffer, or lives as long
                    // as the kernel.
                    unsafe { kernel.set_arg(index, &handle) }
                }
                // SAFETY: it is plain data, whose size the driver checks against the parameter's.
                Passed::Word(word) => unsafe { kernel.set_arg(index, &word) },
                // SAFETY: likewise, and the size is the slice's own.
                Passed::Words(words) => unsafe {
                    let data = words.as_ptr().cast();
                    cl3::kernel::set_kernel_arg(kernel.get(), index, size_of_val(words), data)
                        .map_err(Into::into)
                },
            };
            set.map_err(OpenClError::from)?;
        }
        // SAFETY: the arguments are set, and the caller vouches for what they hold.
        Ok(unsafe { self.commands.launch(kernel, *group, groups) }?)
    }

    fn copy(
        &mut self,
        memory: MemoryId,
        from: usize,
        to: usize,
        bytes: usize,
    ) -> Result<(), Error> {
        Ok(self.commands.copy(&self.memory[memory.0], from, to, bytes)?)
    }

    fn read(&mut self, reads: &mut [Read<'_>]) -> Result<(), Error> {
        for Read { memory, start, into } in reads {
            self.commands.read(&self.memory[memory.0], *start, into)?;
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<(), Error> {
        Ok(self.commands.flush()?)
    }

    fn finish(&mut self) -> Result<(), Error> {
        Ok(self.commands.finish()?)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use cl3::command_queue::enqueue_barrier_with_wait_list;
    use cl3::event::{CL_COMPLETE, create_user_event, set_user_event_status};
    use ninfer_gpu::{Device, GemmShape, Tile, Tuning};
    use ninfer_program::{
        Builder, Capacity, Draw, InputEmbeds, KvDtype, LogitsRequest, Pass, Span,
    };
    use ninfer_weights::Format;
    use opencl3::event::Event;
    use opencl3::types::cl_command_queue;

    use super::*;
    use crate::OpenCl;

    /// A device that tells which queue it last opened.
    struct Watched {
        device: OpenCl,
        queue: Cell<cl_command_queue>,
    }

    impl Device for Watched {
        fn name(&self) -> &str {
            self.device.name()
        }

        fn tuning(&self) -> Tuning {
            self.device.tuning()
        }

        fn tiles(&self, formats: &[Format]) -> &'static [Tile] {
            self.device.tiles(formats)
        }

        fn gemm_shape(&self, tile: Tile, format: Format, chunks: usize) -> GemmShape {
            self.device.gemm_shape(tile, format, chunks)
        }

        fn footprint(&self, allocations: &[Allocation]) -> u64 {
            self.device.footprint(allocations)
        }

        fn open_queue(
            &self,
            kernels: &[Kernel],
            allocations: &[Allocation],
        ) -> Result<Box<dyn Queue>, Error> {
            let queue = ClQueue::new(&self.device.0, kernels, allocations)?;
            self.queue.set(queue.commands.handle());
            Ok(Box::new(queue))
        }
    }

    /// The device is held back until `submit` has returned and the step's memory has changed.
    #[test]
    #[ignore = "needs an OpenCL device"]
    fn submit_neither_waits_nor_keeps_the_spans() {
        let watched =
            Watched { device: OpenCl::open(None).unwrap(), queue: Cell::new(ptr::null_mut()) };
        let mut builder = Builder::default();
        let rows = builder.load_embeds(0, 3);
        let logits = builder.gather(rows);
        let program = builder.finish(logits, 3).unwrap();
        let capacity = Capacity {
            tokens: 1,
            spans: 1,
            logit_rows: 1,
            context: 1,
            pages: 1,
            window_pages: 0,
            slots: 1,
            drafts: 0,
            kv: KvDtype::Bf16,
        };
        let mut executor = ninfer_gpu::load(&watched, &program, &capacity, &|_| {}).unwrap();
        let gate = Event::new(create_user_event(watched.device.0.context.get()).unwrap());
        // SAFETY: the executor keeps the queue alive, and the one event is of its context.
        let barrier =
            unsafe { enqueue_barrier_with_wait_list(watched.queue.get(), 1, &gate.get()) };
        let _barrier = Event::new(barrier.unwrap());

        let mut values = vec![1.0, 2.0, 3.0];
        let mut logit_bias = vec![(0, 8.0)];
        let span = Span {
            tokens: &[0],
            block_table: &[0],
            input_embeds: &[InputEmbeds { first: 0, values: &values }],
            logit_rows: &[LogitsRequest {
                all_logits: true,
                draw: Some(Draw { logit_bias: &logit_bias, ..Draw::GREEDY }),
                ..LogitsRequest::default()
            }],
            ..Span::default()
        };
        executor.submit(Pass::Main, &[span]).unwrap();
        values.fill(f32::NAN);
        logit_bias.fill((1, f32::NAN));
        std::hint::black_box((&values, &logit_bias));

        set_user_event_status(gate.get(), CL_COMPLETE).unwrap();
        let outputs = executor.collect().unwrap();
        assert_eq!(outputs[0].logits, [1.0, 2.0, 3.0]);
        assert_eq!(outputs[0].drawn, Some(Ok(0)));
    }
}

//! A plan's buffers and pipelines, and the commands that use them.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use ninfer_gpu::{Allocation, Argument, Kernel, MemoryId, Passed, Queue, Read};
use ninfer_program::Error;
use rayon::prelude::*;
use wgpu::{BindGroup, Buffer, BufferUsages};

use crate::abilities::{ARGUMENT_BYTES, MOST_BUFFERS};
use crate::api::DroppedInTurn;
use crate::device::OpenDevice;
use crate::error::Result;
use crate::memory::{MemoryLayout, Place};
use crate::native;
use crate::pipelines::Pipeline;
use crate::recording::Recording;
use crate::sources::source;

/// Of each of the buffers through which bytes are read, and copied within one allocation.
const RELAY_BYTES: u64 = 8 << 20;
/// Of a buffer that stands for one that is left out. See `is_given` in lib/common.wgsl.
const ABSENT_BYTES: u64 = 16;
/// The words of `GroupOffset` in lib/common.wgsl.
const OFFSET_WORDS: usize = 3;

/// The buffers that a launch names.
type Bound = [Option<MemoryId>; MOST_BUFFERS];

pub(crate) struct WgpuQueue {
    objects: DroppedInTurn<Objects>,
    places: Vec<Place>,
    footprint: u64,
    device: Arc<OpenDevice>,
}

struct Objects {
    recording: Mutex<Recording>,
    /// A plan's launches repeat, so each set of buffers is bound once.
    bind_groups: HashMap<(usize, Bound), BindGroup>,
    pipelines: Vec<Pipeline>,
    buffers: Vec<Buffer>,
    /// For a kernel to read, and to write.
    absent: [Buffer; 2],
    copied: Buffer,
    read: Buffer,
}

impl WgpuQueue {
    pub(crate) fn footprint(device: &OpenDevice, allocations: &[Allocation]) -> u64 {
        let layout = MemoryLayout::new(allocations, device.tuning.max_allocation);
        layout.footprint().saturating_add(2 * RELAY_BYTES)
    }

    pub(crate) fn new(
        device: &Arc<OpenDevice>,
        kernels: &[Kernel],
        allocations: &[Allocation],
    ) -> Result<Self, Error> {
        let compile = |&kernel| device.handles.pipelines.get(&source(kernel, &device.abilities));
        let pipelines = kernels.par_iter().map(compile).collect::<Result<_>>()?;

        let _turn = device.api.turn();
        device.handles.pipelines.save();
        let layout = MemoryLayout::new(allocations, device.tuning.max_allocation);
        let storage = BufferUsages::STORAGE | BufferUsages::COPY_SRC;
        let buffers = layout.buffers.iter().map(|&bytes| allocate(device, bytes, storage));
        let mut objects = Objects {
            recording: Mutex::new(Recording::new(device)),
            bind_groups: HashMap::new(),
            pipelines,
            buffers: buffers.collect::<Result<_, _>>()?,
            absent: [
                allocate(device, ABSENT_BYTES, storage)?,
                allocate(device, ABSENT_BYTES, storage)?,
            ],
            copied: allocate(device, RELAY_BYTES, BufferUsages::COPY_SRC)?,
            read: allocate(device, RELAY_BYTES, BufferUsages::MAP_READ)?,
        };
        // wgpu would clear each part when it is first used. Done now, a lack of memory shows now.
        let recording = objects.recording.get_mut().expect("no panic");
        let mut cleared = 0;
        for buffer in &objects.buffers {
            recording.encoder(device).clear_buffer(buffer, 0, None);
            cleared += buffer.size();
            if cleared > 1 << 28 {
                recording.flush(device)?;
                cleared = 0;
            }
        }
        recording.finish(device)?;

        let footprint = Self::footprint(device, allocations);
        if native::has_run_out(&device.handles.adapter) {
            return Err(Error::OutOfMemory { device: device.info.name.clone(), bytes: footprint });
        }
        device.allocated.fetch_add(footprint, Relaxed);
        let objects = DroppedInTurn::new(device.api, objects);
        Ok(Self { objects, places: layout.places, footprint, device: device.clone() })
    }

    /// Has `bytes` written before whatever is submitted next.
    fn stage(&self, memory: MemoryId, start: usize, bytes: &[u8]) {
        let place = self.places[memory.0];
        let buffer = &self.objects.buffers[place.buffer];
        self.device.handles.queue.write_buffer(buffer, place.start + start as u64, bytes);
    }

    /// Reads pieces that fit the relay buffer together.
    fn read_together(&mut self, pieces: &mut [Read<'_>]) -> Result<()> {
        let Objects { recording, buffers, read, .. } = &mut *self.objects;
        let recording = recording.get_mut().expect("no panic");
        let mut end = 0;
        for piece in &*pieces {
            let place = self.places[piece.memory.0];
            let (start, bytes) = (place.start + piece.start as u64, piece.into.len() as u64);
            let encoder = recording.encoder(&self.device);
            encoder.copy_buffer_to_buffer(&buffers[place.buffer], start, read, end, bytes);
            end += bytes;
        }
        if end == 0 {
            return recording.finish(&self.device);
        }
        recording.flush(&self.device)?;
        // A failure shows when the mapping is asked for.
        read.map_async(wgpu::MapMode::Read, ..end, drop);
        recording.finish(&self.device)?;
        let mapped = read.get_mapped_range(..end).map_err(|error| self.device.failure(error))?;
        let mut rest = &mapped[..];
        for piece in pieces {
            piece.into.copy_from_slice(rest.split_off(..piece.into.len()).expect("it was copied"));
        }
        drop(mapped);
        read.unmap();
        Ok(())
    }
}

fn allocate(device: &OpenDevice, bytes: u64, usage: BufferUsages) -> Result<Buffer, Error> {
    let scope = device.handles.device.push_error_scope(wgpu::ErrorFilter::OutOfMemory);
    let buffer = device.handles.device.create_buffer(&wgpu::BufferDescriptor {
        label: None,
        size: bytes,
        usage: usage | BufferUsages::COPY_DST,
        mapped_at_creation: false,
    });
    if pollster::block_on(scope.pop()).is_some() || native::has_run_out(&device.handles.adapter) {
        return Err(Error::OutOfMemory { device: device.info.name.clone(), bytes });
    }
    Ok(buffer)
}

impl Queue for WgpuQueue {
    fn upload(&self, memory: MemoryId, start: usize, bytes: &[u8]) -> Result<(), Error> {
        let _turn = self.device.api.turn();
        self.objects
            .recording
            .lock()
            .expect("no panic")
            .before_upload(&self.device, bytes.len())?;
        self.stage(memory, start, bytes);
        Ok(())
    }

    fn write(&mut self, memory: MemoryId, start: usize, words: Vec<u32>) -> Result<(), Error> {
        let _turn = self.device.api.turn();
        let recording = self.objects.recording.get_mut().expect("no panic");
        recording.before_write(&self.device, size_of_val(&words[..]))?;
        self.stage(memory, start, bytemuck::cast_slice(&words));
        Ok(())
    }

    unsafe fn launch(
        &mut self,
        kernel: usize,
        groups: [usize; 3],
        arguments: &[&dyn Argument],
    ) -> Result<(), Error> {
        let mut bound = Bound::default();
        let mut buffer_count = 0;
        let mut words = Vec::with_capacity(ARGUMENT_BYTES / 4);
        words.resize(OFFSET_WORDS, 0);
        for argument in arguments {
            match argument.passed() {
                Passed::Memory(memory) => {
                    bound[buffer_count] = memory;
                    buffer_count += 1;
                }
                Passed::Word(word) => words.push(word),
                Passed::Words(more) => words.extend_from_slice(more),
            }
        }

        // Recording does not reach an OpenGL driver, and so needs no turn.
        let Objects { recording, bind_groups, pipelines, buffers, absent, .. } = &mut *self.objects;
        let pipeline = &pipelines[kernel];
        let bind_group = bind_groups.entry((kernel, bound)).or_insert_with(|| {
            let entry = |(binding, memory): (usize, &Option<MemoryId>)| {
                let resource = match memory.map(|memory| self.places[memory.0]) {
                    Some(Place { buffer, start, bytes }) => {
                        buffers[buffer].slice(start..start + bytes)
                    }
                    None => absent[usize::from(pipeline.writes[binding])].slice(..),
                };
                let resource = resource.try_into().expect("no allocation is empty");
                wgpu::BindGroupEntry { binding: binding as u32, resource }
            };
            let entries = Vec::from_iter(bound[..buffer_count].iter().enumerate().map(entry));
            let wanted = wgpu::BindGroupDescriptor {
                label: None,
                layout: &pipeline.layout,
                entries: &entries,
            };
            self.device.handles.device.create_bind_group(&wanted)
        });
        let pass = recording.get_mut().expect("no panic").pass(&self.device);
        pass.set_pipeline(&pipeline.handle);
        pass.set_bind_group(0, &*bind_group, &[]);
        if let Some((_, fence)) = &self.device.handles.pipelines.fence {
            pass.set_bind_group(1, fence, &[]);
        }
        let most = self.device.max_groups;
        let parts = |axis: usize| {
            (0..groups[axis])
                .step_by(most)
                .map(move |first| (first as u32, most.min(groups[axis] - first) as u32))
        };
        for (first_z, z) in parts(2) {
            for (first_y, y) in parts(1) {
                for (first_x, x) in parts(0) {
                    words[..OFFSET_WORDS].copy_from_slice(&[first_x, first_y, first_z]);
                    pass.set_immediates(0, bytemuck::cast_slice(&words));
                    pass.dispatch_workgroups(x, y, z);
                }
            }
        }
        Ok(())
    }

    /// wgpu copies nothing within one buffer, so the bytes go through another.
    fn copy(
        &mut self,
        memory: MemoryId,
        from: usize,
        to: usize,
        bytes: usize,
    ) -> Result<(), Error> {
        let Objects { recording, buffers, copied, .. } = &mut *self.objects;
        let place = self.places[memory.0];
        let buffer = &buffers[place.buffer];
        let encoder = recording.get_mut().expect("no panic").encoder(&self.device);
        for done in (0..bytes).step_by(RELAY_BYTES as usize) {
            let piece = RELAY_BYTES.min((bytes - done) as u64);
            let [from, to] = [from, to].map(|start| place.start + (start + done) as u64);
            encoder.copy_buffer_to_buffer(buffer, from, copied, 0, piece);
            encoder.copy_buffer_to_buffer(copied, 0, buffer, to, piece);
        }
        Ok(())
    }

    fn read(&mut self, reads: &mut [Read<'_>]) -> Result<(), Error> {
        let _turn = self.device.api.turn();
        let most = RELAY_BYTES as usize;
        let mut pieces = Vec::new();
        let mut filled = 0;
        for Read { memory, start, into } in reads {
            for (index, into) in into.chunks_mut(most).enumerate() {
                if filled + into.len() > most {
                    self.read_together(&mut pieces)?;
                    pieces.clear();
                    filled = 0;
                }
                filled += into.len();
                pieces.push(Read { memory: *memory, start: *start + index * most, into });
            }
        }
        Ok(self.read_together(&mut pieces)?)
    }

    fn flush(&mut self) -> Result<(), Error> {
        let _turn = self.device.api.turn();
        self.objects.recording.get_mut().expect("no panic").flush(&self.device)?;
        Ok(self.device.check()?)
    }

    fn finish(&mut self) -> Result<(), Error> {
        let _turn = self.device.api.turn();
        Ok(self.objects.recording.get_mut().expect("no panic").finish(&self.device)?)
    }
}

impl Drop for WgpuQueue {
    fn drop(&mut self) {
        // wgpu frees at once what the device has finished with. A failed device has finished too.
        let _ = self.finish();
        self.device.allocated.fetch_sub(self.footprint, Relaxed);
    }
}

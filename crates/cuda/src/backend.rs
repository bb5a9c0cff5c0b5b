//! An opened card.

use std::env;
use std::sync::Arc;

use cudarc::driver::sys::CUdevice_attribute as Attribute;
use ninfer_program::{Backend, Capacity, Error, Executor, Program};

use crate::driver::{Context, DeviceMemory, Driver, Stream};
use crate::executor::{CudaExecutor, Lowered, Switches};
use crate::launch::Card;
use crate::loader::{Loader, Target};
use crate::probe::Device;
use crate::{CardInfo, CudaError, Kernels, Profiler};

/// What the driver may take beside our one allocation: kernel code, graphs and rounding.
const DRIVER_BYTES: u64 = 128 << 20;

/// The CUDA back end, on one card.
pub struct Cuda {
    context: Arc<Context>,
    info: CardInfo,
    sm: &'static str,
    card: Card,
    switches: Switches,
}

impl Cuda {
    /// Finds the driver, and checks that it and card number `device` can run `kernels`.
    pub fn open(device: usize, kernels: &Kernels) -> Result<Self, CudaError> {
        Self::open_with(Driver::find()?, device, kernels)
    }

    /// Whether decode steps replay CUDA graphs, as they do by default.
    #[must_use]
    pub fn with_graphs(mut self, graphs: bool) -> Self {
        self.switches.graphs = graphs;
        self
    }

    /// Starts and stops the timing of kernels.
    pub fn profiler(&self) -> &Profiler {
        &self.switches.profiler
    }

    pub(crate) fn open_with(
        driver: Driver,
        device: usize,
        kernels: &Kernels,
    ) -> Result<Self, CudaError> {
        driver.check_version(kernels.requirement())?;
        driver.check_started(kernels.requirement())?;
        let device = Device::new(&driver.api, device)?;
        let (info, built_for) = (device.info()?, kernels.capability()?);
        if !kernels.run_on(info.capability) {
            return Err(CudaError::WrongCard { sm: kernels.sm, card: info });
        }
        let sm = 10 * built_for.major + built_for.minor;
        let card = Card {
            sm,
            multiprocessors: device
                .attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes: if sm == 90 { 227 << 10 } else { 99 << 10 },
        };
        let is_set = |name, value| env::var_os(name).is_some_and(|set| set == value);
        let switches = Switches {
            graphs: true,
            overlap: sm >= 90 && !is_set("NINFER_CUDA_OVERLAP", "0"),
            profiler: Profiler::default(),
        };
        if is_set("NINFER_CUDA_PROFILE", "1") {
            switches.profiler.start();
        }
        let handle = device.handle;
        let context = Arc::new(Context::new(driver.api, handle, *kernels)?);
        Ok(Self { context, info, sm: kernels.sm, card, switches })
    }

    /// Lowers the program without touching the card, and returns its scratch and total bytes.
    fn measure(&self, program: &Program, capacity: &Capacity) -> Result<(usize, usize), CudaError> {
        let mut loader = Loader::new(program, capacity, &self.card, None);
        Lowered::new(program, &mut loader)?;
        Ok((loader.scratch_bytes(), loader.total_bytes()))
    }
}

impl Backend for Cuda {
    fn description(&self) -> String {
        format!("cuda ({}, sm_{})", self.info.name, self.sm)
    }

    fn free_memory(&self) -> Result<u64, Error> {
        Ok(self.context.free_memory()?)
    }

    fn footprint(&self, program: &Program, capacity: &Capacity) -> u64 {
        let bytes = self.measure(program, capacity).map_or(u64::MAX, |(_, total)| total as u64);
        bytes.saturating_add(DRIVER_BYTES)
    }

    fn preferred_step_tokens(&self) -> usize {
        // Smaller cards are saturated sooner, and have less memory for activations.
        if self.card.sm == 90 { 4096 } else { 2048 }
    }

    fn load(
        &self,
        program: &Program,
        capacity: &Capacity,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Box<dyn Executor>, Error> {
        let (scratch_bytes, bytes) = self.measure(program, capacity)?;
        let load = || {
            let memory = DeviceMemory::new(&self.context, bytes)?;
            let stream = Stream::new(&self.context)?;
            stream.zero(memory.start, bytes)?;
            let target = Target { stream: &stream, start: memory.start, scratch_bytes, progress };
            let mut loader = Loader::new(program, capacity, &self.card, Some(target));
            let lowered = Lowered::new(program, &mut loader)?;
            assert_eq!(loader.total_bytes(), bytes, "a program must measure as it loads");
            CudaExecutor::new(lowered, stream, memory, self.switches.clone())
        };
        match load() {
            Ok(executor) => Ok(Box::new(executor)),
            Err(CudaError::OutOfMemory { .. }) => Err(Error::OutOfMemory {
                device: self.info.name.clone(),
                bytes: (bytes as u64).saturating_add(DRIVER_BYTES),
            }),
            Err(other) => Err(other.into()),
        }
    }
}

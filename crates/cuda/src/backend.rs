//! An opened card.

use std::env;
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::CUdevice_attribute as Attribute;
use ninfer_plan::{CudaArch, DriverRequirement, Sm};
use ninfer_program::{Backend, Capacity, Error, Executor, Program, Support, limits};

use crate::driver::{Context, DeviceMemory, Driver, Stream};
use crate::executor::{CudaExecutor, Switches};
use crate::families::{Families, Family};
use crate::graphs::Graphs;
use crate::launch::Card;
use crate::loader::{Loader, Target};
use crate::lowered::Lowered;
use crate::probe::Device;
use crate::{CardInfo, CudaError, Kernels, Profiler, trial};

/// What the driver may take beside our one allocation: kernel code and rounding.
const DRIVER_BYTES: u64 = 96 << 20;

/// The CUDA back end, on one card.
pub struct Cuda {
    context: Arc<Context>,
    info: CardInfo,
    sm: Sm,
    card: Card,
    /// The families in this build, whether or not `card` may use them.
    compiled: Families,
    switches: Switches,
    /// For each family that has been tried, whether it agreed with the portable kernels.
    verdicts: [OnceLock<bool>; Family::ALL.len()],
}

impl Cuda {
    /// What it can run.
    pub const SUPPORT: Support = Support { backend: "cuda", lacks: limits::exceeded_by };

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
        let needs = DriverRequirement::of(kernels.toolkit());
        driver.check_version(needs)?;
        driver.check_started(needs)?;
        let device = Device::new(&driver.api, device)?;
        let info = device.info(driver.version)?;
        let CudaArch { sm, capabilities } = kernels.arch();
        if !kernels.run_on(info.capability) {
            return Err(CudaError::WrongCard { sm, card: info });
        }
        let is_set = |name, value| env::var_os(name).is_some_and(|set| set == value);
        let portable = is_set("NINFER_CUDA_PORTABLE", "1");
        let compiled = Families::among(kernels);
        let card = Card {
            capabilities,
            multiprocessors: device
                .attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes: u32::from(capabilities.shared_kib) << 10,
            families: if portable { Families::default() } else { compiled },
        };
        let switches = Switches {
            graphs: true,
            overlap: capabilities.dependent_launch && !is_set("NINFER_CUDA_OVERLAP", "0"),
            profiler: Profiler::default(),
        };
        if is_set("NINFER_CUDA_PROFILE", "1") {
            switches.profiler.start();
        }
        let handle = device.handle;
        let context = Arc::new(Context::new(driver.api, handle, *kernels)?);
        Ok(Self { context, info, sm, card, compiled, switches, verdicts: Default::default() })
    }

    /// Lowers the program without touching the card, and returns its scratch and total bytes.
    fn measure(
        card: &Card,
        program: &Program,
        capacity: &Capacity,
    ) -> Result<(usize, usize), CudaError> {
        let mut loader = Loader::new(program, capacity, card, None);
        Lowered::new(program, &mut loader)?;
        Ok((loader.scratch_bytes(), loader.total_bytes()))
    }

    /// The card, with only those families that the program needs and that have passed their trial.
    fn trusted_card(&self, program: &Program, capacity: &Capacity) -> Result<Card, Error> {
        let mut families = self.card.families;
        for family in Family::ALL {
            let wanted = families.has(family) && family.serves(program, capacity.kv);
            if !wanted || !self.trusts(family)? {
                families = families.without(family);
            }
        }
        Ok(Card { families, ..self.card })
    }

    fn trusts(&self, family: Family) -> Result<bool, Error> {
        let verdict = &self.verdicts[family as usize];
        if let Some(&agrees) = verdict.get() {
            return Ok(agrees);
        }
        let loaders = [self.card.families, Families::default()].map(|families| {
            let card = Card { families, ..self.card };
            move |program: &Program, capacity: &Capacity| {
                self.load_for(&card, program, capacity, &|_| {})
            }
        });
        // A fault spoils the process's context, so nothing can take over from it.
        let difference = trial::disagreement(family, loaders).map_err(|error| match error {
            Error::Device(cause) => Error::Device(format!(
                "{cause}, while trying the {family} kernels; NINFER_CUDA_PORTABLE=1 runs without them"
            ).into()),
            other => other,
        })?;
        if let Some(difference) = &difference {
            tracing::error!(
                "the {family} kernels give WRONG RESULTS on this {} ({difference}), so the slower portable ones take their place; please report this with the output of `ninfer doctor`",
                self.info.name
            );
        }
        Ok(*verdict.get_or_init(|| difference.is_none()))
    }

    fn load_for(
        &self,
        card: &Card,
        program: &Program,
        capacity: &Capacity,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Box<dyn Executor>, Error> {
        let (scratch_bytes, bytes) = Self::measure(card, program, capacity)?;
        let load = || {
            let memory = DeviceMemory::new(&self.context, bytes)?;
            let stream = Stream::new(&self.context)?;
            stream.zero(memory.start, bytes)?;
            let target = Target { stream: &stream, start: memory.start, scratch_bytes, progress };
            let mut loader = Loader::new(program, capacity, card, Some(target));
            let lowered = Lowered::new(program, &mut loader)?;
            assert_eq!(loader.total_bytes(), bytes, "a program must measure as it loads");
            CudaExecutor::new(lowered, stream, memory, self.switches.clone())
        };
        match load() {
            Ok(executor) => Ok(Box::new(executor)),
            Err(CudaError::OutOfMemory { .. }) => Err(Error::OutOfMemory {
                device: self.info.name.clone(),
                bytes: self.footprint(program, capacity),
            }),
            Err(other) => Err(other.into()),
        }
    }
}

impl Backend for Cuda {
    fn description(&self) -> String {
        let failed = |family: &Family| self.verdicts[*family as usize].get() == Some(&false);
        let note = |family| format!(", {family} failed its trial");
        let notes: String = Family::ALL.into_iter().filter(failed).map(note).collect();
        format!("cuda ({}, sm_{}{notes})", self.info.name, self.sm)
    }

    fn untested_kernels(&self) -> Vec<String> {
        let note = |family: Family| {
            let reason = match self.verdicts[family as usize].get() {
                Some(true) => return None,
                Some(false) => "failed its trial",
                None if self.card.families.has(family) => "was never needed",
                None => "is turned off by NINFER_CUDA_PORTABLE",
            };
            self.compiled.has(family).then(|| format!("{family} {reason}"))
        };
        Family::ALL.into_iter().filter_map(note).collect()
    }

    fn support(&self) -> Support {
        Self::SUPPORT
    }

    fn free_memory(&self) -> Result<u64, Error> {
        Ok(self.context.free_memory()?)
    }

    fn footprint(&self, program: &Program, capacity: &Capacity) -> u64 {
        let bytes = Self::measure(&self.card, program, capacity)
            .map_or(u64::MAX, |(_, total)| total as u64);
        bytes.saturating_add(DRIVER_BYTES + Graphs::most_bytes(program, capacity))
    }

    fn preferred_step_tokens(&self) -> usize {
        self.card.capabilities.step_tokens
    }

    fn load(
        &self,
        program: &Program,
        capacity: &Capacity,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Box<dyn Executor>, Error> {
        Self::SUPPORT.check(program, &[])?;
        self.load_for(&self.trusted_card(program, capacity)?, program, capacity, progress)
    }
}

//! The choice of a back end. A choice that cannot be met is an error, never another back end.

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use ninfer_cpu::{Cpu, Isa};
use ninfer_cuda::Cuda;
use ninfer_opencl::OpenCl;
use ninfer_program::Backend;
use ninfer_reference::Reference;

use crate::options::parse::{named, within};

const MOST_THREADS: usize = 1024;

#[derive(Args)]
#[command(next_help_heading = "Device")]
pub(crate) struct BackendOptions {
    /// What computes the model; auto is cuda in a CUDA package, else an OpenCL GPU, else cpu
    #[arg(long, default_value = "auto")]
    backend: Kind,
    /// The device's number in `ninfer doctor` [default: CUDA's first, or OpenCL's best GPU]
    #[arg(long, value_name = "N")]
    device: Option<usize>,
    /// Threads of the cpu back end [default: one per core that this process may use]
    #[arg(long, value_name = "N", value_parser = within(1..=MOST_THREADS))]
    threads: Option<usize>,
    /// Vector instructions of the cpu back end [default: the widest that the processor has]
    #[arg(long, value_name = "ISA", env = "NINFER_CPU_ISA")]
    #[arg(value_parser = named(Isa::ALL, Isa::name))]
    cpu_isa: Option<Isa>,
    /// Decode without CUDA graphs
    #[arg(long)]
    no_cuda_graph: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Kind {
    Auto,
    Reference,
    Cpu,
    Cuda,
    Opencl,
}

/// The flake output that this program is: `ninfer-cpu`, `ninfer-sm86`.
pub(crate) fn package() -> String {
    ninfer::embedded().map_or("ninfer-cpu".into(), |kernels| format!("ninfer-sm{}", kernels.sm))
}

impl BackendOptions {
    pub(crate) fn open(&self) -> Result<Box<dyn Backend>> {
        Ok(match self.backend {
            Kind::Cuda => Box::new(self.cuda()?),
            Kind::Auto if self.is_cuda() => Box::new(self.cuda()?),
            Kind::Opencl => Box::new(OpenCl::open(self.device)?),
            Kind::Auto if self.threads.is_some() || self.cpu_isa.is_some() => {
                Box::new(self.cpu(self.threads)?)
            }
            Kind::Auto => match self.opencl_gpu() {
                Some(gpu) => Box::new(gpu),
                None => Box::new(self.cpu(self.threads)?),
            },
            Kind::Cpu => Box::new(self.cpu(self.threads)?),
            Kind::Reference => Box::new(Reference::new(self.cpu(Some(1))?.free_memory()?)),
        })
    }

    pub(crate) fn is_cuda(&self) -> bool {
        self.backend == Kind::Cuda || self.backend == Kind::Auto && ninfer::embedded().is_some()
    }

    pub(crate) fn device(&self) -> usize {
        self.device.unwrap_or(0)
    }

    fn cpu(&self, threads: Option<usize>) -> Result<Cpu> {
        ensure!(
            self.device() == 0,
            "--device picks a card, and this run is on the processor; drop it, or see `ninfer doctor`"
        );
        Ok(Cpu::new(threads, self.cpu_isa)?)
    }

    /// A processor's OpenCL device is slower than the cpu back end, so it is never taken unasked.
    fn opencl_gpu(&self) -> Option<OpenCl> {
        let devices = ninfer_opencl::devices().ok()?;
        let wanted = |index| self.device.is_none_or(|device| device == index);
        devices.iter().enumerate().find(|(index, device)| device.is_gpu && wanted(*index))?;
        let opened = OpenCl::open(self.device).inspect_err(|error| tracing::warn!("{error}"));
        opened.ok().filter(|opencl| opencl.device().is_gpu)
    }

    fn cuda(&self) -> Result<Cuda> {
        let kernels = ninfer::embedded().context(
            "this package has no CUDA kernels; `ninfer doctor` names the package for your card",
        )?;
        let cuda = Cuda::open(self.device(), &kernels)
            .context("CUDA cannot be used (--backend cpu runs without it)")?;
        Ok(cuda.with_graphs(!self.no_cuda_graph))
    }
}

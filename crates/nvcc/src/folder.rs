//! One SM's folder of cubins.

use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use ninfer_plan::{Capabilities, CudaArch, KernelOrigin, KernelPlan, Sm, Toolkit, Unit};

use crate::compiler::Compiler;
use crate::error::Error;
use crate::files::{read, with_path, write};
use crate::source_tree::SourceTree;

/// The file with the output of `nvcc --version`.
const BANNER: &str = "nvcc-version";
const CAPABILITIES: &str = "capabilities.toml";

/// Keeps a build within 8 GiB however many cores there are.
const MOST_JOBS: usize = 6;

/// What is in a folder of cubins.
#[derive(Debug)]
#[non_exhaustive]
pub struct Cubins {
    /// The folder.
    pub folder: PathBuf,
    /// What they were compiled for.
    pub arch: CudaArch,
    /// The compiler that made them.
    pub toolkit: Toolkit,
    /// The manifest's units for that architecture, each of which has a cubin.
    pub units: Vec<Unit>,
    /// What nvcc had to say, such as that registers were spilled, each line after its unit's name.
    pub warnings: Vec<String>,
    /// How many were stale, and have just been compiled.
    pub compiled: usize,
}

impl Cubins {
    /// Where the cubin of `unit` is.
    pub fn path(&self, unit: &Unit) -> PathBuf {
        self.folder.join(format!("{}.cubin", unit.name))
    }
}

/// Sees to it that the planned folder holds every cubin, running up to `jobs` compilers at once.
pub fn provide(plan: &KernelPlan, sources: &SourceTree, jobs: usize) -> Result<Cubins, Error> {
    let folder = PathBuf::from(&plan.folder);
    match &plan.origin {
        KernelOrigin::Prebuilt => find_prebuilt(folder, plan.sm, sources),
        KernelOrigin::Source { nvcc, capabilities } => {
            let arch = CudaArch { sm: plan.sm, capabilities: *capabilities };
            compile(folder, arch, sources, &Compiler::find(nvcc)?, jobs)
        }
    }
}

/// The capabilities come from the folder, so the host is told what the cubins really use.
fn find_prebuilt(folder: PathBuf, sm: Sm, sources: &SourceTree) -> Result<Cubins, Error> {
    let existing =
        |path: PathBuf| if path.exists() { Ok(path) } else { Err(Error::NotPrebuilt { path }) };
    let toolkit = Toolkit::accept(&read(&existing(folder.join(BANNER))?)?)?;
    let path = existing(folder.join(CAPABILITIES))?;
    let capabilities = Capabilities::from_toml(&read(&path)?).ok_or(Error::NotPrebuilt { path })?;
    let cubins = Cubins {
        folder,
        arch: CudaArch { sm, capabilities },
        toolkit,
        units: sources.manifest()?.cuda_units(capabilities),
        warnings: Vec::new(),
        compiled: 0,
    };
    for unit in &cubins.units {
        existing(cubins.path(unit))?;
    }
    Ok(cubins)
}

fn compile(
    folder: PathBuf,
    arch: CudaArch,
    sources: &SourceTree,
    compiler: &Compiler,
    jobs: usize,
) -> Result<Cubins, Error> {
    let units = sources.manifest()?.cuda_units(arch.capabilities);
    with_path(&folder, fs::create_dir_all)?;
    // Builds of different profiles share the folder, and may run at once.
    let _lock = with_path(&folder.join("lock"), |path| {
        let file = File::create(path)?;
        file.lock().map(|()| file)
    })?;

    // The banner is written last, so a folder that a failure left half done is not taken as prebuilt.
    let banner = folder.join(BANNER);
    if banner.exists() {
        with_path(&banner, fs::remove_file)?;
    }
    let kernel_dir = sources.kernel_dir();
    let compiled =
        count_in_parallel(&units, jobs, |unit| compiler.refresh(unit, arch, &kernel_dir, &folder))?;
    write(&folder.join(CAPABILITIES), arch.capabilities.to_toml())?;
    write(&banner, &compiler.banner)?;

    let mut warnings = Vec::new();
    for Unit { name, .. } in &units {
        let log = read(&folder.join(format!("{name}.log")))?;
        warnings.extend(log.lines().map(|line| format!("{name}: {line}")));
    }
    Ok(Cubins { folder, arch, toolkit: compiler.toolkit, units, warnings, compiled })
}

/// Runs `work` on every unit, on up to `jobs` threads, and counts the units for which it says true.
fn count_in_parallel(
    units: &[Unit],
    jobs: usize,
    work: impl Fn(&Unit) -> Result<bool, Error> + Sync,
) -> Result<usize, Error> {
    let next = AtomicUsize::new(0);
    let worker = || -> Result<usize, Error> {
        let mut count = 0;
        while let Some(unit) = units.get(next.fetch_add(1, Ordering::Relaxed)) {
            count += usize::from(work(unit)?);
        }
        Ok(count)
    };
    thread::scope(|scope| {
        let workers: Vec<_> = (0..jobs.clamp(1, MOST_JOBS)).map(|_| scope.spawn(worker)).collect();
        workers.into_iter().map(|worker| worker.join().expect("a worker panicked")).sum()
    })
}

//! One SM's folder of cubins.

use std::fs::{self, File};
use std::path::Path;
use std::sync::Mutex;
use std::thread;

use ninfer_plan::{KernelOrigin, Kernels, Toolkit, Unit};

use crate::compiler::Compiler;
use crate::error::{Error, at};
use crate::sources::{read, write};

const BANNER: &str = "nvcc-version";

/// Keeps a build within 8 GiB however many cores there are.
const MOST_JOBS: usize = 6;

/// What is in a folder of cubins.
#[derive(Debug)]
#[non_exhaustive]
pub struct Cubins {
    /// The compiler that made them.
    pub toolkit: Toolkit,
    /// What it had to say, such as that registers were spilled, each line after its unit's name.
    pub warnings: Vec<String>,
    /// How many were stale, and have just been compiled.
    pub compiled: usize,
}

/// Sees to it that the planned folder holds a cubin for each unit, running up to `jobs` compilers
/// on the sources under `kernel_dir`.
pub fn provide(
    kernels: &Kernels,
    units: &[&Unit],
    kernel_dir: &Path,
    jobs: usize,
) -> Result<Cubins, Error> {
    let folder = Path::new(&kernels.folder);
    let KernelOrigin::Source { nvcc } = &kernels.origin else {
        let cubins = units.iter().map(|unit| folder.join(format!("{}.cubin", unit.name)));
        return match cubins.chain([folder.join(BANNER)]).find(|path| !path.exists()) {
            Some(path) => Err(Error::NotPrebuilt { path }),
            None => describe(folder, &[], 0),
        };
    };
    let compiler = Compiler::find(nvcc)?;
    at(folder, fs::create_dir_all)?;
    // Builds of different profiles share the folder, and may run at once.
    let _lock = at(&folder.join("lock"), |path| {
        let file = File::create(path)?;
        file.lock().map(|()| file)
    })?;

    // The banner is written last, so a folder that a failure left half done is not taken as prebuilt.
    let banner = folder.join(BANNER);
    if banner.exists() {
        at(&banner, fs::remove_file)?;
    }

    let queue = Mutex::new(units.iter());
    let next = || queue.lock().expect("taking a unit cannot panic").next();
    let work = || -> Result<usize, Error> {
        let refresh = |unit: &&Unit| compiler.refresh(unit, &kernels.sm, kernel_dir, folder);
        std::iter::from_fn(next).map(|unit| refresh(unit).map(usize::from)).sum()
    };
    let compiled = thread::scope(|scope| {
        let workers: Vec<_> = (0..jobs.clamp(1, MOST_JOBS)).map(|_| scope.spawn(work)).collect();
        workers.into_iter().map(|it| it.join().expect("a worker panicked")).sum::<Result<_, _>>()
    })?;
    write(&banner, &compiler.banner)?;
    describe(folder, units, compiled)
}

/// Reads back which toolkit filled `folder`, and the logs of `units`.
fn describe(folder: &Path, units: &[&Unit], compiled: usize) -> Result<Cubins, Error> {
    let toolkit = Toolkit::accept(&read(&folder.join(BANNER))?)?;
    let mut warnings = Vec::new();
    for Unit { name, .. } in units {
        let log = read(&folder.join(format!("{name}.log")))?;
        warnings.extend(log.lines().map(|line| format!("{name}: {line}")));
    }
    Ok(Cubins { toolkit, warnings, compiled })
}

//! `./dev kernels [SM]...`: compiles the kernels alone, for every SM of the table by default, and
//! fails on a register spill, any other warning, or a kernel without the manifest's `instructions`.
//!
//! This is an example because `cargo install --git` wants one package with programs.

use std::process::ExitCode;
use std::{env, thread};

use ninfer_nvcc::{Error, Sources, missing_instructions, provide};
use ninfer_plan::{Kernels, Request};

fn main() -> ExitCode {
    match compile() {
        Ok(0) => return ExitCode::SUCCESS,
        Ok(_) => {
            eprintln!("error: kernels must compile without spills, warnings or lost instructions")
        }
        Err(error) => eprintln!("error: {error}"),
    }
    ExitCode::FAILURE
}

/// Returns the number of lines of warnings.
fn compile() -> Result<usize, Error> {
    let sources = Sources::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."));
    let (table, manifest) = (sources.table()?, sources.manifest()?);
    let mut sms: Vec<String> = env::args().skip(1).collect();
    if sms.is_empty() {
        sms = table.sms().iter().map(ToString::to_string).collect();
    }
    let (nvcc, kernel_dir) = (env::var("NINFER_NVCC").ok(), env::var("NINFER_KERNEL_DIR").ok());
    let request = Request {
        features: &["cuda"],
        nvcc: nvcc.as_deref(),
        kernel_dir: kernel_dir.as_deref(),
        out_dir: "target/kernels",
        ..Request::default()
    };
    let plans = sms.iter().map(|sm| Kernels::plan(&Request { sm: Some(sm), ..request }, &table));
    let plans = plans.collect::<Result<Vec<_>, _>>()?;

    let jobs = thread::available_parallelism().map_or(1, usize::from);
    let mut warnings = 0;
    for kernels in plans.iter().flatten() {
        let units = manifest.units(&kernels.sm);
        let cubins = provide(kernels, &units, &sources.kernel_dir(), jobs)?;
        let missing = missing_instructions(kernels, &units)?;
        cubins.warnings.iter().chain(&missing).for_each(|line| eprintln!("{line}"));
        warnings += cubins.warnings.len() + missing.len();
        let (count, release) = (units.len(), cubins.toolkit.release());
        eprintln!(
            "{}: compiled {} of {count} with CUDA {release}",
            kernels.folder, cubins.compiled
        );
    }
    Ok(warnings)
}

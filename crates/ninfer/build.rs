//! Gathers the facts of this build, asks `ninfer-plan` what to do, and does it.

use std::error::Error;
use std::path::Path;
use std::{env, fs};

use ninfer_nvcc::{Sources, provide};
use ninfer_plan::{KernelOrigin, Kernels, LinkMode, NativeLibrary, Plan, Request, kernel_table};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() {
    if let Err(error) = build() {
        error.to_string().lines().for_each(|line| println!("cargo::error={line}"));
    }
}

fn build() -> Result<()> {
    let sources = Sources::new("../..");
    watch(&sources.table_path());
    let (features, out_dir) = (env::var("CARGO_CFG_FEATURE")?, env::var("OUT_DIR")?);
    let [sm, nvcc, kernel_dir] = ["NINFER_SM", "NINFER_NVCC", "NINFER_KERNEL_DIR"].map(setting);
    let request = Request {
        version: env!("CARGO_PKG_VERSION"),
        target: &env::var("TARGET")?,
        features: &features.split(',').collect::<Vec<_>>(),
        sm: sm.as_deref(),
        nvcc: nvcc.as_deref(),
        kernel_dir: kernel_dir.as_deref(),
        out_dir: &out_dir,
    };
    let plan = Plan::new(&request, &sources.table()?)?;

    if plan.link_mode == LinkMode::Dynamic {
        plan.libraries.iter().try_for_each(check_shared)?;
    }
    plan.link_libs.iter().for_each(|library| println!("cargo::rustc-link-lib={library}"));
    plan.link_args.iter().for_each(|flag| println!("cargo::rustc-link-arg-bins={flag}"));

    if let Some(kernels) = &plan.kernels {
        embed(kernels, &sources, Path::new(&out_dir))?;
    }
    Ok(())
}

fn check_shared(library: &NativeLibrary) -> Result<()> {
    // Where curl-sys finds no libcurl, it builds its own without a word.
    let bundled = *library == NativeLibrary::CURL && env::var_os("DEP_CURL_STATIC").is_some();
    let found = pkg_config::Config::new().cargo_metadata(false).probe(library.pkg_config);
    let version = found.ok().filter(|_| !bundled).map(|found| found.version);
    Ok(library.check_shared(version.as_deref())?)
}

/// Finds or compiles the cubins, and writes the table that src/embedded.rs includes.
fn embed(kernels: &Kernels, sources: &Sources, out_dir: &Path) -> Result<()> {
    watch(&sources.kernel_dir());
    match kernels.origin {
        KernelOrigin::Prebuilt => watch(Path::new(&kernels.folder)),
        KernelOrigin::Source { .. } => {
            for name in ["NVCC_CCBIN", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"] {
                println!("cargo::rerun-if-env-changed={name}");
            }
        }
    }
    let manifest = sources.manifest()?;
    let units = manifest.units(&kernels.sm);
    let cubins = provide(kernels, &units, &sources.kernel_dir(), env::var("NUM_JOBS")?.parse()?)?;
    cubins.warnings.iter().for_each(|line| println!("cargo::warning={line}"));

    // The folder is shared, so another build may replace the cubins with another toolkit's. The
    // program gets copies, which stay true to the table that describes them.
    for unit in &units {
        let name = format!("{}.cubin", unit.name);
        fs::write(out_dir.join(&name), fs::read(Path::new(&kernels.folder).join(&name))?)?;
    }
    let table = kernel_table(&kernels.sm, cubins.toolkit, &units);
    Ok(fs::write(out_dir.join("kernels.rs"), table)?)
}

fn setting(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn watch(path: &Path) {
    println!("cargo::rerun-if-changed={}", path.display());
}

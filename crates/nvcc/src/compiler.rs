//! Running nvcc on one unit.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::{env, fs};

use ninfer_plan::{CudaArch, Toolkit, Unit, portable_ptx};

use crate::error::Error;
use crate::files::{read, with_path, write};

/// An nvcc whose version, and whose host compiler's, the plan has accepted.
pub(crate) struct Compiler {
    nvcc: PathBuf,
    /// The output of `nvcc --version`.
    pub(crate) banner: String,
    pub(crate) toolkit: Toolkit,
}

impl Compiler {
    pub(crate) fn find(nvcc: &str) -> Result<Self, Error> {
        let mut nvcc = PathBuf::from(nvcc);
        // It is run in other folders than this one.
        if nvcc.components().count() > 1 {
            nvcc = with_path(&nvcc, std::path::absolute)?;
        }
        let version = run(&nvcc, Path::new("."), &["--version".to_owned()])?;
        let banner = String::from_utf8_lossy(&version.stdout).into_owned();
        let toolkit = Toolkit::accept(&banner)?;
        if let Some(gcc) = host_gcc() {
            toolkit.check_gcc(gcc)?;
        }
        Ok(Self { nvcc, banner, toolkit })
    }

    /// Brings the cubin of `unit` in `folder` up to date, and says whether it had to compile.
    pub(crate) fn refresh(
        &self,
        unit: &Unit,
        arch: CudaArch,
        kernel_dir: &Path,
        folder: &Path,
    ) -> Result<bool, Error> {
        let output = |extension: &str| folder.join(format!("{}.{extension}", unit.name));
        let mut files = Vec::new();
        for path in unit.files() {
            files.push((path, with_path(&kernel_dir.join(path), fs::read)?));
        }
        let ptx_args = unit.ptx_args(arch);
        let cubin_args = unit.cubin_args(arch.sm);

        // Contents decide, not times, so a checkout or a `touch` compiles nothing.
        let mut hasher = DefaultHasher::new();
        let extra_flags = ["NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"].map(env::var_os);
        (&self.banner, &ptx_args, &cubin_args, extra_flags, &files).hash(&mut hasher);
        let inputs = format!("{:016x}\n", hasher.finish());
        if read(&output("inputs")).is_ok_and(|old| old == inputs) && output("cubin").exists() {
            return Ok(false);
        }
        // From here until the last line, an interrupted run leaves the unit stale.
        write(&output("inputs"), "")?;

        // Like a Nix derivation, the compiler sees only what the manifest lists.
        let stage = output("src");
        if stage.exists() {
            with_path(&stage, fs::remove_dir_all)?;
        }
        for (path, contents) in files {
            let copy = stage.join(path);
            with_path(copy.parent().unwrap_or(&stage), fs::create_dir_all)?;
            write(&copy, contents)?;
        }

        let run_step = |folder: &Path, args: &[String]| {
            let Output { status, stdout, stderr } = run(&self.nvcc, folder, args)?;
            let messages = String::from_utf8_lossy(&[stdout, stderr].concat()).into_owned();
            if status.success() {
                return Ok(messages);
            }
            Err(Error::Compile { unit: unit.name.clone(), sm: arch.sm.to_string(), messages })
        };
        let mut log = run_step(&stage, &ptx_args)?;
        let ptx = read(&stage.join(format!("{}.ptx", unit.name)))?;
        write(&output("ptx"), portable_ptx(&ptx))?;
        with_path(&stage, fs::remove_dir_all)?;
        log += &run_step(folder, &cubin_args)?;
        write(&output("log"), log)?;
        write(&output("inputs"), inputs)?;
        Ok(true)
    }
}

fn run(nvcc: &Path, folder: &Path, args: &[String]) -> Result<Output, Error> {
    let output = Command::new(nvcc).args(args).current_dir(folder).output();
    output.map_err(|cause| Error::NoCompiler { nvcc: nvcc.to_owned(), cause })
}

/// `__GNUC__` of the compiler that nvcc preprocesses with; none for MSVC.
fn host_gcc() -> Option<u32> {
    let compiler = env::var_os("NVCC_CCBIN").unwrap_or("gcc".into());
    let macros = Command::new(compiler).args(["-dM", "-E", "-"]).output().ok()?.stdout;
    let macros = String::from_utf8_lossy(&macros);
    macros.lines().find_map(|line| line.strip_prefix("#define __GNUC__ ")?.parse().ok())
}

//! The compile driver, against a script that plays nvcc and against the real one.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime};
use std::{env, fs};

use libtest_mimic::{Arguments, Trial};
use ninfer_nvcc::{Cubins, Error, SourceTree, provide};
use ninfer_plan::{Capabilities, KernelOrigin, KernelPlan, Sm};
use tempfile::TempDir;

const FLAGS: [&str; 3] = ["-lineinfo", "-Icuda", "-Xptxas=-warn-spills"];

/// A checkout with the units `a` and `b`, of which only `a` lists the header, and `b` needs FP8.
struct Project(TempDir);

impl Project {
    fn new() -> Self {
        let project = Self(TempDir::with_prefix("two wörds").unwrap());
        fs::create_dir_all(project.path("kernels/cuda")).unwrap();
        let a = "name = 'a'\nsource = 'cuda/a.cu'\nheaders = ['cuda/a.cuh']";
        let b = "name = 'b'\nsource = 'cuda/b.cu'\nneeds = 'fp8'";
        project.write(
            "manifest.toml",
            &format!("cuda_flags = {FLAGS:?}\n[[cuda]]\n{a}\n[[cuda]]\n{b}"),
        );
        // A private symbol, a header of ours and one of the toolkit's: each could leak a folder.
        let header = "#include <cuda_bf16.h>\n\
            namespace { __device__ __noinline__ float f(float x) { return __float2bfloat16(x); } }";
        project.write("cuda/a.cuh", header);
        let source = "#include \"a.cuh\"\n\
            extern \"C\" __global__ void a(float* x) { *x = f(*x) + HAS_FP8 + 2 * HAS_TMA_DECODE; }";
        project.write("cuda/a.cu", source);
        project.write("cuda/b.cu", "");
        project
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.path("kernels").join(name), text).unwrap();
    }

    /// A script that reports `version`, and otherwise creates the file that `-o=` names.
    fn fake_nvcc(&self, version: &str) -> String {
        let script = format!(
            "#!/bin/sh\n[ \"$1\" = --version ] && echo 'release, V{version}' && exit\n\
             grep -rs broken cuda && exit 1\nfor last; do :; done\necho code > \"${{last#-o=}}\"\n"
        );
        // Written by another process: a file that a thread of this one holds open cannot be run.
        let path = self.path(&format!("nvcc-{version}"));
        let install = ["-c", "printf %s \"$1\" > \"$0\" && chmod +x \"$0\""];
        assert!(
            Command::new("sh").args(install).arg(&path).arg(script).status().unwrap().success()
        );
        path.to_str().unwrap().to_owned()
    }

    /// Compiles with FP8, and so both units.
    fn compile(&self, sm: &str, nvcc: &str) -> Result<Cubins, Error> {
        self.compile_with(sm, nvcc, with_fp8())
    }

    fn compile_with(
        &self,
        sm: &str,
        nvcc: &str,
        capabilities: Capabilities,
    ) -> Result<Cubins, Error> {
        self.provide(sm, KernelOrigin::Source { nvcc: nvcc.to_owned(), capabilities })
    }

    fn provide(&self, sm: &str, origin: KernelOrigin) -> Result<Cubins, Error> {
        let sm = Sm::parse(sm)?;
        let folder = self.path(&sm.label()).to_str().unwrap().to_owned();
        provide(&KernelPlan { sm, folder, origin }, &SourceTree::new(self.0.path()), 2)
    }
}

fn with_fp8() -> Capabilities {
    Capabilities { fp8: true, ..Capabilities::default() }
}

fn only_stale_units_are_compiled() {
    let project = Project::new();
    let nvcc = project.fake_nvcc("13.1.115");
    let compiled = |sm, nvcc| project.compile(sm, nvcc).unwrap().compiled;
    assert_eq!(compiled("86", &nvcc), 2);
    let other = project.compile_with("90a", &nvcc, Capabilities::default()).unwrap();
    assert_eq!(other.compiled, 1, "an SM without what `b` needs");
    assert_eq!(compiled("86", &nvcc), 0, "the first SM again");
    assert_eq!(compiled("90a", &nvcc), 2, "a new capability");
    project.write("cuda/b.cu", "");
    assert_eq!(compiled("86", &nvcc), 0, "the same contents, at a later time");
    project.write("cuda/a.cuh", "// edited");
    assert_eq!(compiled("86", &nvcc), 1, "an edited header");
    fs::remove_file(project.path("sm86/b.cubin")).unwrap();
    assert_eq!(compiled("86", &nvcc), 1, "a lost cubin");
    assert_eq!(compiled("86", &project.fake_nvcc("12.8.93")), 2, "another toolkit");
}

fn prebuilt_kernels_say_what_they_were_compiled_with() {
    let project = Project::new();
    let nvcc = project.fake_nvcc("13.1.115");
    let prebuilt = || project.provide("121a", KernelOrigin::Prebuilt);
    for (capabilities, units) in
        [(Capabilities::default(), 1), (Capabilities { shared_kib: 163, ..with_fp8() }, 2)]
    {
        project.compile_with("121a", &nvcc, capabilities).unwrap();
        let found = prebuilt().unwrap();
        assert_eq!(found.arch.capabilities, capabilities);
        assert_eq!(found.units.len(), units);
    }
    let lacks =
        |name| matches!(prebuilt(), Err(Error::NotPrebuilt { path }) if path.ends_with(name));
    fs::remove_file(project.path("sm121a/b.cubin")).unwrap();
    assert!(lacks("b.cubin"));
    fs::write(project.path("sm121a/capabilities.toml"), "fp9 = true").unwrap();
    assert!(lacks("capabilities.toml"));
    fs::remove_file(project.path("sm121a/capabilities.toml")).unwrap();
    assert!(lacks("capabilities.toml"));
}

fn a_failed_build_is_neither_fresh_nor_prebuilt() {
    let project = Project::new();
    let nvcc = project.fake_nvcc("13.1.115");
    let prebuilt = || project.provide("86", KernelOrigin::Prebuilt);
    assert!(matches!(prebuilt(), Err(Error::NotPrebuilt { .. })));
    project.compile("86", &nvcc).unwrap();
    assert_eq!(prebuilt().unwrap().toolkit.release().to_string(), "13.1");

    project.write("cuda/b.cu", "broken");
    for _ in 0..2 {
        assert!(
            matches!(project.compile("86", &nvcc), Err(Error::Compile { unit, .. }) if unit == "b")
        );
    }
    assert!(matches!(prebuilt(), Err(Error::NotPrebuilt { .. })));
}

fn unsound_or_missing_compilers_compile_nothing() {
    let project = Project::new();
    for version in ["12.6.85", "13.2.51", "13.2.78"] {
        let error = project.compile("86", &project.fake_nvcc(version)).unwrap_err();
        assert!(matches!(error, Error::Plan(_)) && error.to_string().contains(version), "{error}");
    }
    assert!(matches!(project.compile("86", "no-such-nvcc"), Err(Error::NoCompiler { .. })));
    assert!(!project.path("sm86").exists());
}

fn real_nvcc() -> String {
    env::var("NINFER_NVCC").unwrap()
}

fn the_flakes_script_gives_the_same_cubin_in_another_folder_at_another_time() {
    let cargo = Project::new();
    let nix = Project::new();
    assert_eq!(cargo.compile("120a", &real_nvcc()).unwrap().warnings, [""; 0]);

    let source = fs::File::options().write(true).open(nix.path("kernels/cuda/a.cu")).unwrap();
    source.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(1)).unwrap();
    let mut script = Command::new("bash");
    script.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../nix/cubin.sh"));
    script.args([&real_nvcc(), "120a", "fp8=1 tma_decode=0", "a", "cuda/a.cu", "out"]).args(FLAGS);
    assert!(script.current_dir(nix.path("kernels")).status().unwrap().success());

    let cubin = fs::read(cargo.path("sm120a/a.cubin")).unwrap();
    assert!(cubin == fs::read(nix.path("kernels/out/a.cubin")).unwrap(), "the cubins differ");
    assert!(cubin.windows(11).any(|name| name == b".debug_line"), "line numbers were lost");
}

fn spills_are_reported_and_unlisted_headers_are_not_found() {
    let project = Project::new();
    // 64 live values, and a launch bound that leaves each thread 32 registers.
    let spilling = "extern \"C\" __global__ __launch_bounds__(1024, 2) void a(volatile float* x) {\n\
        float v[64];\n#pragma unroll\nfor (int i = 0; i < 64; i++) v[i] = x[i];\n\
        #pragma unroll\nfor (int i = 0; i < 64; i++) x[i] = v[63 - i];\n}";
    project.write("cuda/a.cu", spilling);
    // The second time, the unit is fresh and its log is read back.
    for _ in 0..2 {
        let warnings = project.compile("90a", &real_nvcc()).unwrap().warnings;
        assert!(warnings.iter().any(|line| line.contains("spill")), "{warnings:?}");
    }
    project.write("cuda/a.cu", "#include \"b.cu\"");
    let error = project.compile("90a", &real_nvcc()).unwrap_err().to_string();
    assert!(error.contains("b.cu: No such file"), "{error}");
}

macro_rules! trials {
    ($($test:ident if $runs:expr),* $(,)?) => {
        vec![$(Trial::test(stringify!($test), || { $test(); Ok(()) }).with_ignored_flag(!$runs)),*]
    };
}

fn main() {
    let unix = cfg!(unix);
    let nvcc = unix && env::var_os("NINFER_NVCC").is_some();
    let trials = trials![
        only_stale_units_are_compiled if unix,
        prebuilt_kernels_say_what_they_were_compiled_with if unix,
        a_failed_build_is_neither_fresh_nor_prebuilt if unix,
        unsound_or_missing_compilers_compile_nothing if unix,
        the_flakes_script_gives_the_same_cubin_in_another_folder_at_another_time if nvcc,
        spills_are_reported_and_unlisted_headers_are_not_found if nvcc,
    ];
    libtest_mimic::run(&Arguments::from_args(), trials).exit()
}

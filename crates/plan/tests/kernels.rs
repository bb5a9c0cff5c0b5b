//! The manifest, the compiler's versions and its command lines.

use std::fmt::Write;

use insta::assert_snapshot;
use ninfer_plan::{
    Capabilities, CudaArch, KernelManifest, Sm, Toolkit, Unit, embedding_source, portable_ptx,
};

const MANIFEST: &str = r#"
cuda_flags = ["-lineinfo"]

[[cuda]]
name = "norm"
source = "cuda/norm/norm.cu"
headers = ["cuda/common.cuh"]

[[cuda]]
name = "hopper"
source = "cuda/linear/hopper.cu"
headers = ["cuda/common.cuh"]
needs = "wgmma"
flags = ["-DWGMMA"]

[[opencl]]
name = "norm"
source = "opencl/norm.cl"

[[wgsl]]
name = "norm"
source = "wgsl/norm.wgsl"
headers = ["wgsl/lib/common.wgsl"]
"#;

fn banner(version: &str) -> String {
    format!(
        "nvcc: NVIDIA (R) Cuda compiler driver\nCuda compilation tools, release x, V{version}\n"
    )
}

#[test]
fn commands_and_tables() {
    let manifest = KernelManifest::parse(MANIFEST).unwrap();
    let toolkit = Toolkit::accept(&banner("13.1.115")).unwrap();
    let mut text = String::new();
    let hopper = Capabilities { wgmma: true, shared_kib: 227, ..Capabilities::default() };
    for (sm, capabilities) in [("86", Capabilities::default()), ("90a", hopper)] {
        let arch = CudaArch { sm: Sm::parse(sm).unwrap(), capabilities };
        let units = manifest.cuda_units(capabilities);
        for unit in &units {
            writeln!(text, "nvcc {}", unit.ptx_args(arch).join(" ")).unwrap();
            writeln!(text, "nvcc {}", unit.cubin_args(arch.sm).join(" ")).unwrap();
        }
        text += &embedding_source(arch, toolkit.release(), &units);
    }
    assert_snapshot!(text);
}

#[test]
fn each_language_has_its_own_units() {
    let manifest = KernelManifest::parse(MANIFEST).unwrap();
    let files = |units: &[Unit]| units.iter().flat_map(Unit::files).collect::<Vec<_>>().join(" ");
    assert_eq!(files(manifest.opencl_units()), "opencl/norm.cl");
    assert_eq!(files(manifest.wgsl_units()), "wgsl/norm.wgsl wgsl/lib/common.wgsl");
}

#[test]
fn unsound_compilers_are_refused() {
    let mut text = String::new();
    let versions =
        ["11.8.89", "12.6.85", "12.8.93", "12.9.86", "13.1.115", "13.2.51", "13.2.78", "13.3.33"];
    for version in versions {
        for gcc in [14, 15, 16] {
            let toolkit = Toolkit::accept(&banner(version));
            match toolkit.clone().and_then(|it| it.check_gcc(gcc).map(|()| it.release())) {
                Ok(release) => writeln!(text, "{version}, gcc {gcc}: CUDA {release}").unwrap(),
                Err(error) => writeln!(text, "{version}, gcc {gcc}: {error}").unwrap(),
            }
            if toolkit.is_err() {
                break;
            }
        }
    }
    writeln!(text, "{}", Toolkit::accept("gcc (GCC) 12.2.0").unwrap_err()).unwrap();
    assert_snapshot!(text);
}

#[test]
fn faulty_manifests_are_refused() {
    let mut text = String::new();
    for (right, wrong) in [
        ("cuda/linear/hopper.cu", "cuda/norm/norm.cu"),
        ("cuda/common.cuh", "cuda/norm/norm.cu"),
        ("cuda/common.cuh", "cuda/*.cuh"),
        ("cuda/common.cuh", "cuda/../../secret.h"),
        ("cuda/common.cuh", "/usr/include/stdio.h"),
        ("\"hopper\"", "\"norm\""),
        ("\"hopper\"", "\"../hopper\""),
        ("\"wgmma\"", "\"90a\""),
        ("needs =", "archs ="),
        ("wgsl/lib/common.wgsl", "wgsl/norm.wgsl"),
        ("wgsl/lib/common.wgsl", "wgsl/lib/*.wgsl"),
        ("wgsl/norm.wgsl", "opencl/norm.cl"),
        ("headers = [\"wgsl", "flags = [\"wgsl"),
    ] {
        let error = KernelManifest::parse(&MANIFEST.replace(right, wrong)).unwrap_err().to_string();
        writeln!(text, "{wrong}: {}", error.lines().last().unwrap()).unwrap();
    }
    assert_snapshot!(text);
}

#[test]
fn ptx_loses_its_folders_and_nothing_else() {
    let ptx = |home: &str| {
        format!(
            "\t.file\t1 \"{home}cuda/norm/norm.cu\"\n\t.file\t2 \"{home}include/cuda_bf16.hpp\"\n\
             \t.pragma \"/a/cuda/b\";\n"
        )
    };
    for home in ["/build/source/", "/usr/local/cuda/", "/home/a b/include/cuda/", ""] {
        assert_eq!(portable_ptx(&ptx(home)), ptx(""));
    }
}

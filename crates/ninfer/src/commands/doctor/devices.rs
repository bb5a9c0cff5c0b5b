//! The processor, the cards and their drivers.

use std::io;

use indicatif::HumanBytes;
use ninfer_cpu::Isa;
use ninfer_cuda::{CardInfo, Cuda, CudaError, Probe};
use ninfer_host::free_host_memory;
use ninfer_opencl::DeviceInfo;
use ninfer_program::Backend;
use serde_json::{Value, json};

use super::Findings;
use crate::backends;

pub(super) fn processor(findings: &mut Findings) -> io::Result<()> {
    let paths: Vec<_> = Isa::ALL.into_iter().filter(|isa| isa.is_available()).collect();
    let paths: Vec<_> = paths.into_iter().map(Isa::name).collect();
    let (architecture, features) = (std::env::consts::ARCH, features());
    let free = Some(free_host_memory());
    let mut text = format!("{architecture}: {}{}", paths.join(", "), free_text(free));
    if !features.is_empty() {
        text += &format!("\nfeatures: {}", features.join(" "));
    }
    let value = json!({
        "architecture": architecture,
        "isas": paths,
        "features": features,
        "free_bytes": free,
    });
    findings.add("cpu", &text, value)
}

/// The extensions that matter to inference, of those that the processor and the system allow.
fn features() -> Vec<&'static str> {
    macro_rules! detected {
        ($test:ident: $($name:tt)*) => {
            [$(std::arch::$test!($name).then_some($name)),*].into_iter().flatten().collect()
        };
    }
    cfg_select! {
        target_arch = "x86_64" => {
            detected!(is_x86_feature_detected:
                "avx2" "fma" "f16c" "avxvnni" "avx512f" "avx512bw" "avx512vnni" "avx512bf16")
        }
        target_arch = "aarch64" => {
            detected!(is_aarch64_feature_detected: "neon" "fp16" "dotprod" "i8mm" "bf16" "sve")
        }
        _ => Vec::new(),
    }
}

fn free_text(free: Option<u64>) -> String {
    free.map(|free| format!("; {} free", HumanBytes(free))).unwrap_or_default()
}

pub(super) fn cuda(findings: &mut Findings, probe: &Result<Probe, CudaError>) -> io::Result<()> {
    let probe = match probe {
        Ok(probe) => probe,
        Err(error) => {
            return findings.add("cuda", &error.to_string(), json!({ "error": error.to_string() }));
        }
    };
    let (library, version) = (probe.library.display().to_string(), probe.version.to_string());
    let (lines, cards): (String, Vec<_>) =
        probe.cards.iter().enumerate().map(|(device, info)| card(device, info)).unzip();
    let text = format!("driver for CUDA {version} at {library}{lines}");
    findings.add("cuda", &text, json!({ "library": library, "version": version, "cards": cards }))
}

/// Whether the package fits is found by loading its kernels, which is the driver's own verdict.
fn card(device: usize, card: &CardInfo) -> (String, Value) {
    let (name, capability, package) = (&card.name, card.capability.to_string(), card.package());
    let opened = ninfer::embedded().map(|kernels| Cuda::open(device, &kernels));
    let free = opened.iter().flatten().find_map(|cuda| cuda.free_memory().ok());
    let (fits, verdict) = match (&opened, backends::other_package(card)) {
        (Some(Ok(_)), _) => (true, "this package fits".into()),
        (Some(Err(CudaError::OldDriver { release, .. })), Some(advice)) => {
            (false, format!("this package needs driver {release} or newer; {advice}"))
        }
        (Some(Err(error)), _) => (false, error.to_string()),
        (None, Some(advice)) => (false, format!("this package has no CUDA kernels; {advice}")),
        (None, None) => (false, "no CUDA package fits it".into()),
    };
    let (memory, room) = (HumanBytes(card.memory), free_text(free));
    let text = format!("\n{device}: {name}, capability {capability}, {memory}{room}; {verdict}");
    let value = json!({
        "device": device,
        "name": name,
        "capability": capability,
        "memory_bytes": card.memory,
        "free_bytes": free,
        "package": package,
        "fits": fits,
        "verdict": verdict,
    });
    (text, value)
}

pub(super) fn opencl(findings: &mut Findings) -> io::Result<()> {
    let found = match ninfer_opencl::devices() {
        Ok(found) => found,
        Err(error) => {
            let error = error.to_string();
            return findings.add("opencl", &error, json!({ "error": error }));
        }
    };
    let (mut lines, mut devices) = (Vec::new(), Vec::new());
    for (device, info) in found.iter().enumerate() {
        let DeviceInfo { name, platform, driver, is_gpu, memory, .. } = info;
        let (kind, size) = (if *is_gpu { "GPU" } else { "not a GPU" }, HumanBytes(*memory));
        lines.push(format!("{device}: {name}, {kind}, {size}; {platform}, driver {driver}"));
        devices.push(json!({
            "device": device,
            "name": name,
            "platform": platform,
            "driver": driver,
            "gpu": is_gpu,
            "memory_bytes": memory,
        }));
    }
    findings.add("opencl", &lines.join("\n"), json!({ "devices": devices }))
}

//! `ninfer doctor`: what this build and this machine can do, and whether the kernels are right.

use std::io::{self, Write};

use anyhow::{Result, bail, ensure};
use clap::Args;
use indicatif::HumanBytes;
use ninfer_cpu::Isa;
use ninfer_opencl::DeviceInfo;
use ninfer_program::Backend;
use serde_json::{Map, Value, json};

use crate::backends::{self, BackendOptions};
use crate::logging::explain;
use crate::meter::Meter;

#[derive(Args)]
pub(crate) struct Doctor {
    /// Check every op of the chosen back end against the reference
    #[arg(long)]
    self_test: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    backend: BackendOptions,
}

/// Findings, as lines that are shown at once or as members of the final object.
struct Findings(Option<Map<String, Value>>);

impl Findings {
    fn add(&mut self, topic: &str, text: &str, value: Value) -> io::Result<()> {
        match &mut self.0 {
            Some(object) => drop(object.insert(topic.replace('-', "_"), value)),
            None => writeln!(io::stdout(), "{topic:<10} {}", text.replace('\n', "\n           "))?,
        }
        Ok(())
    }
}

impl Doctor {
    pub(crate) fn run(self) -> Result<()> {
        let mut findings = Findings(self.json.then(Map::new));
        build(&mut findings)?;
        processor(&mut findings)?;
        cuda(&mut findings)?;
        opencl(&mut findings)?;
        let verdict = self.try_backend(&mut findings);
        if let Some(object) = findings.0 {
            writeln!(io::stdout(), "{:#}", Value::Object(object))?;
        }
        verdict
    }

    fn try_backend(&self, findings: &mut Findings) -> Result<()> {
        let backend = match self.backend.open() {
            Ok(backend) => backend,
            Err(error) => {
                findings.add("backend", "cannot be used", json!({ "error": explain(&error) }))?;
                bail!(error);
            }
        };
        let (name, free) = (backend.description(), backend.free_memory()?);
        let text = format!("{name}, {} free", HumanBytes(free));
        findings.add("backend", &text, json!({ "description": name, "free_bytes": free }))?;
        if self.self_test { self_test(findings, &*backend) } else { Ok(()) }
    }
}

fn build(findings: &mut Findings) -> io::Result<()> {
    let (package, version) = (backends::package(), env!("CARGO_PKG_VERSION"));
    let toolkit = ninfer::embedded().map(|kernels| kernels.toolkit);
    let kernels = toolkit.map(|toolkit| format!(", kernels from CUDA {toolkit}"));
    let text = format!("{package} {version}{}", kernels.unwrap_or_default());
    findings.add("build", &text, json!({ "package": package, "version": version, "cuda": toolkit }))
}

fn processor(findings: &mut Findings) -> io::Result<()> {
    let paths: Vec<_> = Isa::ALL.into_iter().filter(|isa| isa.is_available()).collect();
    let paths: Vec<_> = paths.into_iter().map(Isa::name).collect();
    let architecture = std::env::consts::ARCH;
    let text = format!("{architecture}: {}", paths.join(", "));
    findings.add("cpu", &text, json!({ "architecture": architecture, "isas": paths }))
}

fn cuda(findings: &mut Findings) -> io::Result<()> {
    let probe = match ninfer_cuda::probe() {
        Ok(probe) => probe,
        Err(error) => {
            return findings.add("cuda", &error.to_string(), json!({ "error": error.to_string() }));
        }
    };
    let (library, version) = (probe.library.display().to_string(), probe.version.to_string());
    let mut text = format!("driver for CUDA {version} at {library}");
    let mut cards = Vec::new();
    for (device, card) in probe.cards.iter().enumerate() {
        let (name, capability, package) = (&card.name, card.capability.to_string(), card.package());
        let (memory, fit) = (HumanBytes(card.memory), package.as_deref().unwrap_or("none"));
        text += &format!("\n{device}: {name}, capability {capability}, {memory}; package: {fit}");
        cards.push(json!({
            "device": device,
            "name": name,
            "capability": capability,
            "memory_bytes": card.memory,
            "package": package,
        }));
    }
    findings.add("cuda", &text, json!({ "library": library, "version": version, "cards": cards }))
}

fn opencl(findings: &mut Findings) -> io::Result<()> {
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

fn self_test(findings: &mut Findings, backend: &dyn Backend) -> Result<()> {
    let cases = ninfer_conformance::cases();
    let meter = Meter::count("self-test".into(), cases.len() as u64);
    let failures = cases.iter().filter_map(|case| {
        let result = case.run(backend);
        meter.add(1);
        result.err().map(|failure| format!("{}: {failure}", case.name()))
    });
    let failures: Vec<_> = failures.collect();
    drop(meter);

    let passed = cases.len() - failures.len();
    let summary = format!("{passed} of {} cases passed", cases.len());
    let text = [&[summary], &failures[..]].concat().join("\n");
    findings.add("self-test", &text, json!({ "passed": passed, "failures": failures }))?;
    ensure!(failures.is_empty(), "this back end gives wrong results here; use another --backend");
    Ok(())
}

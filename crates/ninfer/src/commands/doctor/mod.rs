//! `ninfer doctor`: what this build and this machine can do, and whether the kernels are right.

mod devices;
mod identity;

use std::io::{self, Write};
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use clap::Args;
use indicatif::HumanBytes;
use ninfer_cuda::Probe;
use ninfer_program::Backend;
use serde_json::{Map, Value, json};

use crate::backends::BackendOptions;
use crate::logging::explain;
use crate::meter::Meter;
use crate::terminal;

#[derive(Args)]
pub(crate) struct Doctor {
    /// Check every op of the chosen back end against the reference
    #[arg(long)]
    self_test: bool,
    /// Print one JSON object; with --self-test, it is the report that qualifies a release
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
            None => {
                writeln!(terminal::stdout(), "{topic:<10} {}", text.replace('\n', "\n           "))?
            }
        }
        Ok(())
    }
}

impl Doctor {
    pub(crate) fn run(self) -> Result<()> {
        let mut findings = Findings(self.json.then(Map::new));
        identity::build(&mut findings)?;
        devices::processor(&mut findings)?;
        let probe = ninfer_cuda::probe();
        devices::cuda(&mut findings, &probe)?;
        devices::opencl(&mut findings)?;
        let verdict = self.try_backend(&mut findings, probe.ok());
        if let Some(object) = findings.0 {
            writeln!(terminal::stdout(), "{:#}", Value::Object(object))?;
        }
        verdict
    }

    fn try_backend(&self, findings: &mut Findings, probe: Option<Probe>) -> Result<()> {
        let backend = match self.backend.open() {
            Ok(backend) => backend,
            Err(error) => {
                findings.add("backend", "cannot be used", json!({ "error": explain(&error) }))?;
                bail!(error);
            }
        };
        let (name, free) = (backend.description(), backend.free_memory()?);
        let text = format!("{name}, {} free", HumanBytes(free));
        let cards = probe.filter(|_| self.backend.is_cuda()).map(|it| it.cards).unwrap_or_default();
        let capability = cards.get(self.backend.device()).map(|card| card.capability.to_string());
        let value = json!({ "description": name, "capability": capability, "free_bytes": free });
        findings.add("backend", &text, value)?;
        if self.self_test { self_test(findings, &*backend) } else { Ok(()) }
    }
}

fn self_test(findings: &mut Findings, backend: &dyn Backend) -> Result<()> {
    let (cases, start) = (ninfer_conformance::cases(), Instant::now());
    let meter = Meter::count("self-test".into(), cases.len() as u64);
    let failures = cases.iter().filter_map(|case| {
        let result = case.run(backend);
        meter.add(1);
        result.err().map(|failure| format!("{}: {failure}", case.name()))
    });
    let failures: Vec<_> = failures.collect();
    drop(meter);

    let (passed, seconds) = (cases.len() - failures.len(), start.elapsed().as_secs_f64());
    let summary = format!("{passed} of {} cases passed in {seconds:.1} s", cases.len());
    let untested = backend.untested_kernels();
    let notes: Vec<_> = untested.iter().map(|it| format!("not vouched for: {it}")).collect();
    let text = [&[summary], &failures[..], &notes].concat().join("\n");
    let value =
        json!({ "passed": passed, "failures": failures, "untested": untested, "seconds": seconds });
    findings.add("self-test", &text, value)?;
    ensure!(failures.is_empty(), "this back end gives wrong results here; use another --backend");
    Ok(())
}

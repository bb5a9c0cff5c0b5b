//! What `--backend auto` takes, and why.

use std::io;

use serde_json::json;

use super::findings::Findings;
use crate::backends::BackendOptions;
use crate::backends::auto::{Choice, records_folder};

/// Without a `choice`, the package or the flags have decided.
pub(super) fn add(
    findings: &mut Findings,
    options: &BackendOptions,
    choice: Option<&Choice>,
) -> io::Result<()> {
    let taken = choice.and_then(|choice| choice.taken.as_ref());
    let (backend, reason) = match choice {
        Some(choice) => (taken.map_or("cpu", |taken| taken.api.name()), choice.to_string()),
        None if options.is_cuda() => ("cuda", "cuda, since this is a CUDA package".into()),
        None => ("cpu", "cpu, since --threads or --cpu-isa is given".into()),
    };
    let passed_over = choice.iter().flat_map(|choice| &choice.passed_over);
    let passed_over: Vec<_> = passed_over.map(ToString::to_string).collect();
    let folder = records_folder().filter(|_| choice.is_some_and(|choice| !choice.is_empty()));
    let folder = folder.map(|folder| folder.display().to_string());

    let mut lines = vec![reason.clone()];
    // If it takes the processor, the reason has named them.
    if taken.is_some() {
        lines.extend(passed_over.iter().map(|gpu| format!("not {gpu}")));
    }
    lines.extend(folder.iter().map(|folder| format!("to try the GPUs again, delete {folder}")));
    let value = json!({
        "backend": backend,
        "device": taken.map(|taken| taken.gpu.number),
        "reason": reason,
        "passed_over": passed_over,
        "records": folder,
    });
    findings.add("auto", &lines.join("\n"), value)
}

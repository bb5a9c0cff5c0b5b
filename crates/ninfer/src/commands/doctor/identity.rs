//! Which build this is. The commit is left out, so that an edit to the docs changes no program.

use std::collections::BTreeMap;
use std::env::consts::{ARCH, OS};
use std::{env, fs, io};

use serde_json::json;

use super::findings::Findings;
use crate::backends;
use crate::digest::sha256;

pub(super) fn build(findings: &mut Findings) -> io::Result<()> {
    let package = backends::package();
    let version = env!("CARGO_PKG_VERSION");
    let platform = format!("{OS}-{ARCH}");
    let program = env::current_exe().and_then(fs::read).ok().map(|bytes| sha256(&bytes));
    let embedded = ninfer::embedded();
    let modules = embedded.iter().flat_map(|kernels| kernels.modules());
    let kernels: BTreeMap<_, _> = modules.map(|(name, cubin)| (*name, sha256(cubin))).collect();

    let mut text = format!("{package} {version} for {platform}");
    if let Some(hash) = &program {
        text += &format!("\nprogram {hash}");
    }
    if let Some(embedded) = embedded {
        text += &format!("\nsm_{} kernels from CUDA {}:", embedded.arch().sm, embedded.toolkit());
    }
    for (name, hash) in &kernels {
        text += &format!("\n  {} {name}", &hash[..16]);
    }
    let value = json!({
        "package": package,
        "version": version,
        "platform": platform,
        "program_sha256": program,
        "sm": embedded.map(|kernels| kernels.arch().sm.to_string()),
        "cuda": embedded.map(|kernels| kernels.toolkit().to_string()),
        "kernels": kernels,
    });
    findings.add("build", &text, value)
}

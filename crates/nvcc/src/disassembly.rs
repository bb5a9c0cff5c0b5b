//! Checking that the instructions a unit is written for are in its cubin. ptxas may replace a bulk
//! copy with a call, or drop `setmaxnreg`, and still succeed.

use std::path::Path;
use std::process::Command;

use crate::error::Error;
use crate::files::with_path;
use crate::folder::Cubins;

/// A line for each of the manifest's `instructions` that a kernel lacks, by the nvdisasm beside
/// `nvcc`.
pub fn missing_instructions(cubins: &Cubins, nvcc: &Path) -> Result<Vec<String>, Error> {
    let nvdisasm = nvcc.with_file_name("nvdisasm");
    let mut lines = Vec::new();
    for unit in cubins.units.iter().filter(|unit| !unit.instructions.is_empty()) {
        let output = with_path(&nvdisasm, |tool| {
            Command::new(tool).arg("--print-code").arg(cubins.path(unit)).output()
        })?;
        for line in missing(&String::from_utf8_lossy(&output.stdout), &unit.instructions) {
            lines.push(format!("{} for sm_{}: {line}", unit.name, cubins.arch.sm));
        }
    }
    Ok(lines)
}

fn missing(listing: &str, instructions: &[String]) -> Vec<String> {
    let sections = listing.split("\n.text.").skip(1);
    let kernels: Vec<_> = sections.filter_map(|section| section.split_once(':')).collect();
    if kernels.is_empty() {
        return vec!["nvdisasm lists no kernel".into()];
    }
    let mut lines = Vec::new();
    for (name, code) in kernels {
        for instruction in instructions {
            if !instruction.split('|').any(|form| code.contains(&format!(" {form}"))) {
                lines.push(format!("{name} has no {instruction}"));
            }
        }
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::missing;

    #[test]
    fn every_kernel_must_have_every_instruction() {
        let listing = "\n.text.wide:\n /*0*/ USETMAXREG.DEALLOC 0x28 ;\n /*1*/ @P0 UBLKCP.S.G [UR8] ;\
                       \n.text.slim:\n /*0*/ USETMAXREG.DEALLOC 0x28 ;\n /*1*/ CALL.ABS `(copy) ;";
        let wanted = ["USETMAXREG", "UBLKCP.S.G"].map(String::from);
        assert_eq!(missing(listing, &wanted), ["slim has no UBLKCP.S.G"]);
        assert_eq!(missing(listing, &["UBLKCP|CALL".into()]), [""; 0]);
        assert_eq!(missing(listing, &["IMMA|CALL".into()]), ["wide has no IMMA|CALL"]);
        assert_eq!(missing("", &wanted), ["nvdisasm lists no kernel"]);
    }
}

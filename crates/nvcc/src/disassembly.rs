//! Checking that the instructions a unit is written for are in its cubin. ptxas may replace a bulk
//! copy with a call, or drop `setmaxnreg`, and still succeed.

use std::path::Path;
use std::process::Command;

use ninfer_plan::{KernelOrigin, Kernels, Unit};

use crate::error::{Error, at};

/// A line for each of the manifest's `instructions` that a kernel of `units` lacks.
pub fn missing_instructions(kernels: &Kernels, units: &[&Unit]) -> Result<Vec<String>, Error> {
    let tool = match &kernels.origin {
        KernelOrigin::Source { nvcc } => Path::new(nvcc).with_file_name("nvdisasm"),
        _ => "nvdisasm".into(),
    };
    let mut lines = Vec::new();
    for unit in units.iter().filter(|unit| !unit.instructions.is_empty()) {
        let cubin = Path::new(&kernels.folder).join(format!("{}.cubin", unit.name));
        let output = at(&tool, |tool| Command::new(tool).arg("--print-code").arg(&cubin).output())?;
        let listing = String::from_utf8_lossy(&output.stdout);
        let place = |line| format!("{} for sm_{}: {line}", unit.name, kernels.sm);
        lines.extend(missing(&listing, &unit.instructions).into_iter().map(place));
    }
    Ok(lines)
}

fn missing(listing: &str, instructions: &[String]) -> Vec<String> {
    let sections = listing.split("\n.text.").skip(1).filter_map(|text| text.split_once(':'));
    let kernels: Vec<(&str, &str)> = sections.collect();
    if kernels.is_empty() {
        return vec!["nvdisasm lists no kernel".into()];
    }
    let pairs = kernels.iter().flat_map(|kernel| instructions.iter().map(move |one| (kernel, one)));
    pairs
        .filter(|((_, code), instruction)| !code.contains(&format!(" {instruction}")))
        .map(|((name, _), instruction)| format!("{name} has no {instruction}"))
        .collect()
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
        assert_eq!(missing("", &wanted), ["nvdisasm lists no kernel"]);
    }
}

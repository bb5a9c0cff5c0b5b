//! The bill of materials, in CycloneDX 1.6. It has no time or serial number, so it is reproducible.

use serde_json::{Value, json};

use super::components::SbomComponent;
use crate::build_info::BuildInfo;

pub(super) fn document(
    build: &BuildInfo,
    linked: &[SbomComponent],
    tools: &[SbomComponent],
) -> Value {
    let libraries = linked.iter().map(|library| component(library, "library", "required"));
    // "Excluded" is CycloneDX's word for what is not there at run time.
    let tools = tools.iter().map(|tool| component(tool, "application", "excluded"));
    let stem = build.asset_names().stem;
    json!({
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "version": 1,
        "metadata": {
            "component": {
                "type": "application",
                "bom-ref": stem,
                "name": "ninfer",
                "version": build.version,
                "licenses": [{ "expression": env!("CARGO_PKG_LICENSE") }],
                "hashes": hashes(&build.program_sha256),
                "properties": [{ "name": "ninfer:target", "value": build.target }],
            },
        },
        "components": libraries.chain(tools).collect::<Vec<_>>(),
        "dependencies": [{
            "ref": stem,
            "dependsOn": linked.iter().map(purl).collect::<Vec<_>>(),
        }],
    })
}

fn component(component: &SbomComponent, kind: &str, scope: &str) -> Value {
    let mut value = json!({
        "type": kind,
        "bom-ref": purl(component),
        "name": component.name,
        "version": component.version,
        "scope": scope,
        "purl": purl(component),
    });
    if let Some(license) = &component.license {
        value["licenses"] = json!([{ "expression": license }]);
    }
    if let Some(checksum) = &component.checksum {
        value["hashes"] = hashes(checksum);
    }
    value
}

/// The component's package URL.
fn purl(component: &SbomComponent) -> String {
    let kind = if component.is_crate() { "cargo" } else { "generic" };
    format!("pkg:{kind}/{}@{}", component.name, component.version.replace('+', "%2B"))
}

fn hashes(sha256: &str) -> Value {
    json!([{ "alg": "SHA-256", "content": sha256 }])
}

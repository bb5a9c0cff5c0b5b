//! SHA256SUMS, in the format of `sha256sum`.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};

use crate::folder;

pub(crate) const NAME: &str = "SHA256SUMS";

/// Hashes by file name.
pub(crate) type Sums = BTreeMap<String, String>;

pub(crate) fn to_text(sums: &Sums) -> String {
    sums.iter().map(|(name, hash)| format!("{hash}  {name}\n")).collect()
}

pub(crate) fn parse(text: &str) -> Result<Sums> {
    let mut sums = Sums::new();
    for (number, line) in (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty()) {
        let parts = line.split_once("  ").or(line.split_once(" *"));
        let (hash, name) = parts
            .filter(|(hash, _)| is_hash(hash))
            .with_context(|| format!("line {number} of {NAME} is not a hash and a file name"))?;
        ensure!(folder::is_plain(name), "{NAME} lists {name:?}, which is not a plain file name");
        let repeated = sums.insert(name.into(), hash.to_ascii_lowercase()).is_some();
        ensure!(!repeated, "{NAME} lists {name} twice");
    }
    Ok(sums)
}

fn is_hash(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

//! The targets: each row of nix/targets.toml on each of its platforms.

use std::path::Path;

use anyhow::{Context, Result};
use ninfer_plan::{Row, Table};

use crate::folder;

pub(crate) struct Target {
    /// Such as `sm120a-windows-x86_64`.
    pub(crate) name: String,
    pub(crate) row_name: String,
    pub(crate) row: Row,
    pub(crate) platform: String,
}

impl Target {
    pub(crate) fn all(source: &Path) -> Result<Vec<Self>> {
        let table = Table::parse(&folder::read_text(&source.join("nix/targets.toml"))?)?;
        let targets = table.rows().flat_map(|(row_name, row)| {
            row.platforms.iter().map(move |platform| Self {
                name: format!("{row_name}-{platform}"),
                row_name: row_name.to_owned(),
                row: row.clone(),
                platform: platform.clone(),
            })
        });
        Ok(targets.collect())
    }

    pub(crate) fn find(source: &Path, name: &str) -> Result<Self> {
        let all = Self::all(source)?;
        let known = all.iter().map(|target| &*target.name).collect::<Vec<_>>().join(", ");
        let found = all.into_iter().find(|target| target.name == name);
        found.with_context(|| format!("nix/targets.toml has no target {name}; it has {known}"))
    }

    pub(crate) fn is_windows(&self) -> bool {
        self.platform.starts_with("windows-")
    }
}

//! The table of targets, nix/targets.toml.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::capabilities::{Capabilities, CudaArch};
use crate::compatibility::{DriverRequirement, Offer};
use crate::error::Error;
use crate::sm::Sm;
use crate::version::{ComputeCapability, CudaVersion};

/// Every package that the project builds.
#[derive(Debug, Clone)]
pub struct TargetTable {
    rows: Vec<TargetRow>,
}

/// One package.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct TargetRow {
    /// Such as `sm86-cuda12`.
    pub name: String,
    /// Where it runs, such as `linux-x86_64`.
    pub platforms: Vec<String>,
    /// Its CUDA kernels, if it has any.
    pub kernels: Option<RowKernels>,
}

/// How a row's CUDA kernels are compiled.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RowKernels {
    /// What for.
    pub arch: CudaArch,
    /// With which release of the toolkit.
    pub toolkit: CudaVersion,
}

/// A row as the file has it.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenRow {
    platforms: Vec<String>,
    sm: Option<Sm>,
    cuda: Option<String>,
    capabilities: Option<Capabilities>,
}

impl TargetTable {
    /// Reads the text of nix/targets.toml.
    pub fn parse(text: &str) -> Result<Self, Error> {
        let written: BTreeMap<String, WrittenRow> =
            toml::from_str(text).map_err(|error| Error::Table(error.to_string()))?;
        let faulty = |name: &str, problem: &str| Error::Table(format!("row {name} {problem}"));

        let mut stated = BTreeMap::new();
        for (name, row) in &written {
            let Some(capabilities) = row.capabilities else { continue };
            let sm = row.sm.ok_or_else(|| faulty(name, "has `capabilities`, but no `sm`"))?;
            if let Some(problem) = (CudaArch { sm, capabilities }).problem() {
                return Err(faulty(name, problem));
            }
            if stated.insert(sm, capabilities).is_some() {
                return Err(faulty(name, "states its SM's `capabilities` again; keep one row's"));
            }
        }

        let mut rows = Vec::new();
        for (name, row) in written {
            let kernels = match (row.sm, row.cuda) {
                (None, None) => None,
                (Some(sm), Some(cuda)) => {
                    let toolkit = CudaVersion::parse(&cuda)
                        .ok_or_else(|| faulty(&name, "needs a `cuda` like \"13.1\""))?;
                    let capabilities = stated.get(&sm).copied().unwrap_or_default();
                    Some(RowKernels { arch: CudaArch { sm, capabilities }, toolkit })
                }
                _ => return Err(faulty(&name, "must have both `sm` and `cuda`, or neither")),
            };
            rows.push(TargetRow { name, platforms: row.platforms, kernels });
        }
        Ok(Self { rows })
    }

    /// The rows, in the order of their names.
    pub fn rows(&self) -> &[TargetRow] {
        &self.rows
    }

    /// Every architecture that has a row, oldest first, with the newest toolkit among its rows.
    pub fn archs(&self) -> Vec<RowKernels> {
        let mut all: Vec<_> = self.rows.iter().filter_map(|row| row.kernels).collect();
        all.sort_by_key(|kernels| (kernels.arch.sm, std::cmp::Reverse(kernels.toolkit)));
        all.dedup_by_key(|kernels| kernels.arch.sm);
        all
    }

    /// The one of [`archs`](Self::archs) that a user named.
    pub fn arch(&self, name: &str) -> Result<RowKernels, Error> {
        let sm = Sm::parse(name).ok();
        let found = self.archs().into_iter().find(|kernels| Some(kernels.arch.sm) == sm);
        found.ok_or_else(|| Error::UnknownSm { sm: name.to_owned(), known: self.sm_list() })
    }

    /// The package that [suits](Offer::best) a card under a driver of that release, by its name.
    pub fn best_package(&self, card: ComputeCapability, driver: u32) -> Option<Offer<String>> {
        let offers = self.rows.iter().filter_map(|row| {
            let RowKernels { arch, toolkit } = row.kernels?;
            let oldest_driver = DriverRequirement::of(toolkit).release;
            Some(Offer { package: format!("ninfer-{}", row.name), sm: arch.sm, oldest_driver })
        });
        Offer::best(offers, card, driver)
    }

    pub(crate) fn sm_list(&self) -> String {
        let names: Vec<_> = self.archs().iter().map(|it| it.arch.sm.to_string()).collect();
        names.join(", ")
    }
}

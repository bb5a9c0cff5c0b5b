//! Ties an archive to its cubins.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use memchr::memmem;
use ninfer_plan::{Manifest, Toolkit};

use crate::archive::Members;
use crate::folder;
use crate::targets::Target;

pub(super) struct Kernels {
    pub(super) hashes: BTreeMap<String, String>,
    /// The compiler's full version.
    pub(super) nvcc: String,
}

impl Kernels {
    /// Checks that the row's toolkit made the cubins, and that the programs hold each just once.
    pub(super) fn embedded(
        target: &Target,
        cubins: Option<&Path>,
        source: &Path,
        programs: &Members,
    ) -> Result<Option<Self>> {
        let (Some(sm), Some(cuda)) = (&target.row.sm, &target.row.cuda) else {
            ensure!(cubins.is_none(), "{} has no kernels; drop --kernels", target.name);
            return Ok(None);
        };
        let cubins = cubins.with_context(|| format!("{} needs --kernels", target.name))?;
        let banner = folder::read_text(&cubins.join("nvcc-version"))?;
        let release = Toolkit::accept(&banner)?.release();
        ensure!(release == *cuda, "CUDA {release} compiled the kernels, and the row says {cuda}");

        let manifest = Manifest::parse(&folder::read_text(&source.join("kernels/manifest.toml"))?)?;
        let mut hashes = BTreeMap::new();
        for unit in manifest.units(sm) {
            let path = cubins.join(format!("{}.cubin", unit.name));
            let cubin = folder::read(&path)?;
            let finder = memmem::Finder::new(&cubin);
            let copies = programs.values().flat_map(|it| finder.find_iter(&it.bytes)).count();
            ensure!(copies == 1, "the programs hold {} {copies} times, not once", path.display());
            hashes.insert(unit.name.clone(), folder::sha256(&cubin));
        }
        let nvcc = banner.split_once(", V").and_then(|(_, rest)| rest.split_whitespace().next());
        let nvcc = nvcc.unwrap_or(cuda).to_owned();
        Ok(Some(Self { hashes, nvcc }))
    }
}

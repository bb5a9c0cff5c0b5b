//! Ties an archive to its cubins.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use memchr::memmem;
use ninfer_plan::{KernelManifest, ReleaseTarget, RowKernels, Toolkit};

use crate::archive::ArchiveFiles;
use crate::folder;

pub(super) struct EmbeddedKernels {
    /// Each cubin's hash, by its unit's name.
    pub(super) hashes: BTreeMap<String, String>,
    pub(super) toolkit: Toolkit,
}

impl EmbeddedKernels {
    /// Checks that the row's toolkit made the cubins, and that the programs hold each just once.
    pub(super) fn check(
        target: ReleaseTarget<'_>,
        cubins: Option<&Path>,
        source: &Path,
        programs: &ArchiveFiles,
    ) -> Result<Option<Self>> {
        let Some(RowKernels { arch, toolkit: cuda }) = target.row.kernels else {
            ensure!(cubins.is_none(), "{} has no kernels; drop --kernels", target.name());
            return Ok(None);
        };
        let cubins = cubins.with_context(|| format!("{} needs --kernels", target.name()))?;
        let banner = folder::read_text(&cubins.join("nvcc-version"))?;
        let toolkit = Toolkit::accept(&banner)?;
        let release = toolkit.release();
        ensure!(release == cuda, "CUDA {release} compiled the kernels, and the row says {cuda}");

        let manifest =
            KernelManifest::parse(&folder::read_text(&source.join("kernels/manifest.toml"))?)?;
        let mut hashes = BTreeMap::new();
        for unit in manifest.cuda_units(arch.capabilities) {
            let path = cubins.join(format!("{}.cubin", unit.name));
            let cubin = folder::read(&path)?;
            let finder = memmem::Finder::new(&cubin);
            let copies = programs.values().flat_map(|it| finder.find_iter(&it.bytes)).count();
            ensure!(copies == 1, "the programs hold {} {copies} times, not once", path.display());
            hashes.insert(unit.name, folder::sha256(&cubin));
        }
        Ok(Some(Self { hashes, toolkit }))
    }
}

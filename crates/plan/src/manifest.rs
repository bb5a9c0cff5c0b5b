//! The list of kernel sources, kernels/manifest.toml.

use std::collections::BTreeSet;

use serde::Deserialize;

use crate::capabilities::Capabilities;
use crate::error::Error;

/// One translation unit, which becomes one cubin per SM, an OpenCL program or a WGSL module.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Unit {
    /// The module's name in the engine, and the stem of the cubin's file name.
    pub name: String,
    pub(crate) source: String,
    #[serde(default)]
    headers: Vec<String>,
    /// The capability without which an SM does not get it.
    needs: Option<String>,
    /// After [`KernelManifest::parse`], the common flags and then its own.
    #[serde(default)]
    pub(crate) flags: Vec<String>,
    /// The beginnings of machine instructions that each of its kernels must have.
    #[serde(default)]
    pub instructions: Vec<String>,
}

impl Unit {
    /// The source and its headers, relative to kernels/.
    pub fn files(&self) -> impl Iterator<Item = &str> {
        std::iter::once(&self.source).chain(&self.headers).map(String::as_str)
    }

    /// The user's driver compiles such a unit, so what is meant for nvcc would be ignored.
    fn check_portable(&self) -> Result<(), String> {
        if self.needs.is_some() || !self.flags.is_empty() || !self.instructions.is_empty() {
            return Err(format!("{} can have no needs, flags or instructions", self.source));
        }
        Ok(())
    }

    fn check_needs(&self) -> Result<(), String> {
        let baseline = Capabilities::default();
        match &self.needs {
            Some(needs) if baseline.switch(needs).is_none() => {
                let known: Vec<_> = baseline.switches().into_iter().map(|(name, _)| name).collect();
                Err(format!(
                    "{} needs `{needs}`, which is not one of {}",
                    self.name,
                    known.join(", ")
                ))
            }
            _ => Ok(()),
        }
    }
}

/// Every kernel source, with its headers, its flags and the capability that it needs.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KernelManifest {
    cuda_flags: Vec<String>,
    #[serde(default)]
    cuda: Vec<Unit>,
    #[serde(default)]
    opencl: Vec<Unit>,
    #[serde(default)]
    wgsl: Vec<Unit>,
}

impl KernelManifest {
    /// Reads the text of kernels/manifest.toml.
    pub fn parse(text: &str) -> Result<Self, Error> {
        let mut manifest: Self =
            toml::from_str(text).map_err(|error| Error::Manifest(error.to_string()))?;
        Self::check_entries(&manifest.cuda, "cuda/").map_err(Error::Manifest)?;
        for (units, folder) in [(&manifest.opencl, "opencl/"), (&manifest.wgsl, "wgsl/")] {
            Self::check_entries(units, folder).map_err(Error::Manifest)?;
            units.iter().try_for_each(Unit::check_portable).map_err(Error::Manifest)?;
        }
        for unit in &mut manifest.cuda {
            unit.flags.splice(..0, manifest.cuda_flags.iter().cloned());
        }
        Ok(manifest)
    }

    /// The CUDA units that are compiled for an SM with `capabilities`, in the manifest's order.
    pub fn cuda_units(&self, capabilities: Capabilities) -> Vec<Unit> {
        let is_on = |name: &str| capabilities.switch(name) == Some(true);
        self.cuda.iter().filter(|unit| unit.needs.as_deref().is_none_or(is_on)).cloned().collect()
    }

    /// The OpenCL units, in the manifest's order.
    pub fn opencl_units(&self) -> &[Unit] {
        &self.opencl
    }

    /// The units of the Vulkan, Metal and OpenGL back end, in the manifest's order.
    pub fn wgsl_units(&self) -> &[Unit] {
        &self.wgsl
    }

    fn check_entries(units: &[Unit], folder: &str) -> Result<(), String> {
        let mut names = BTreeSet::new();
        for unit in units {
            let name = &unit.name;
            if !is_plain(name) {
                return Err(format!("the name `{name}` may hold only letters, digits, - and _"));
            }
            if !names.insert(name) {
                return Err(format!("two entries are named {name}; rename one"));
            }
            if let Some(path) = unit.files().find(|path| !is_plain_path(path, folder)) {
                return Err(format!("`{path}` must name one file under {folder}, with no glob"));
            }
            let all_files = units.iter().flat_map(Unit::files);
            if all_files.filter(|path| *path == unit.source).count() > 1 {
                return Err(format!("the source {} is listed twice; keep one", unit.source));
            }
            unit.check_needs()?;
        }
        Ok(())
    }
}

fn is_plain(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '-' | '_'))
}

fn is_plain_path(path: &str, folder: &str) -> bool {
    path.strip_prefix(folder).is_some_and(|rest| rest.split(['/', '.']).all(is_plain))
}

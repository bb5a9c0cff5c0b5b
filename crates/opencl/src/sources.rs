//! The embedded kernel sources. They are the `[[opencl]]` entries of kernels/manifest.toml, repeated
//! here so that a change to its CUDA entries does not rebuild this crate; a test holds the two equal.

use crate::tuning::Abilities;

/// One entry of the manifest: a source file with its headers.
#[derive(Debug)]
pub(crate) struct SourceUnit {
    pub(crate) name: &'static str,
    /// Each file's path and text: the headers in order, then the source.
    files: &'static [(&'static str, &'static str)],
}

macro_rules! units {
    ($($unit:ident = $name:literal: $($file:literal),+;)+) => {
        $(pub(crate) static $unit: SourceUnit = SourceUnit {
            name: $name,
            files: &[$((
                concat!("opencl/", $file),
                include_str!(concat!("../../../kernels/opencl/", $file)),
            )),+],
        };)+
        #[cfg(test)]
        static ALL: &[&SourceUnit] = &[$(&$unit),+];
    };
}

units! {
    ROWS = "rows": "common.h", "step.h", "minifloat.h", "weights.h", "rows.cl";
    NORMS = "norms": "common.h", "norms.cl";
    ELEMENTWISE = "elementwise": "common.h", "elementwise.cl";
    MULTIPLY = "multiply": "common.h", "minifloat.h", "weights.h", "multiply.cl";
    EXPERTS = "experts": "common.h", "experts.cl";
    ATTENTION = "attention": "common.h", "step.h", "minifloat.h", "kv.h", "attention.cl";
    MERGE_SPLITS = "merge-splits": "common.h", "merge_splits.cl";
    CONVOLVE = "convolve": "common.h", "step.h", "delta_net.h", "convolve.cl";
    DELTA_NET = "delta-net": "common.h", "step.h", "delta_net.h", "delta_net.cl";
    SELECT = "select": "common.h", "step.h", "select.cl";
}

/// A unit with the macros that make one program of it.
#[derive(Clone, Debug)]
pub(crate) struct Variant {
    pub(crate) unit: &'static SourceUnit,
    /// The work-items in each of its kernels' groups.
    pub(crate) group: usize,
    macros: String,
}

impl Variant {
    pub(crate) fn new(unit: &'static SourceUnit, group: usize, abilities: &Abilities) -> Self {
        let variant = Self { unit, group, macros: String::new() }.define("GROUP", group);
        variant.define_if(abilities.sub_groups, "SUB_GROUPS", 1)
    }

    pub(crate) fn define(mut self, name: &str, value: impl std::fmt::Display) -> Self {
        self.macros += &format!("#define {name} {value}\n");
        self
    }

    pub(crate) fn define_if(self, wanted: bool, name: &str, value: impl std::fmt::Display) -> Self {
        if wanted { self.define(name, value) } else { self }
    }

    /// Equal for variants that make the same program.
    pub(crate) fn key(&self) -> (&'static str, String) {
        (self.unit.name, self.macros.clone())
    }

    /// The text to compile. The compiler's messages name the files.
    pub(crate) fn source(&self) -> String {
        let files =
            self.unit.files.iter().map(|(path, text)| format!("#line 1 \"{path}\"\n{text}"));
        self.macros.clone() + &files.collect::<String>()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_embedded_files_are_those_of_the_manifest() {
        let text = include_str!("../../../kernels/manifest.toml");
        let manifest = ninfer_plan::KernelManifest::parse(text).unwrap();
        let listed = manifest.opencl_units().iter().map(|unit| {
            let mut files: Vec<&str> = unit.files().collect();
            files.rotate_left(1);
            (unit.name.as_str(), files)
        });
        let embedded =
            ALL.iter().map(|unit| (unit.name, unit.files.iter().map(|file| file.0).collect()));
        assert_eq!(listed.collect::<Vec<_>>(), embedded.collect::<Vec<_>>());
    }
}

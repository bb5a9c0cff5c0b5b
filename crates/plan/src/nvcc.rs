//! How a unit becomes a cubin that is the same in any folder, at any time.
//!
//! Left alone, nvcc puts a hash of the source's absolute path into the names of private symbols,
//! and `-lineinfo` records each file's folder and modification time. So the compilation takes two
//! steps, and the paths are made relative in between. nix/cubin.sh takes the same steps.

use crate::capabilities::CudaArch;
use crate::manifest::Unit;
use crate::sm::Sm;

impl Unit {
    /// nvcc's arguments for the first step, in a folder that holds the unit's files.
    pub fn ptx_args(&self, arch: CudaArch) -> Vec<String> {
        let Self { name, source, .. } = self;
        let mut args = self.flags.clone();
        for (capability, is_on) in arch.capabilities.switches() {
            args.push(format!("-DHAS_{}={}", capability.to_uppercase(), u8::from(is_on)));
        }
        args.extend([
            "-ptx".to_owned(),
            format!("-arch=compute_{}", arch.sm),
            format!("-Xcicc=--orig_src_path_name={source}"),
            source.clone(),
            format!("-o={name}.ptx"),
        ]);
        args
    }

    /// nvcc's arguments for the second step, in a folder that holds the [`portable_ptx`] and not
    /// the sources, whose times would be recorded.
    pub fn cubin_args(&self, sm: Sm) -> Vec<String> {
        let name = &self.name;
        let mut args = self.flags.clone();
        args.extend([
            "-cubin".to_owned(),
            format!("-gencode=arch=compute_{sm},code=sm_{sm}"),
            format!("{name}.ptx"),
            format!("-o={name}.cubin"),
        ]);
        args
    }
}

/// Cuts each source path in `ptx` down to what starts at its last `cuda/` or `include/` folder.
pub fn portable_ptx(ptx: &str) -> String {
    let mut portable = String::with_capacity(ptx.len());
    for line in ptx.split_inclusive('\n') {
        portable.push_str(relative_file_directive(line).as_deref().unwrap_or(line));
    }
    portable
}

/// `line` with its path cut down, if it is a `.file` directive with such a folder in its path.
fn relative_file_directive(line: &str) -> Option<String> {
    if !line.trim_start().starts_with(".file") {
        return None;
    }
    let (directive, path) = line.split_once('"')?;
    let slash = path.rfind("/cuda/").max(path.rfind("/include/"))?;
    Some(format!("{directive}\"{}", &path[slash + 1..]))
}

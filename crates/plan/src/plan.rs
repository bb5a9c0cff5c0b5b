//! From a request to a plan.

use crate::{Error, LinkMode, NativeLibrary, Platform, Sm, Table};

/// What a build was asked for.
#[derive(Debug, Clone, Copy, Default)]
pub struct Request<'a> {
    /// The version of ninfer.
    pub version: &'a str,
    /// The Rust target triple.
    pub target: &'a str,
    /// The enabled Cargo features of the `ninfer` crate.
    pub features: &'a [&'a str],
    /// `NINFER_SM`: the architecture of a CUDA build.
    pub sm: Option<&'a str>,
    /// `NINFER_NVCC`: the compiler, where it is not the `nvcc` on the path.
    pub nvcc: Option<&'a str>,
    /// `NINFER_KERNEL_DIR`: the parent of each SM's kernel folder.
    pub kernel_dir: Option<&'a str>,
    /// A folder that the build may write to.
    pub out_dir: &'a str,
}

/// What a build must do.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Plan {
    /// The file name of the release asset that this build belongs in.
    pub asset: String,
    /// The kernels to embed, in a CUDA build.
    pub kernels: Option<Kernels>,
    /// How native libraries are linked.
    pub link_mode: LinkMode,
    /// The native libraries in the program.
    pub libraries: Vec<NativeLibrary>,
    /// Further libraries, in the syntax of rustc's `-l`.
    pub link_libs: Vec<String>,
    /// Flags for the linker.
    pub link_args: &'static [&'static str],
}

/// One SM's cubins.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Kernels {
    /// Their architecture.
    pub sm: Sm,
    /// Where they are, or are to be put.
    pub folder: String,
    /// Who compiles them.
    pub origin: KernelOrigin,
}

/// Whether this build compiles its kernels.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum KernelOrigin {
    /// The folder already holds them, and no toolkit is needed.
    Prebuilt,
    /// The stale ones are compiled.
    Source {
        /// The compiler to run.
        nvcc: String,
    },
}

impl Plan {
    /// Plans a build, or says why there can be none.
    pub fn new(request: &Request<'_>, table: &Table) -> Result<Self, Error> {
        let platform = Platform::parse(request.target)?;
        request.check_backends(platform)?;
        let link_mode = request.link_mode()?;
        let kernels = Kernels::plan(request, table)?;

        let mut libraries = vec![NativeLibrary::CURL];
        libraries.extend(request.has("media").then_some(NativeLibrary::FFMPEG));
        let link_libs = libraries.iter().flat_map(|it| it.link_libs(link_mode, platform)).collect();

        let row = kernels.as_ref().map_or("cpu".to_owned(), |kernels| kernels.sm.label());
        let (version, extension) = (request.version, platform.archive_extension());
        let asset = format!("ninfer-{version}-{row}-{}.{extension}", platform.name());
        Ok(Self {
            asset,
            kernels,
            link_mode,
            libraries,
            link_libs,
            link_args: platform.link_args(),
        })
    }
}

impl Kernels {
    /// Plans only the kernels, which are the same for every target.
    pub fn plan(request: &Request<'_>, table: &Table) -> Result<Option<Self>, Error> {
        let prebuilt = request.has("prebuilt-kernels");
        if !request.has("cuda") {
            return if prebuilt { Err(Error::PrebuiltWithoutCuda) } else { Ok(None) };
        }
        let sm = request.sm.ok_or_else(|| Error::NoSm { known: table.sm_list() })?;
        let (sm, parent, origin) = if prebuilt {
            // They may come from another flake's row, which this table does not have.
            let sm = Sm::parse(sm)?;
            let parent = request.kernel_dir.ok_or(Error::NoKernelFolder { sm: sm.label() })?;
            (sm, parent, KernelOrigin::Prebuilt)
        } else {
            let nvcc = request.nvcc.unwrap_or("nvcc").to_owned();
            let parent = request.kernel_dir.unwrap_or(request.out_dir);
            (table.sm(sm)?, parent, KernelOrigin::Source { nvcc })
        };
        Ok(Some(Self { folder: format!("{parent}/{}", sm.label()), sm, origin }))
    }
}

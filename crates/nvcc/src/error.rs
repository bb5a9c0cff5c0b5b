//! Why kernels could not be had.

use std::io;
use std::path::PathBuf;

/// A failure to find or compile kernels.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message is its documentation")]
pub enum Error {
    #[error(transparent)]
    Plan(#[from] ninfer_plan::Error),

    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },

    #[error(
        "cannot run {}: {cause}; set NINFER_NVCC to the nvcc of CUDA 13.1, or use \
         `./dev build --sm`, which installs one",
        nvcc.display()
    )]
    NoCompiler { nvcc: PathBuf, cause: io::Error },

    #[error(
        "nvcc failed on the kernel {unit} for sm_{sm}. It sees only the files that \
         kernels/manifest.toml lists for {unit}.\n{messages}"
    )]
    Compile { unit: String, sm: String, messages: String },

    #[error(
        "the prebuilt kernels lack a usable {}; make them with `./dev kernels`, correct \
         NINFER_KERNEL_DIR, or drop the feature `prebuilt-kernels`",
        path.display()
    )]
    NotPrebuilt { path: PathBuf },
}

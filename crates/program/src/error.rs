//! What can go wrong on either side of the seam.

/// A failure to build, load or run a program.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The ops' shapes disagree.
    #[error("the model's shape cannot be run: {0}")]
    Shape(String),
    /// The back end has no kernel for one of the ops.
    #[error(
        "the {backend} back end cannot run this model's {op} op, which has {lacking}{}",
        instead.map(|other| format!("; --backend {other} can")).unwrap_or_default()
    )]
    Unsupported {
        /// The back end that was asked.
        backend: &'static str,
        /// The op's [name](crate::Op::name).
        op: &'static str,
        /// What about the op it cannot do.
        lacking: String,
        /// A back end that can run the program.
        instead: Option<&'static str>,
    },
    /// A step does not fit the program or the capacity that it was loaded with.
    #[error("invalid step: {0}")]
    Step(String),
    /// An allocation failed.
    #[error(
        "{device} could not allocate {} MiB; free some memory, lower --max-context, or use --quantize",
        bytes.div_ceil(1 << 20)
    )]
    OutOfMemory {
        /// Where the memory was asked for.
        device: String,
        /// The size of the failed allocation.
        bytes: u64,
    },
    /// The device or its driver failed. The executor cannot be used again.
    #[error(transparent)]
    Device(Box<dyn std::error::Error + Send + Sync>),
}

/// Returns [`Error::Shape`] or [`Error::Step`] with a formatted reason unless a condition holds.
macro_rules! require {
    ($kind:ident, $condition:expr, $($reason:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::$kind(format!($($reason)+)));
        }
    };
}
pub(crate) use require;

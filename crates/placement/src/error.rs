//! Why a model cannot be placed.

use std::fmt;

/// There is too little memory.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// On a back end that keeps all weights with it.
    #[error(transparent)]
    Engine(#[from] ninfer_engine::Error),
    /// Even with weights in host memory.
    #[error("{0}")]
    TooLarge(Shortfall),
}

/// How far the cards and the host together fall short.
#[derive(Clone, Debug)]
pub struct Shortfall {
    /// The cards, for people.
    pub devices: String,
    /// The least context that would do.
    pub context: usize,
    /// The memory that is too small.
    pub lack: Lack,
    /// What the cards and the host would have to hold together.
    pub total_bytes: u64,
    /// The largest context that would fit, if any would.
    pub largest_context: Option<usize>,
}

/// Which memory is too small.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lack {
    /// A card cannot hold what never leaves it.
    Card {
        /// Its number.
        number: usize,
        /// Bytes needed.
        needed: u64,
        /// Bytes that may be taken.
        free: u64,
    },
    /// The host cannot hold what the cards have no room for.
    Host {
        /// Bytes needed.
        needed: u64,
        /// Bytes that may be taken.
        free: u64,
    },
}

impl fmt::Display for Shortfall {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { devices, context, lack, .. } = self;
        let (Lack::Card { needed, free, .. } | Lack::Host { needed, free }) = *lack;
        let (needed, free) = (needed.div_ceil(1 << 20), free >> 20);
        write!(formatter, "not enough memory on {devices}: a context of {context} tokens needs ")?;
        match lack {
            Lack::Card { number, .. } => write!(
                formatter,
                "{needed} MiB of device {number}, even with weights in host memory,"
            ),
            Lack::Host { .. } => {
                write!(formatter, "{needed} MiB of host memory beside the card's,")
            }
        }?;
        write!(formatter, " and {free} MiB can be had, {} MiB short", needed - free)
    }
}

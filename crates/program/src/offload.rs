//! Which of a program's weights stay in host memory, for a card that has no room for them.

use std::collections::BTreeSet;
use std::ops::{Add, Sub};

use crate::{Op, Pass, Program, Rows};

/// The weights that are kept off the card. Caches, state and activations never are, so steps,
/// snapshots and swaps work as ever. Only a back end that [can](crate::Backend::can_offload) heeds it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Offload {
    /// Positions in [`Program::ops`], each of which [`Program::may_offload`] allows. Of an
    /// [`Experts`](crate::Experts) op, only the routed experts leave.
    pub ops: BTreeSet<usize>,
    /// The card's memory for the cache of those experts. The back end raises it to the least that
    /// it can work with, and takes no more than holds them all.
    pub expert_cache_bytes: u64,
}

impl Program {
    /// Whether the weights of the op at `index` can stay in host memory. The output head and the MTP
    /// pass's projections cannot, nor can a matrix that they share, such as a tied embedding table.
    pub fn may_offload(&self, index: usize) -> bool {
        let is_main = self.pass(Pass::Main).contains(&index);
        match &self.ops[index] {
            Op::Embed(embed) => !self.ops.iter().any(|op| match op {
                Op::Linear(op) => op.matrices.iter().any(|matrix| matrix.id() == embed.table.id()),
                _ => false,
            }),
            Op::Linear(op) => is_main && self.shape(op.input).rows == Rows::Tokens,
            Op::Experts(_) => is_main,
            _ => false,
        }
    }

    /// The same program, with other weights in host memory.
    #[must_use]
    pub fn with_offload(&self, offload: Offload) -> Self {
        assert!(offload.ops.iter().all(|&index| self.may_offload(index)), "{offload:?}");
        Self { offload, ..self.clone() }
    }

    /// The weights that stay in host memory: none, unless [`with_offload`](Self::with_offload) said so.
    pub fn offload(&self) -> &Offload {
        &self.offload
    }
}

/// How the offloaded experts that tokens chose were served. Each count is of pairs of a token and an
/// expert.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ExpertCacheStats {
    /// The expert was on the card already.
    pub hits: u64,
    /// It was uploaded.
    pub uploaded: u64,
    /// The processor computed it.
    pub computed_on_host: u64,
}

impl ExpertCacheStats {
    /// The share of hits, unless nothing has been counted.
    pub fn hit_rate(&self) -> Option<f64> {
        let all = self.hits + self.uploaded + self.computed_on_host;
        (all > 0).then(|| self.hits as f64 / all as f64)
    }
}

impl Add for ExpertCacheStats {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            hits: self.hits + other.hits,
            uploaded: self.uploaded + other.uploaded,
            computed_on_host: self.computed_on_host + other.computed_on_host,
        }
    }
}

impl Sub for ExpertCacheStats {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self {
            hits: self.hits - earlier.hits,
            uploaded: self.uploaded - earlier.uploaded,
            computed_on_host: self.computed_on_host - earlier.computed_on_host,
        }
    }
}

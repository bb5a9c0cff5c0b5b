//! The gated delta net.

use super::Shapes;
use crate::error::require;
use crate::{Buffer, Columns, Error, RmsNorm, Rows, Vector};

/// A causal convolution and SiLU over `qkv`, then for each token and value head, with a
/// single-precision state `S` of `value_dim` by `key_dim`:
///
/// ```text
/// k = k / sqrt(|k|² + 1e-6)
/// q = q / sqrt(|q|² + 1e-6) / sqrt(key_dim)
/// S = S * exp(decay * softplus(a + dt_bias))
/// S = S + sigmoid(b) * (v - S k) kᵀ
/// output = norm(S q) * silu(z)
/// ```
///
/// Each slot holds this op's states and the convolution's last `taps - 1` inputs, and a journal of
/// the `qkv`, `a` and `b` of the latest span's [drafts](crate::Span::drafts).
#[derive(Clone, Debug)]
pub struct DeltaNet {
    /// [`channels`](Self::channels) wide: all query heads, all key heads, all value heads.
    pub qkv: Columns,
    /// `value_heads * value_dim` wide.
    pub z: Columns,
    /// `value_heads` wide.
    pub a: Columns,
    /// `value_heads` wide.
    pub b: Columns,
    /// The number of query heads, and of key heads. Divides `value_heads`.
    pub key_heads: usize,
    /// The number of value heads.
    pub value_heads: usize,
    /// Values in each query and key head.
    pub key_dim: usize,
    /// Values in each value head.
    pub value_dim: usize,
    /// Which key head each value head reads.
    pub head_order: HeadOrder,
    /// [`taps`](Self::taps) rows of `channels`; the last row multiplies the current token.
    pub convolution: Vector,
    /// `-exp(a_log)`, per value head.
    pub decay: Vector,
    /// Per value head.
    pub dt_bias: Vector,
    /// `value_dim` wide, shared by the heads.
    pub norm: RmsNorm,
    /// `value_heads * value_dim` wide.
    pub output: Buffer,
}

/// How value heads share key heads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum HeadOrder {
    /// In runs, as checkpoints have them.
    Grouped,
    /// In turns, as GGUF has them. Undoing that would cut the output matrix's quantisation blocks.
    Tiled,
}

impl DeltaNet {
    /// Under the square root when queries and keys are scaled to unit length.
    pub const LENGTH_EPSILON: f32 = 1e-6;

    /// The width of `qkv`.
    pub fn channels(&self) -> usize {
        2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim
    }

    /// The convolution's length.
    pub fn taps(&self) -> usize {
        self.convolution.len() / self.channels()
    }

    /// The query and key head that `value_head` reads.
    pub fn key_head(&self, value_head: usize) -> usize {
        match self.head_order {
            HeadOrder::Grouped => value_head / (self.value_heads / self.key_heads),
            HeadOrder::Tiled => value_head % self.key_heads,
        }
    }

    /// Bytes that one slot takes for this op, in single precision.
    pub fn slot_bytes(&self) -> usize {
        4 * (self.value_heads * self.value_dim * self.key_dim + (self.taps() - 1) * self.channels())
    }

    /// The values in one journal entry.
    pub fn journal_width(&self) -> usize {
        self.channels() + 2 * self.value_heads
    }

    pub(super) fn check(&self, shapes: Shapes<'_>) -> Result<(), Error> {
        let Self { key_heads, value_heads, value_dim, .. } = *self;
        require!(Shape, self.key_dim > 0 && value_dim > 0, "delta-net heads are empty");
        let grouped = value_heads > 0 && value_heads.is_multiple_of(key_heads);
        require!(Shape, grouped, "{value_heads} value heads cannot share {key_heads} key heads");
        self.decay.check("the delta net's decay", value_heads)?;
        self.dt_bias.check("the delta net's bias", value_heads)?;
        self.norm.weight.check("the delta net's norm", value_dim)?;
        require!(Shape, self.taps() > 0, "the convolution has no taps");
        self.convolution.check("the convolution", self.taps() * self.channels())?;
        let width = value_heads * value_dim;
        let parts = [self.qkv, self.z, self.a, self.b];
        for (part, width) in
            parts.into_iter().zip([self.channels(), width, value_heads, value_heads])
        {
            require!(Shape, part.buffer != self.output, "the delta net writes over its input");
            shapes.expect_part("the delta net's input", part, Rows::Tokens, width)?;
        }
        shapes.expect("the delta net's output", self.output, Rows::Tokens, width)
    }
}

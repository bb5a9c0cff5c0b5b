//! Paged attention.

use super::Shapes;
use crate::error::require;
use crate::{Buffer, Columns, Error, KvDtype, RmsNorm, Rows, Vector};

/// Normalises and rotates each query and key head, appends keys and values to this op's own pages,
/// and attends to the sequence so far *as stored*, with the scale `1 / sqrt(head_dim)`.
#[derive(Clone, Debug)]
pub struct Attention {
    /// `heads * head_dim` wide.
    pub query: Columns,
    /// `kv_heads * head_dim` wide.
    pub key: Columns,
    /// `kv_heads * head_dim` wide.
    pub value: Columns,
    /// `heads * head_dim` wide. The result is multiplied by its sigmoid.
    pub gate: Option<Columns>,
    /// Under GQA, query head `j` reads KV head `j / (heads / kv_heads)`.
    pub heads: usize,
    /// Divides `heads`.
    pub kv_heads: usize,
    /// Values in each head.
    pub head_dim: usize,
    /// Applied to each query head before it is rotated.
    pub query_norm: Option<RmsNorm>,
    /// Applied to each key head before it is rotated.
    pub key_norm: Option<RmsNorm>,
    /// The rotation of queries and keys.
    pub rope: Rope,
    /// What each token sees.
    pub mask: AttentionMask,
    /// `heads * head_dim` wide.
    pub output: Buffer,
}

/// The positions that a token attends to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AttentionMask {
    /// Its own and those before.
    Causal,
    /// All of its span, which starts at 0. No later step reads the pages, so such ops
    /// [share them](crate::Program::cache_owner), and have one head shape.
    Bidirectional,
}

/// With `n` frequencies, elements `i` and `i + n` of a head turn by the single-precision product
/// `coordinate[axis(i)] * frequencies[i]`. Elements from `2n` on are left alone.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// Radians per position, for each pair.
    pub frequencies: Vector,
    /// Which coordinate each pair follows.
    pub axes: Axes,
    /// Multiplies the rotated elements; 1 except under YaRN.
    pub amplitude: f32,
}

/// How a head's pairs are dealt to time, height and width.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Axes {
    /// In turns, until height and width have had these numbers of pairs; the rest go to time.
    Interleaved([usize; 2]),
    /// The first half to height, and the second to width.
    Halves,
}

impl Axes {
    /// Every pair follows time.
    pub const TIME: Self = Self::Interleaved([0, 0]);
}

impl Rope {
    /// The coordinate that `pair` follows: 0 for time, 1 for height, 2 for width.
    pub fn axis(&self, pair: usize) -> usize {
        match (self.axes, pair % 3) {
            (Axes::Interleaved(shares), axis @ 1..) if pair / 3 < shares[axis - 1] => axis,
            (Axes::Interleaved(_), _) => 0,
            (Axes::Halves, _) => 1 + usize::from(pair >= self.frequencies.len() / 2),
        }
    }
}

impl Attention {
    /// Bytes that one position takes in this op's cache, when tightly packed.
    pub fn token_bytes(&self, kv: KvDtype) -> usize {
        self.kv_heads
            * (kv.keys().head_bytes(self.head_dim) + kv.values().head_bytes(self.head_dim))
    }

    pub(super) fn check(&self, shapes: Shapes<'_>) -> Result<(), Error> {
        let Self { heads, kv_heads, head_dim, .. } = *self;
        require!(Shape, head_dim > 0, "attention heads are empty");
        let grouped = heads > 0 && heads.is_multiple_of(kv_heads);
        require!(Shape, grouped, "{heads} query heads cannot share {kv_heads} KV heads");
        let turned = 2 * self.rope.frequencies.len();
        require!(Shape, turned <= head_dim, "RoPE turns {turned} values of a {head_dim}-wide head");
        for norm in self.query_norm.iter().chain(&self.key_norm) {
            norm.weight.check("a head's norm", head_dim)?;
        }
        let width = heads.saturating_mul(head_dim);
        let kv_width = kv_heads.saturating_mul(head_dim);
        let parts = [(self.query, width), (self.key, kv_width), (self.value, kv_width)];
        for (part, width) in parts.into_iter().chain(self.gate.map(|gate| (gate, width))) {
            require!(Shape, part.buffer != self.output, "attention writes over its input");
            shapes.expect_part("attention's input", part, Rows::Tokens, width)?;
        }
        shapes.expect("attention's output", self.output, Rows::Tokens, width)
    }
}

//! A decoder's shape, checked, in terms that all families share.

pub(crate) mod fields;
mod rope;
mod save;

use ninfer_program::{HeadOrder, limits};

pub(crate) use self::fields::Fields;
pub(crate) use self::rope::Rotation;
use crate::Error;
use crate::error::quoted;

pub(crate) const MAX_LAYERS: usize = 1024;
pub(crate) const MAX_HEADS: usize = 1024;
pub(crate) const MAX_WIDTH: usize = 1 << 20;
const MAX_VOCAB: usize = 1 << 22;
const MAX_POSITIONS: usize = 1 << 30;

/// A stack of pre-norm layers between an embedding and a head.
#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub(crate) hidden: usize,
    /// Rows of the embedding and the head, padding included.
    pub(crate) vocab: usize,
    pub(crate) max_positions: usize,
    pub(crate) epsilon: f32,
    /// Whether the head is the embedding.
    pub(crate) tied: bool,
    /// Added to the stored weights of every norm but the delta net's.
    pub(crate) norm_offset: f32,
    pub(crate) attention: AttentionShape,
    pub(crate) rotation: Rotation,
    pub(crate) layers: Vec<Layer>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Layer {
    /// Takes the place of attention.
    pub(crate) delta_net: Option<DeltaNetShape>,
    pub(crate) feed_forward: FeedForward,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct AttentionShape {
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_dim: usize,
    pub(crate) head_norms: bool,
    pub(crate) gated: bool,
    pub(crate) biased: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct DeltaNetShape {
    pub(crate) key_heads: usize,
    pub(crate) value_heads: usize,
    pub(crate) key_dim: usize,
    pub(crate) value_dim: usize,
    pub(crate) taps: usize,
    pub(crate) head_order: HeadOrder,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum FeedForward {
    Dense { width: usize, biased: bool },
    Experts(ExpertsShape),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct ExpertsShape {
    pub(crate) count: usize,
    pub(crate) chosen: usize,
    pub(crate) width: usize,
    pub(crate) shared_width: Option<usize>,
}

/// What a family's `transformers` class assumes for members that a config leaves out.
pub(crate) struct Defaults {
    /// `None` divides the hidden size among the heads.
    pub(crate) head_dim: Option<usize>,
    pub(crate) max_positions: usize,
    pub(crate) rotary_fraction: f32,
}

impl Config {
    /// A plain decoder: every layer has attention and `feed_forward`. Families amend the result.
    pub(crate) fn read(
        fields: Fields<'_>,
        defaults: &Defaults,
        feed_forward: FeedForward,
    ) -> Result<Self, Error> {
        if let Some(name) =
            fields.text("hidden_act")?.filter(|name| !["silu", "swish"].contains(name))
        {
            return Err(fields.unsupported(format!("the activation {}", quoted(name))));
        }
        let hidden = fields.count("hidden_size", MAX_WIDTH)?;
        let attention = AttentionShape::read(fields, hidden, defaults)?;
        let max_positions =
            fields.count_or("max_position_embeddings", MAX_POSITIONS, defaults.max_positions)?;
        let layers = fields.count("num_hidden_layers", MAX_LAYERS)?;
        Ok(Self {
            hidden,
            vocab: fields.count("vocab_size", MAX_VOCAB)?,
            max_positions,
            epsilon: fields.real_or("rms_norm_eps", 1e-20..=1.0, 1e-6)?,
            tied: fields.flag_or("tie_word_embeddings", false)?,
            norm_offset: 0.0,
            attention,
            rotation: Rotation::read(fields, attention.head_dim, max_positions, defaults)?,
            layers: vec![Layer { delta_net: None, feed_forward }; layers],
        })
    }
}

impl AttentionShape {
    fn read(fields: Fields<'_>, hidden: usize, defaults: &Defaults) -> Result<Self, Error> {
        let heads = fields.count("num_attention_heads", MAX_HEADS)?;
        let kv_heads = fields.count_or("num_key_value_heads", MAX_HEADS, heads)?;
        if !heads.is_multiple_of(kv_heads) {
            let expected = format!("a divisor of the {heads} query heads");
            return Err(fields.wrong("num_key_value_heads", expected));
        }
        let usual = defaults.head_dim.unwrap_or(hidden / heads);
        let head_dim = fields.count_or("head_dim", limits::HEAD_DIM, usual)?;
        if !(1..=limits::HEAD_DIM).contains(&head_dim) {
            let feature =
                format!("attention heads of {head_dim} values (hidden_size / num_attention_heads)");
            return Err(fields.unsupported(feature));
        }
        let biased = fields.flag_or("attention_bias", false)?;
        Ok(Self { heads, kv_heads, head_dim, head_norms: false, gated: false, biased })
    }

    pub(crate) fn query_width(&self) -> usize {
        self.heads * self.head_dim
    }

    pub(crate) fn kv_width(&self) -> usize {
        self.kv_heads * self.head_dim
    }
}

impl DeltaNetShape {
    pub(crate) fn key_width(&self) -> usize {
        self.key_heads * self.key_dim
    }

    pub(crate) fn value_width(&self) -> usize {
        self.value_heads * self.value_dim
    }

    pub(crate) fn channels(&self) -> usize {
        2 * self.key_width() + self.value_width()
    }
}

impl FeedForward {
    pub(crate) fn dense(fields: Fields<'_>, biased: bool) -> Result<Self, Error> {
        Ok(Self::Dense { width: fields.count("intermediate_size", MAX_WIDTH)?, biased })
    }

    pub(crate) fn experts(fields: Fields<'_>, shared_width: Option<usize>) -> Result<Self, Error> {
        let renamed = fields.has("num_local_experts") && !fields.has("num_experts");
        let key = if renamed { "num_local_experts" } else { "num_experts" };
        let count = fields.count(key, limits::EXPERTS)?;
        Ok(Self::Experts(ExpertsShape {
            count,
            chosen: fields.count("num_experts_per_tok", count.min(limits::EXPERTS_PER_TOKEN))?,
            width: fields.count("moe_intermediate_size", MAX_WIDTH)?,
            shared_width,
        }))
    }
}

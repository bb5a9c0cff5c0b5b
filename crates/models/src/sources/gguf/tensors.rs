//! GGUF's tensor names, and the undoing of what its converter does to their values.

use ninfer_weights::Matrix;

use crate::Error;
use crate::families::Family;
use crate::parameter::Part::{self, *};
use crate::parameter::Slot;
use crate::sources::shaped::Shaped;

/// The tensors that stack several parts. The first that is present counts.
const FUSIONS: [(&str, &[Part]); 4] = [
    ("attn_qkv_gate", &[DeltaQuery, DeltaKey, DeltaValue, DeltaZ]),
    ("attn_qkv", &[DeltaQuery, DeltaKey, DeltaValue]),
    ("attn_qkv", &[Query, Key, Value]),
    ("ssm_beta_alpha", &[DeltaB, DeltaA]),
];

pub(super) fn find(shaped: &Shaped<'_>, family: &Family, slot: Slot) -> Result<Matrix, Error> {
    let (config, part) = (shaped.config, slot.parameter.part);
    let stored = stored(shaped, slot)?;
    let map = |change: &dyn Fn(f32) -> f32| {
        Matrix::from_values(1, stored.to_values().into_iter().map(change).collect())
    };
    Ok(match part {
        Query | Key if family.gguf_pairs_adjacent => {
            separate_pairs(&stored, config.attention.head_dim, config.rotation.pairs)
        }
        ALog if stored.to_values().iter().any(|&decay| decay > 0.0) => {
            let reason = "a delta net's decay (ssm_a) is positive; convert the model again";
            return Err(shaped.error(reason.into()));
        }
        ALog => map(&|decay| (-decay).max(f32::MIN_POSITIVE).ln()),
        _ if part.is_offset_norm() => map(&|weight| weight - config.norm_offset),
        _ => stored,
    })
}

fn stored(shaped: &Shaped<'_>, slot: Slot) -> Result<Matrix, Error> {
    let part = slot.parameter.part;
    // The drafting head is the block after the text model's last.
    let layer =
        if slot.parameter.draft { Some(shaped.config.layers.len()) } else { slot.parameter.layer };
    let block = layer.map(|layer| format!("blk.{layer}.")).unwrap_or_default();
    let suffix = match part {
        ALog => "",
        _ if slot.parameter.bias || part == DtBias => ".bias",
        _ => ".weight",
    };
    let full = |stem: &str| format!("{block}{stem}{suffix}");
    let has = |stem: &str| shaped.tensors.contains(&full(stem));
    if let Some((stem, parts)) =
        FUSIONS.iter().find(|(stem, parts)| parts.contains(&part) && has(stem))
    {
        return shaped.member(&full(stem), parts, slot);
    }
    let name = full(stem(part));
    match part {
        FinalNorm if slot.parameter.draft => shaped.whole(&full("nextn.shared_head_norm"), slot),
        FeedForwardNorm if has("post_attention_norm") => {
            shaped.whole(&full("post_attention_norm"), slot)
        }
        Query | AttentionGate if shaped.config.attention.gated => shaped.query_or_gate(&name, slot),
        Convolution => shaped.convolution(&name, slot),
        ExpertGate | ExpertUp if has("ffn_gate_up_exps") => {
            shaped.gates_or_ups(&full("ffn_gate_up_exps"), slot)
        }
        ExpertGate | ExpertUp | ExpertDown => shaped.stacked_experts(&name, slot),
        _ => shaped.whole(&name, slot),
    }
}

fn stem(part: Part) -> &'static str {
    match part {
        Embedding => "token_embd",
        Head => "output",
        FinalNorm => "output_norm",
        InputNorm => "attn_norm",
        FeedForwardNorm => "ffn_norm",
        Query | AttentionGate => "attn_q",
        Key => "attn_k",
        Value => "attn_v",
        QueryNorm => "attn_q_norm",
        KeyNorm => "attn_k_norm",
        AttentionOutput => "attn_output",
        DeltaQuery | DeltaKey | DeltaValue => "attn_qkv",
        DeltaZ => "attn_gate",
        DeltaA => "ssm_alpha",
        DeltaB => "ssm_beta",
        ALog => "ssm_a",
        DtBias => "ssm_dt",
        Convolution => "ssm_conv1d",
        DeltaNorm => "ssm_norm",
        DeltaOutput => "ssm_out",
        Gate => "ffn_gate",
        Up => "ffn_up",
        Down => "ffn_down",
        Router => "ffn_gate_inp",
        SharedScore => "ffn_gate_inp_shexp",
        ExpertGate => "ffn_gate_exps",
        ExpertUp => "ffn_up_exps",
        ExpertDown => "ffn_down_exps",
        SharedGate => "ffn_gate_shexp",
        SharedUp => "ffn_up_shexp",
        SharedDown => "ffn_down_shexp",
        DraftProjection => "nextn.eh_proj",
        EmbeddingNorm => "nextn.enorm",
        HiddenNorm => "nextn.hnorm",
    }
}

/// Moves pair `i` of each head from rows `2i` and `2i + 1` to rows `i` and `i + pairs`.
fn separate_pairs(matrix: &Matrix, head_dim: usize, pairs: usize) -> Matrix {
    let source = |row: usize| {
        let (head, place) = (row - row % head_dim, row % head_dim);
        head + if place < 2 * pairs { 2 * (place % pairs) + place / pairs } else { place }
    };
    matrix.select((0..matrix.rows()).map(source).collect())
}

/// Whether the text model's results are the same without a tensor that it has not asked for: the
/// config has already taken the frequencies, and the others serve drafting or images.
pub(super) fn is_unneeded(name: &str, layers: usize) -> bool {
    let mut pieces = name.split('.');
    match pieces.next() {
        Some("blk") => pieces.next().and_then(|block| block.parse().ok()) >= Some(layers),
        first => matches!(first, Some("rope_freqs" | "mtp" | "v" | "mm")),
    }
}

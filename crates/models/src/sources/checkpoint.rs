//! Hugging Face folders.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use ninfer_chat::Resources;
use ninfer_weights::{Checkpoint, Matrix, Tensors};
use serde_json::Value;

use super::shaped::Shaped;
use super::{Contents, RESOURCES, collect, json_object};
use crate::Error;
use crate::config::{Config, Fields};
use crate::error::quoted;
use crate::families::Family;
use crate::parameter::{Part, Slot, Weights};

pub(super) const CONFIG_BYTES: u64 = 4 << 20;
const RESOURCE_BYTES: u64 = 64 << 20;

/// Where the text model stands: in text-only checkpoints, multimodal ones, and bare decoders.
const PREFIXES: [&str; 6] = [
    "model.",
    "model.language_model.",
    "model.text_model.",
    "language_model.model.",
    "language_model.",
    "",
];
const DRAFT_PREFIXES: [&str; 2] = ["mtp.", "model.mtp."];
const HEADS: [&str; 2] = ["lm_head.weight", "language_model.lm_head.weight"];

pub(super) fn read(checkpoint: &Checkpoint) -> Result<Contents, Error> {
    let Checkpoint { folder, tensors } = checkpoint;
    let (path, json) = config_file(folder)?;
    let (family, mut config) = Family::read_config(Fields::new(&path, &json))?;

    let has_norm = |prefix: &&str| tensors.contains(&format!("{prefix}norm.weight"));
    let prefix = PREFIXES.into_iter().find(has_norm).unwrap_or(PREFIXES[0]);
    let head = HEADS.into_iter().find(|name| tensors.contains(name)).unwrap_or(HEADS[0]);
    let mut embedding = format!("{prefix}embed_tokens.weight");
    if config.tied && tensors.contains(head) {
        match tensors.contains(&embedding) {
            true => config.tied = look_equal(tensors, &embedding, head),
            false => embedding = head.into(),
        }
    }
    let shaped = Shaped::new(tensors, &config);
    let weights = collect(&shaped, config.slots(), |slot| match slot.parameter.part {
        Part::Embedding => shaped.whole(&embedding, slot),
        Part::Head => shaped.whole(head, slot),
        _ => find(&shaped, prefix, slot),
    })?;
    // A layer or a bias that the config leaves out would change the results without a word.
    let layers = format!("{prefix}layers.");
    let is_weight = |name: &&str| name.ends_with(".weight") || name.ends_with(".bias");
    if let Some(name) = shaped.left_over().filter(is_weight).find(|it| it.starts_with(&layers)) {
        return Err(shaped.error(format!(
            "config.json has no place for the tensor {}; use the config that came with the weights",
            quoted(name)
        )));
    }
    Ok(Contents { name: name(folder), family, config, weights })
}

pub(super) fn config_file(folder: &Path) -> Result<(PathBuf, Value), Error> {
    let path = folder.join("config.json");
    let missing = "the file is missing; copy it from the model's repository to beside the weights";
    let text = read_file(&path, CONFIG_BYTES)?.ok_or_else(|| Error::model(&path, missing))?;
    let json = json_object(&path, &text)?;
    Ok((path, json))
}

pub(super) fn draft_prefix(tensors: &Tensors) -> Option<&'static str> {
    DRAFT_PREFIXES.into_iter().find(|prefix| tensors.contains(&format!("{prefix}fc.weight")))
}

pub(super) fn draft(tensors: &Tensors, config: &Config) -> Result<Weights, Error> {
    let (shaped, prefix) =
        (Shaped::new(tensors, config), draft_prefix(tensors).unwrap_or_default());
    collect(&shaped, config.draft_slots(), |slot| find(&shaped, prefix, slot))
}

fn find(shaped: &Shaped<'_>, prefix: &str, slot: Slot) -> Result<Matrix, Error> {
    use Part::*;
    let part = slot.parameter.part;
    let layer = slot.parameter.layer.map(|layer| format!("layers.{layer}.")).unwrap_or_default();
    let module = format!("{prefix}{layer}{}", module(part));
    let name = format!("{module}.{}", if slot.parameter.bias { "bias" } else { "weight" });
    match part {
        Query | AttentionGate if shaped.config.attention.gated => shaped.query_or_gate(&name, slot),
        DeltaQuery | DeltaKey | DeltaValue => {
            shaped.member(&name, &[DeltaQuery, DeltaKey, DeltaValue], slot)
        }
        ALog | DtBias => shaped.whole(&module, slot),
        Convolution => shaped.convolution(&name, slot),
        ExpertGate | ExpertUp | ExpertDown => {
            let stack = if part == ExpertDown { "down_proj" } else { "gate_up_proj" };
            let stack = format!("{prefix}{layer}mlp.experts.{stack}");
            let spellings = [format!("{stack}.weight"), stack];
            match spellings.iter().find(|name| shaped.tensors.contains(name)) {
                Some(stack) if part == ExpertDown => shaped.stacked_experts(stack, slot),
                Some(stack) => shaped.gates_or_ups(stack, slot),
                None => {
                    shaped.single_experts(|expert| name.replace('*', &expert.to_string()), slot)
                }
            }
        }
        _ => shaped.whole(&name, slot),
    }
}

fn module(part: Part) -> &'static str {
    use Part::*;
    match part {
        Embedding => "embed_tokens",
        Head => "lm_head",
        FinalNorm => "norm",
        InputNorm => "input_layernorm",
        FeedForwardNorm => "post_attention_layernorm",
        Query | AttentionGate => "self_attn.q_proj",
        Key => "self_attn.k_proj",
        Value => "self_attn.v_proj",
        QueryNorm => "self_attn.q_norm",
        KeyNorm => "self_attn.k_norm",
        AttentionOutput => "self_attn.o_proj",
        DeltaQuery | DeltaKey | DeltaValue => "linear_attn.in_proj_qkv",
        DeltaZ => "linear_attn.in_proj_z",
        DeltaA => "linear_attn.in_proj_a",
        DeltaB => "linear_attn.in_proj_b",
        ALog => "linear_attn.A_log",
        DtBias => "linear_attn.dt_bias",
        Convolution => "linear_attn.conv1d",
        DeltaNorm => "linear_attn.norm",
        DeltaOutput => "linear_attn.out_proj",
        Gate => "mlp.gate_proj",
        Up => "mlp.up_proj",
        Down => "mlp.down_proj",
        Router => "mlp.gate",
        SharedScore => "mlp.shared_expert_gate",
        ExpertGate => "mlp.experts.*.gate_proj",
        ExpertUp => "mlp.experts.*.up_proj",
        ExpertDown => "mlp.experts.*.down_proj",
        SharedGate => "mlp.shared_expert.gate_proj",
        SharedUp => "mlp.shared_expert.up_proj",
        SharedDown => "mlp.shared_expert.down_proj",
        DraftProjection => "fc",
        EmbeddingNorm => "pre_fc_norm_embedding",
        HiddenNorm => "pre_fc_norm_hidden",
    }
}

/// Tied checkpoints often hold a copy of the embedding as their head, but a fine-tune may have
/// trained that head and left the flag set. Training moves every row of a head, so a few tell.
fn look_equal(tensors: &Tensors, one: &str, other: &str) -> bool {
    let (Ok(one), Ok(other)) = (tensors.get(one), tensors.get(other)) else { return false };
    let sample = |matrix: Matrix| {
        let rows = (0..matrix.rows()).step_by(matrix.rows() / 16 + 1).collect();
        let values = matrix.select(rows).to_values();
        matrix.release();
        values
    };
    let small = matches!(*one.shape(), [_, 1..=crate::config::MAX_WIDTH]);
    small && one.shape() == other.shape() && sample(one.matrix()) == sample(other.matrix())
}

/// `OWNER/NAME` for a snapshot in the hub cache, and otherwise the folder's own name.
fn name(folder: &Path) -> String {
    let folder = folder.canonicalize().unwrap_or_else(|_| folder.to_owned());
    let names: Vec<_> = folder.iter().rev().take(3).map(|name| name.to_string_lossy()).collect();
    match &names[..] {
        [_, kind, repository] if kind == "snapshots" && repository.starts_with("models--") => {
            repository["models--".len()..].replace("--", "/")
        }
        _ => names.first().map(|name| name.to_string()).unwrap_or_default(),
    }
}

pub(super) fn resources(folder: &Path) -> Result<Resources, Error> {
    let mut resources = Resources::new();
    for name in RESOURCES {
        let bytes = read_file(&folder.join(name), RESOURCE_BYTES)?;
        resources.extend(bytes.map(|bytes| (name.to_owned(), bytes)));
    }
    Ok(resources)
}

/// The bytes of a regular file of at most `limit`, or `None` if it is absent.
pub(super) fn read_file(path: &Path, limit: u64) -> Result<Option<Vec<u8>>, Error> {
    let metadata = match fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        metadata => metadata.map_err(|error| Error::model(path, error))?,
    };
    if !metadata.is_file() || metadata.len() > limit {
        let reason = format!(
            "it must be a regular file of at most {} MiB; get the model again",
            limit >> 20
        );
        return Err(Error::model(path, reason));
    }
    let bytes = fs::read(path).map_err(|error| Error::model(path, error))?;
    if bytes.starts_with(b"version https://git-lfs") {
        return Err(Error::model(
            path,
            "this is a Git LFS pointer; run `git lfs pull` in its folder",
        ));
    }
    Ok(Some(bytes))
}

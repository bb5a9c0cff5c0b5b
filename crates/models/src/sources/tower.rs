//! Towers in checkpoints and containers, and what all sources of towers share.

use std::path::Path;

use ninfer_chat::Resources;
use ninfer_weights::{Checkpoint, Container, Format, Matrix};

use super::checkpoint::{CONFIG_BYTES, config_file, read_file};
use super::gguf::projector;
use super::shaped::Shaped;
use super::{Origin, VECTOR_VALUES, json_object};
use crate::config::Fields;
use crate::processor::FILES;
use crate::tower::{Kind, Parts, Piece, Shape, Slot, Weight, Weights};
use crate::{Error, Model, synthetic};

/// A model's tower: the one in `named`, or else its own.
pub(crate) fn tower(model: &Model, named: Option<&Path>) -> Result<Option<Parts>, Error> {
    if let Some(path) = named {
        return projector::open(path, model).map(Some);
    }
    let Some(kind) = model.family.tower else { return Ok(None) };
    match &model.origin {
        Origin::Checkpoint(file) => in_checkpoint(file, kind, model),
        Origin::Container(file) => in_container(file, kind, model),
        Origin::Gguf(file) => projector::beside(file, model),
        Origin::Synthetic(made) if made.tower.is_null() => Ok(None),
        Origin::Synthetic(made) => {
            let fields = Fields::new(&model.path, &made.tower);
            let shape = Shape::read(kind, fields, fields, model.config.hidden)?;
            Ok(Some(synthetic::tower(&model.path, shape)))
        }
    }
}

fn in_checkpoint(file: &Checkpoint, kind: Kind, model: &Model) -> Result<Option<Parts>, Error> {
    let patch = module(kind, Piece::Patch.of(None));
    let has_tower = |root: &&str| file.tensors.contains(&format!("{root}{patch}.weight"));
    // Fine-tunes of the text model often keep the tower's config without its weights.
    let Some(root) = ["model.", ""].into_iter().find(has_tower) else { return Ok(None) };
    let (path, json) = config_file(&file.folder)?;
    let whole = Fields::new(&path, &json);
    let Some(fields) = whole.object("vision_config")? else { return Ok(None) };
    let shape = Shape::read(kind, fields, whole, model.config.hidden)?;
    let shaped = Shaped::new(&file.tensors, &model.config);
    let weights = collect(&shaped, &shape, |slot| {
        let Slot { weight, rows, cols } = slot;
        let name = format!("{root}{}.{}", module(kind, weight), suffix(weight));
        match weight.piece {
            Piece::Patch if !weight.bias => {
                let kernels =
                    shaped.get(&name, &[rows, 3, shape.frames, shape.patch, shape.patch])?;
                Ok(narrowed(cols, shaped.finite(&name, &kernels)?, kernels.format()))
            }
            piece if piece.is_attention_input() && kind == Kind::Qwen => {
                third(&shaped, &name, slot)
            }
            _ => shaped.get(&name, &[rows, cols]),
        }
    })?;
    let files = processor_files(&file.folder)?;
    Ok(Some(Parts { path: file.folder.clone(), shape, weights, files }))
}

fn module(kind: Kind, weight: Weight) -> String {
    let [qwen, idefics] = match weight.piece {
        Piece::Patch => ["visual.patch_embed.proj", "vision_model.embeddings.patch_embedding"],
        Piece::Positions => ["visual.pos_embed", "vision_model.embeddings.position_embedding"],
        Piece::AttentionNorm => ["norm1", "layer_norm1"],
        Piece::Query => ["attn.qkv", "self_attn.q_proj"],
        Piece::Key => ["attn.qkv", "self_attn.k_proj"],
        Piece::Value => ["attn.qkv", "self_attn.v_proj"],
        Piece::AttentionOutput => ["attn.proj", "self_attn.out_proj"],
        Piece::FeedForwardNorm => ["norm2", "layer_norm2"],
        Piece::Up => ["mlp.linear_fc1", "mlp.fc1"],
        Piece::Down => ["mlp.linear_fc2", "mlp.fc2"],
        Piece::FinalNorm => ["visual.merger.norm", "vision_model.post_layernorm"],
        Piece::Merge => ["visual.merger.linear_fc1"; 2],
        Piece::Output => ["visual.merger.linear_fc2", "connector.modality_projection.proj"],
    };
    match (kind, weight.layer) {
        (Kind::Qwen, Some(layer)) => format!("visual.blocks.{layer}.{qwen}"),
        (Kind::Idefics, Some(layer)) => format!("vision_model.encoder.layers.{layer}.{idefics}"),
        (Kind::Qwen, None) => qwen.into(),
        (Kind::Idefics, None) => idefics.into(),
    }
}

/// Newer checkpoints keep both processors in `processor_config.json`, which then comes first.
fn processor_files(folder: &Path) -> Result<Resources, Error> {
    let path = folder.join("processor_config.json");
    let both = read_file(&path, CONFIG_BYTES)?.map(|bytes| json_object(&path, &bytes));
    let (both, mut files) = (both.transpose()?.unwrap_or_default(), Resources::new());
    for (name, member) in FILES.into_iter().zip(["image_processor", "video_processor"]) {
        let bytes = match both.get(member).filter(|settings| settings.is_object()) {
            Some(settings) => Some(settings.to_string().into_bytes()),
            None => read_file(&folder.join(name), CONFIG_BYTES)?,
        };
        files.extend(bytes.map(|bytes| (name.to_owned(), bytes)));
    }
    Ok(files)
}

fn in_container(file: &Container, kind: Kind, model: &Model) -> Result<Option<Parts>, Error> {
    if !file.tensors.contains(&Piece::Patch.of(None).to_string()) {
        return Ok(None);
    }
    let path = file.tensors.path();
    let json = match file.components.get("vision") {
        Some(component) => component.config.clone(),
        None => synthetic::shapes::qwen_tower(),
    };
    let fields = Fields::new(path, &json);
    let shape = Shape::read(kind, fields, fields, model.config.hidden)?;
    let shaped = Shaped::new(&file.tensors, &model.config);
    let weights = collect(&shaped, &shape, |slot| {
        let Slot { weight, rows, cols } = slot;
        match weight.piece {
            norm if file.version < 3 && norm.is_norm() => shaped
                .get(&weight.beside(&format!("{}/{}", norm.name(), suffix(weight))), &[rows, 1]),
            piece if file.version < 3 && piece.is_attention_input() => {
                let name = if weight.bias { "attention/qkv_bias" } else { "attention/qkv" };
                third(&shaped, &weight.beside(name), slot)
            }
            _ => shaped.get(&weight.to_string(), &[rows, cols]),
        }
    })?;
    let read = |name: &str| Some((name.to_owned(), file.resource(name)?.into_owned()));
    let files = FILES.into_iter().filter_map(read).collect();
    Ok(Some(Parts { path: path.to_owned(), shape, weights, files }))
}

/// Asks `find` for every weight that `shape` calls for.
pub(super) fn collect(
    shaped: &Shaped<'_>,
    shape: &Shape,
    find: impl Fn(Slot) -> Result<Matrix, Error>,
) -> Result<Weights, Error> {
    let slots = shape.slots();
    let copied = slots.iter().filter(|slot| !slot.weight.is_packed());
    if copied.map(|slot| slot.rows * slot.cols).sum::<usize>() > VECTOR_VALUES {
        return Err(shaped.error(format!(
            "its tower's norms, biases and positions pass the limit of {VECTOR_VALUES} values"
        )));
    }
    slots.into_iter().map(|slot| Ok((slot.weight, find(slot)?))).collect()
}

/// The query, key or value, from a tensor that stacks all three.
pub(super) fn third(shaped: &Shaped<'_>, name: &str, slot: Slot) -> Result<Matrix, Error> {
    let before = Piece::ATTENTION_INPUTS.iter().take_while(|&&piece| piece != slot.weight.piece);
    let start = before.count() * slot.rows;
    Ok(shaped.get(name, &[3 * slot.rows, slot.cols])?.slice(start..start + slot.rows))
}

/// A matrix of values that were `stored` in another shape, as narrow as they were if it can be.
pub(super) fn narrowed(cols: usize, values: Vec<f32>, stored: Format) -> Matrix {
    let format = if stored == Format::Bf16 { stored } else { Format::F32 };
    Matrix::from_values(cols, values).quantize(format)
}

pub(super) fn suffix(weight: Weight) -> &'static str {
    if weight.bias { "bias" } else { "weight" }
}

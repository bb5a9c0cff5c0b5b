//! llama.cpp's `mmproj` files, which hold the tower of a model that is in another file.

use std::fs;
use std::path::{Path, PathBuf};

use ninfer_chat::Resources;
use ninfer_weights::{Gguf, Matrix, ModelFile};
use serde_json::{Value, json};

use super::config::keys_under;
use super::text;
use crate::config::Fields;
use crate::error::quoted;
use crate::processor::{FILES, published_qwen};
use crate::sources::shaped::Shaped;
use crate::sources::stem;
use crate::sources::tower::{collect, narrowed, suffix, third};
use crate::tower::{Kind, Parts, Piece, Shape, Slot};
use crate::{Error, Model};

/// The endings of projectors' names, from the best.
const PRECISIONS: [&str; 5] = ["bf16", "f16", "fp16", "f32", "q80"];

/// The tower in the file that the user has named.
pub(in crate::sources) fn open(path: &Path, model: &Model) -> Result<Parts, Error> {
    let ModelFile::Gguf(gguf) = ninfer_weights::open(path)? else {
        return Err(Error::model(path, "this is no GGUF file; give the model's mmproj file"));
    };
    read(&gguf, kind(&gguf, model).map_err(|reason| Error::model(path, reason))?, model)
}

/// The tower in the best projector that fits the model, in its folder. A repository that has a
/// folder for each quantisation keeps its projectors one level up.
pub(in crate::sources) fn beside(gguf: &Gguf, model: &Model) -> Result<Option<Parts>, Error> {
    let path = gguf.tensors.path();
    let name = letters(&stem(path));
    let folder = std::path::absolute(path).ok().and_then(|path| Some(path.parent()?.to_owned()));
    let Some(folder) = folder else { return Ok(None) };
    let own_name = letters(&folder.file_name().unwrap_or_default().to_string_lossy());
    let above = folder.parent().filter(|_| name.ends_with(&own_name));
    for path in [Some(&*folder), above].into_iter().flatten().flat_map(|it| candidates(it, &name)) {
        if let ModelFile::Gguf(gguf) = ninfer_weights::open(path)?
            && let Ok(kind) = kind(&gguf, model)
        {
            return read(&gguf, kind, model).map(Some);
        }
    }
    Ok(None)
}

/// The projectors that are named after `model`, and then those that are named after none.
fn candidates(folder: &Path, model: &str) -> Vec<PathBuf> {
    let rank = |path: PathBuf| {
        let file = path.file_name()?.to_string_lossy().to_lowercase();
        let file = file
            .strip_suffix(".gguf")
            .filter(|it| it.contains("mmproj") && !it.starts_with('.'))?;
        let name = letters(file).replace("mmproj", "");
        let precision = PRECISIONS.iter().position(|ending| name.ends_with(ending));
        let owner = &name[..name.len() - precision.map_or(0, |at| PRECISIONS[at].len())];
        let owner = if owner == "model" { "" } else { owner };
        let order = (std::cmp::Reverse(owner.len()), precision.unwrap_or(PRECISIONS.len()));
        model.starts_with(owner).then_some((order, path))
    };
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut ranked: Vec<_> = entries.filter_map(|entry| rank(entry.path())).collect();
    ranked.sort();
    ranked.into_iter().map(|(_, path)| path).collect()
}

/// A name without its case and its separators, on which people differ.
fn letters(name: &str) -> String {
    name.to_lowercase().chars().filter(|letter| letter.is_alphanumeric()).collect()
}

/// The kind of tower in the file, or why it does not go with `model`.
fn kind(gguf: &Gguf, model: &Model) -> Result<Kind, String> {
    let named = text(gguf, "clip.projector_type").or(text(gguf, "clip.vision.projector_type"));
    let kind = match named.ok_or("this is no vision projector; give the model's mmproj file")? {
        "qwen3vl_merger" => Kind::Qwen,
        "idefics3" => Kind::Idefics,
        other => {
            return Err(format!(
                "the projector type {} is not supported; choose Qwen3.5, SmolVLM or Idefics3",
                quoted(other)
            ));
        }
    };
    let output = gguf.tensors.get(&format!("{}.weight", module(kind, Piece::Output)));
    let fits = output.is_ok_and(|output| output.matrix().rows() == model.config.hidden);
    if !fits || model.family.tower != Some(kind) {
        return Err(
            "this projector was made for another model; give the one that came with it".into()
        );
    }
    Ok(kind)
}

fn read(gguf: &Gguf, kind: Kind, model: &Model) -> Result<Parts, Error> {
    let (path, keys) = (gguf.tensors.path(), keys_under(gguf, "clip.vision."));
    let shaped = Shaped::new(&gguf.tensors, &model.config);
    let rows = |name: &str| Ok::<_, Error>(gguf.tensors.get(name)?.matrix().rows());
    let [up, down] = [rows("v.blk.0.ffn_up.weight")?, rows("v.blk.0.ffn_down.weight")?];
    let config = json!({
        "depth": keys["block_count"],
        "num_hidden_layers": keys["block_count"],
        "hidden_size": keys["embedding_length"],
        "intermediate_size": up.max(down),
        "num_heads": keys["attention.head_count"],
        "num_attention_heads": keys["attention.head_count"],
        "patch_size": keys["patch_size"],
        "image_size": keys["image_size"],
        "num_position_embeddings": rows("v.position_embd.weight")?,
        "spatial_merge_size": keys["spatial_merge_size"],
        "scale_factor": keys["projector.scale_factor"],
        "layer_norm_eps": keys["attention.layer_norm_epsilon"],
    });
    let fields = Fields::new(path, &config);
    let shape = Shape::read(kind, fields, fields, model.config.hidden)?;
    let weights = collect(&shaped, &shape, |slot| {
        let Slot { weight, rows, cols } = slot;
        // Early versions of the converter gave each of these two the other's name.
        let piece = match weight.piece {
            Piece::Up if up < down => Piece::Down,
            Piece::Down if up < down => Piece::Up,
            piece => piece,
        };
        let block = weight.layer.map(|layer| format!("v.blk.{layer}.")).unwrap_or_default();
        let name = format!("{block}{}.{}", module(kind, piece), suffix(weight));
        match piece {
            Piece::Patch if !weight.bias => patch(&shaped, &shape, &name),
            _ if piece.is_attention_input() && kind == Kind::Qwen => third(&shaped, &name, slot),
            _ => shaped.get(&name, &[rows, cols]),
        }
    })?;
    // Qwen3-VL's projectors have this type too, and further outputs.
    if let Some(name) = shaped.left_over().next() {
        return Err(shaped.error(format!(
            "a {} tower has no tensor {}; give the projector that came with the model",
            model.family.name,
            quoted(name)
        )));
    }
    Ok(Parts { path: path.to_owned(), shape, weights, files: processor_files(&shape, &keys) })
}

fn module(kind: Kind, piece: Piece) -> &'static str {
    match piece {
        Piece::Patch => "v.patch_embd",
        Piece::Positions => "v.position_embd",
        Piece::AttentionNorm => "ln1",
        Piece::Query | Piece::Key | Piece::Value if kind == Kind::Qwen => "attn_qkv",
        Piece::Query => "attn_q",
        Piece::Key => "attn_k",
        Piece::Value => "attn_v",
        Piece::AttentionOutput => "attn_out",
        Piece::FeedForwardNorm => "ln2",
        Piece::Up => "ffn_up",
        Piece::Down => "ffn_down",
        Piece::FinalNorm => "v.post_ln",
        Piece::Merge => "mm.0",
        Piece::Output if kind == Kind::Qwen => "mm.2",
        Piece::Output => "mm.model.fc",
    }
}

/// The patch projection, from a tensor for each frame.
fn patch(shaped: &Shaped<'_>, shape: &Shape, name: &str) -> Result<Matrix, Error> {
    let mut frames = Vec::new();
    for frame in 0..shape.frames {
        let name = if frame == 0 { name.into() } else { format!("{name}.{frame}") };
        let kernels = shaped.get(&name, &[shape.width, 3, shape.patch, shape.patch])?;
        frames.push((shaped.finite(&name, &kernels)?, kernels.format()));
    }
    let area = shape.patch * shape.patch;
    let planes = (0..3 * shape.width).flat_map(|plane| {
        frames.iter().flat_map(move |(values, _)| &values[plane * area..][..area])
    });
    Ok(narrowed(shape.patch_values(), planes.copied().collect(), frames[0].1))
}

/// The file keeps few of the processor's settings. The rest are those of the published models.
fn processor_files(shape: &Shape, keys: &Value) -> Resources {
    let (mean, deviation) = (&keys["image_mean"], &keys["image_std"]);
    if shape.kind == Kind::Qwen {
        return published_qwen(shape, mean, deviation);
    }
    let settings = json!({
        "image_processor_type": "Idefics3ImageProcessor",
        "image_mean": mean,
        "image_std": deviation,
        "size": { "longest_edge": keys.get("preproc_image_size").unwrap_or(&json!(4 * shape.image)) },
        "max_image_size": { "longest_edge": shape.image },
    });
    [(FILES[0].to_owned(), settings.to_string().into_bytes())].into_iter().collect()
}

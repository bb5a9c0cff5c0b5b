//! GGUF files, as llama.cpp's converter writes them.

mod config;
pub(super) mod projector;
mod tensors;
mod tokenizer;

use ninfer_program::HeadOrder;
use ninfer_weights::Gguf;

pub(super) use self::tokenizer::{resources, token_count};
use super::shaped::Shaped;
use super::{Contents, collect, stem};
use crate::Error;
use crate::config::{Config, Fields};
use crate::error::quoted;
use crate::families::Family;
use crate::parameter::Weights;

pub(super) fn read(gguf: &Gguf) -> Result<Contents, Error> {
    let path = gguf.tensors.path();
    let family = family(gguf).map_err(|reason| Error::model(path, reason))?;
    let mut config = (family.read)(Fields::new(path, &config::translate(gguf, family)?))?;
    for shape in config.layers.iter_mut().filter_map(|layer| layer.delta_net.as_mut()) {
        shape.head_order = HeadOrder::Tiled;
    }
    let shaped = Shaped::new(&gguf.tensors, &config);
    let weights = collect(&shaped, config.slots(), |slot| tensors::find(&shaped, family, slot))?;
    // An unknown tensor, such as a scale, would change the results.
    let layers = config.layers.len();
    if let Some(name) = shaped.left_over().find(|name| !tensors::is_unneeded(name, layers)) {
        return Err(shaped.error(format!(
            "{} models have no tensor {}, so this variant is not supported; choose another file",
            family.name,
            quoted(name)
        )));
    }
    // Some programs keep their models under a hash, with no extension.
    let stated =
        text(gguf, "general.name").filter(|name| !name.is_empty() && path.extension().is_none());
    Ok(Contents { name: stated.map_or_else(|| stem(path), str::to_owned), family, config, weights })
}

pub(super) fn has_draft(gguf: &Gguf, config: &Config) -> bool {
    gguf.tensors.contains(&format!("blk.{}.nextn.eh_proj.weight", config.layers.len()))
}

pub(super) fn draft(gguf: &Gguf, family: &Family, config: &Config) -> Result<Weights, Error> {
    let shaped = Shaped::new(&gguf.tensors, config);
    collect(&shaped, config.draft_slots(), |slot| tensors::find(&shaped, family, slot))
}

fn family(gguf: &Gguf) -> Result<&'static Family, String> {
    let (kind, architecture) = (text(gguf, "general.type"), text(gguf, "general.architecture"));
    if kind == Some("mmproj") || architecture == Some("clip") {
        return Err("this is a vision projector; give the model that it goes with".into());
    }
    if let Some(kind @ ("adapter" | "imatrix")) = kind {
        return Err(format!("this is an {kind}; give a whole model"));
    }
    if gguf.metadata.keys().any(|key| key.contains("hadamard")) {
        return Err("its weights are rotated by a Hadamard transform, which is not supported; choose another file".into());
    }
    Family::of_gguf(architecture.ok_or("it names no architecture; convert the model again")?)
}

fn text<'a>(gguf: &'a Gguf, key: &str) -> Option<&'a str> {
    gguf.metadata.get(key)?.as_str()
}

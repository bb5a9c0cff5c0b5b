//! A GGUF file that holds a text model.

use std::path::PathBuf;
use std::sync::Arc;

use ninfer_chat::Resources;
use ninfer_weights::{Gguf, Matrix, Tensors};

use super::metadata::text;
use super::{config, projector, tokenizer};
use crate::Error;
use crate::config::ConfigFields;
use crate::decoder::Decoder;
use crate::error::quoted;
use crate::families::{self, Family};
use crate::sources::source::{ModelSource, OpenedSource, stem};
use crate::sources::tensors::TensorFile;
use crate::towers::{TowerFamily, TowerModel};
use crate::weight::{Convention, Fold, GgufOrder, Location, Submodel, Weight, WeightSpec};

struct GgufSource {
    file: Gguf,
    family: &'static Family,
    /// The text model's. The block after them is the MTP head.
    layers: usize,
}

pub(in crate::sources) fn open(file: Gguf) -> Result<OpenedSource, Error> {
    let path = file.tensors.path();
    let family = family(&file).map_err(|reason| Error::model(path, reason))?;
    let json = config::translate(&file, family)?;
    let decoder = Decoder::of_family(family, ConfigFields::new(path, &json))?;
    let name = match text(&file, "general.name") {
        // Some programs keep their models under a hash, with no extension.
        Some(stated) if !stated.is_empty() && path.extension().is_none() => stated.to_owned(),
        _ => stem(path),
    };
    let source = GgufSource { file, family, layers: decoder.config.layers.len() };
    Ok(OpenedSource { name, decoder, source: Arc::new(source) })
}

fn family(file: &Gguf) -> Result<&'static Family, String> {
    let kind = text(file, "general.type");
    let architecture = text(file, "general.architecture");
    if kind == Some("mmproj") || architecture == Some("clip") {
        return Err("this is a vision projector; give the model that it goes with".into());
    }
    if let Some(kind @ ("adapter" | "imatrix")) = kind {
        return Err(format!("this is an {kind}; give a whole model"));
    }
    if file.metadata.keys().any(|key| key.contains("hadamard")) {
        return Err("its weights are rotated by a Hadamard transform, which is not supported; choose another file".into());
    }
    let architecture = architecture.ok_or("it names no architecture; convert the model again")?;
    families::by_gguf_architecture(architecture)
}

impl TensorFile for GgufSource {
    const CONVENTION: Convention = Convention::LlamaCpp;

    fn tensors(&self) -> &Tensors {
        &self.file.tensors
    }

    fn locate(&self, spec: &WeightSpec) -> Location {
        let block = match spec.scope.submodel {
            Submodel::Mtp => Some(self.layers),
            Submodel::Text | Submodel::Vision => spec.scope.layer,
        };
        let prefix = block.map(|block| format!("blk.{block}.")).unwrap_or_default();
        self.choose(&prefix, &spec.gguf)
    }

    fn adjust(&self, spec: &WeightSpec, matrix: Matrix) -> Result<Matrix, Error> {
        let is_positive = |decay: &f32| *decay > 0.0;
        if spec.fold == Some(Fold::NegativeExp) && matrix.to_values().iter().any(is_positive) {
            let reason = "a delta net's decay (ssm_a) is positive; convert the model again";
            return Err(Error::model(self.file.tensors.path(), reason));
        }
        match spec.gguf_order {
            GgufOrder::AdjacentPairs { head_dim, pairs } => {
                Ok(separate_pairs(&matrix, head_dim, pairs))
            }
            _ => Ok(matrix),
        }
    }
}

/// Moves pair `i` of each head from rows `2i` and `2i + 1` to rows `i` and `i + pairs`.
fn separate_pairs(matrix: &Matrix, head_dim: usize, pairs: usize) -> Matrix {
    let source = |row: usize| {
        let place = row % head_dim;
        let head_start = row - place;
        if place < 2 * pairs { head_start + 2 * (place % pairs) + place / pairs } else { row }
    };
    matrix.select((0..matrix.rows()).map(source).collect())
}

impl ModelSource for GgufSource {
    fn files(&self) -> &[PathBuf] {
        self.file.tensors.files()
    }

    fn resources(&self) -> Result<Resources, Error> {
        tokenizer::resources(&self.file)
    }

    fn token_count(&self) -> Result<Option<usize>, Error> {
        Ok(tokenizer::token_count(&self.file))
    }

    /// Looks for any unknown tensor, such as a scale.
    fn check_unused(&self, weights: &[Weight]) -> Result<(), Error> {
        for name in self.unused(weights) {
            if !is_outside_text_model(name, self.layers) {
                let reason = format!(
                    "{} models have no tensor {}, so this variant is not supported; choose another file",
                    self.family.name,
                    quoted(name)
                );
                return Err(Error::model(self.file.tensors.path(), reason));
            }
        }
        Ok(())
    }

    fn encoder(
        self: Arc<Self>,
        _family: &'static TowerFamily,
        decoder: &Decoder,
    ) -> Result<Option<TowerModel>, Error> {
        projector::beside(self.file.tensors.path(), decoder)
    }
}

/// Whether a tensor belongs to an MTP head or a tower, or has gone into the config as `rope_freqs`
/// has.
fn is_outside_text_model(name: &str, layers: usize) -> bool {
    let mut pieces = name.split('.');
    match pieces.next() {
        Some("blk") => {
            let block = pieces.next().and_then(|block| block.parse::<usize>().ok());
            block.is_some_and(|block| block >= layers)
        }
        first => matches!(first, Some("rope_freqs" | "mtp" | "v" | "mm")),
    }
}

//! A Hugging Face folder that a test can change and save.

use std::collections::BTreeMap;
use std::fs;

use ninfer_weights::Tensor;
use serde_json::{Value, json};
use tempfile::TempDir;

pub(crate) struct CheckpointFile {
    pub(crate) config: Value,
    pub(crate) tensors: BTreeMap<String, Tensor>,
    /// Tensors of other types than F32.
    pub(crate) raw: BTreeMap<String, TypedBytes>,
    family: &'static str,
}

#[derive(Clone)]
pub(crate) struct TypedBytes {
    dtype: &'static str,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

impl TypedBytes {
    pub(crate) fn new(dtype: &'static str, shape: &[usize], bytes: &[u8]) -> Self {
        Self { dtype, shape: shape.to_vec(), bytes: bytes.to_vec() }
    }
}

impl CheckpointFile {
    pub(crate) fn of(family: &'static str) -> Self {
        let folder = crate::checkpoint(family);
        let file = ninfer_weights::open(&folder).unwrap();
        let tensors = file.tensors().iter().map(|(name, tensor)| (name.to_owned(), tensor.clone()));
        let config =
            serde_json::from_slice(&fs::read(folder.join("config.json")).unwrap()).unwrap();
        Self { config, tensors: tensors.collect(), raw: BTreeMap::new(), family }
    }

    pub(crate) fn save(&self) -> TempDir {
        let folder = tempfile::tempdir().unwrap();
        for name in ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"] {
            fs::copy(crate::checkpoint(self.family).join(name), folder.path().join(name)).unwrap();
        }
        fs::write(folder.path().join("config.json"), self.config.to_string()).unwrap();

        let mut all = self.raw.clone();
        for (name, tensor) in &self.tensors {
            let bytes = tensor.to_values().into_iter().flat_map(f32::to_le_bytes).collect();
            all.insert(
                name.clone(),
                TypedBytes { dtype: "F32", shape: tensor.shape().to_vec(), bytes },
            );
        }
        let mut header = json!({});
        let mut payload = Vec::new();
        for (name, TypedBytes { dtype, shape, bytes }) in all {
            let offsets = [payload.len(), payload.len() + bytes.len()];
            header[name] = json!({ "dtype": dtype, "shape": shape, "data_offsets": offsets });
            payload.extend(bytes);
        }
        let header = header.to_string().into_bytes();
        let file = [(header.len() as u64).to_le_bytes().into(), header, payload].concat();
        fs::write(folder.path().join("model.safetensors"), file).unwrap();
        folder
    }
}

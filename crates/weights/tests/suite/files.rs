//! Small model files, put together from the formats' descriptions without the crate's help.

use std::fs;
use std::path::{Path, PathBuf};

use ninfer_weights::open;
use serde_json::{Value, json};

pub(crate) fn data(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data").join(name)
}

/// A temporary folder.
pub(crate) struct Folder(tempfile::TempDir);

impl Folder {
    pub(crate) fn new() -> Self {
        Self(tempfile::Builder::new().prefix("my modèls ").tempdir().unwrap())
    }

    pub(crate) fn path(&self) -> &Path {
        self.0.path()
    }

    pub(crate) fn put(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, bytes).unwrap();
        path
    }

    pub(crate) fn names(&self) -> Vec<String> {
        let name = |entry: fs::DirEntry| entry.file_name().into_string().unwrap();
        let mut names: Vec<_> = fs::read_dir(self.path()).unwrap().flatten().map(name).collect();
        names.sort();
        names
    }
}

#[track_caller]
pub(crate) fn values(path: impl AsRef<Path>, tensor: &str) -> Vec<f32> {
    open(path).unwrap().tensors().get(tensor).unwrap().to_values()
}

/// Opening `path` must fail with a message that starts with `culprit` and holds `cause`.
#[track_caller]
pub(crate) fn blames(path: &Path, culprit: &Path, cause: &str) {
    let message = open(path).expect_err(cause).to_string();
    let rest = message.strip_prefix(&format!("{}: ", culprit.display()));
    assert!(rest.is_some_and(|rest| rest.contains(cause)), "no {cause:?} in: {message}");
}

#[track_caller]
pub(crate) fn refuses(bytes: impl AsRef<[u8]>, cause: &str) {
    let folder = Folder::new();
    let path = folder.put("model", bytes);
    blames(&path, &path, cause);
}

pub(crate) fn floats(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

pub(crate) fn padded(mut bytes: Vec<u8>, alignment: usize) -> Vec<u8> {
    bytes.resize(bytes.len().next_multiple_of(alignment), 0);
    bytes
}

/// Bytes after their length, as GGUF keeps a string and safetensors its header.
pub(crate) fn counted(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    [&(bytes.as_ref().len() as u64).to_le_bytes(), bytes.as_ref()].concat()
}

/// One row of a test's table of tensors: a name, a type, a shape and bytes.
pub(crate) type TensorRow<'a> = (&'a str, &'a str, &'a [usize], Vec<u8>);

pub(crate) fn scalar(name: &str, value: f32) -> TensorRow<'_> {
    (name, "F32", &[], floats(&[value]))
}

pub(crate) fn safetensors(tensors: &[TensorRow]) -> Vec<u8> {
    let mut header = json!({"__metadata__": {"format": "pt"}});
    let mut data = Vec::new();
    for (name, dtype, shape, bytes) in tensors {
        let offsets = [data.len(), data.len() + bytes.len()];
        header[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": offsets});
        data.extend_from_slice(bytes);
    }
    [counted(header.to_string()), data].concat()
}

/// Version 3, with 32-bit keys, and tensors of a name, a type's number and one value.
pub(crate) fn gguf(keys: &[(&str, u32)], tensors: &[(&str, u32, f32)]) -> Vec<u8> {
    let alignment = keys.iter().find(|key| key.0 == "general.alignment").map_or(32, |key| key.1);
    let mut header = b"GGUF\x03\0\0\0".to_vec();
    let mut data = Vec::new();
    header.extend([tensors.len() as u64, keys.len() as u64].map(u64::to_le_bytes).concat());
    for (key, value) in keys {
        header.extend(counted(key));
        header.extend([4, *value].map(u32::to_le_bytes).concat());
    }
    for (name, kind, value) in tensors {
        data = padded(data, alignment as usize);
        header.extend(counted(name));
        header.extend([1, 1, 0, *kind, data.len() as u32, 0].map(u32::to_le_bytes).concat());
        data.extend(value.to_le_bytes());
    }
    [padded(header, alignment as usize), data].concat()
}

/// Part `index` of three, from 0, whose one tensor is named and filled with that number.
pub(crate) fn gguf_part(index: u32) -> Vec<u8> {
    let keys = [("split.no", index), ("split.count", 3), ("split.tensors.count", 3)];
    gguf(&keys, &[(&index.to_string(), 0, index as f32)])
}

pub(crate) const SET_ID: [u8; 16] = [7; 16];

pub(crate) fn container(version: u8, directory: &Value, payload: &[u8]) -> Vec<u8> {
    let json = directory.to_string();
    let set_id = if version >= 3 { &SET_ID[..] } else { &[] };
    let length = (json.len() as u64).to_le_bytes();
    let header = [b"NINFER\0", &[version][..], &length, set_id, json.as_bytes()].concat();
    [&padded(header, 4096), payload].concat()
}

pub(crate) fn continuation(index: u64, set_id: [u8; 16], payload: &[u8]) -> Vec<u8> {
    let header = [b"NINPRT\0\x03", &index.to_le_bytes()[..], &set_id].concat();
    [&padded(header, 4096), payload].concat()
}

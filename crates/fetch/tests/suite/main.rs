//! The public API, against mocks on loopback.

mod cache;
mod mock;
mod selection;
mod sources;
mod transfer;

use std::fs;
use std::path::{Path, PathBuf};

use mock::MockHub;
use ninfer_fetch::{Error, Hub, ModelId};
use tempfile::TempDir;

const WEIGHT_BYTES: usize = 100_000;
const CHECKPOINT: [&str; 3] = ["config.json", "model.safetensors", "tokenizer.json"];

/// A repository `owner/model`, and an empty `HF_HOME`.
struct Scene {
    mock: MockHub,
    home: TempDir,
}

impl Scene {
    fn new(names: &[&str]) -> Self {
        let files = names.iter().map(|&name| (name.into(), content(name))).collect();
        Self { mock: MockHub::start(files), home: TempDir::with_prefix("hub é ").unwrap() }
    }

    fn hub_with(&self, variables: &[(&str, &str)]) -> Result<Hub, Error> {
        let usual = [
            ("HF_ENDPOINT", &*self.mock.endpoint),
            ("HF_HOME", self.home.path().to_str().unwrap()),
        ];
        Hub::from_variables(|name| {
            Some(variables.iter().chain(&usual).find(|pair| pair.0 == name)?.1.into())
        })
    }

    fn hub(&self) -> Hub {
        self.hub_with(&[]).unwrap()
    }

    fn open(&self, suffix: &str) -> Result<PathBuf, Error> {
        self.hub().open(&id(suffix), &mut |_| {})
    }

    fn path(&self, inside: &str) -> PathBuf {
        self.home.path().join("hub/models--owner--model").join(inside)
    }

    fn snapshot(&self) -> PathBuf {
        self.path("snapshots").join(&self.mock.state().commit)
    }
}

fn id(suffix: &str) -> ModelId {
    ModelId::parse(&format!("hf:owner/model{suffix}")).unwrap().unwrap()
}

/// JSON files are small, and all others large.
fn content(name: &str) -> Vec<u8> {
    let length = if name.ends_with(".json") { 100 } else { WEIGHT_BYTES };
    name.bytes().cycle().take(length).collect()
}

fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name());
    let mut names: Vec<_> = entries.map(|name| name.into_string().unwrap()).collect();
    names.sort();
    names
}

#[track_caller]
fn assert_fails<T>(result: Result<T, impl ToString>, words: &str) {
    let message = result.err().expect("it should fail").to_string();
    assert!(message.contains(words), "{message:?} lacks {words:?}");
}

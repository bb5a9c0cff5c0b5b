//! Finds the checkpoints, and reads the goldens.

use std::path::{Path, PathBuf};
use std::{env, fs};

use libtest_mimic::Failed;
use serde::Deserialize;

use crate::drift::Score;

/// A file in `data/`, which `NINFER_TEST_DATA` names where the tests run away from the source.
pub(crate) fn path(name: &str) -> PathBuf {
    let in_source = || Path::new(env!("CARGO_MANIFEST_DIR")).join("data");
    env::var_os("NINFER_TEST_DATA").map_or_else(in_source, PathBuf::from).join(name)
}

/// SmolLM2-135M-Instruct: the folder in `NINFER_TEST_MODEL`, or the hub cache's.
pub(crate) fn smollm2() -> Option<PathBuf> {
    let folder = |variable| env::var_os(variable).map(PathBuf::from);
    folder("NINFER_TEST_MODEL").or_else(|| {
        let caches = folder("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = folder("HF_HOME").or_else(|| Some(caches?.join("huggingface")));
        let hub = folder("HF_HUB_CACHE").or_else(|| Some(home?.join("hub")))?;
        let model = hub.join("models--HuggingFaceTB--SmolLM2-135M-Instruct");
        let commit = fs::read_to_string(model.join("refs/main")).ok()?;
        let snapshot = model.join("snapshots").join(commit.trim());
        snapshot.join("model.safetensors").exists().then_some(snapshot)
    })
}

#[derive(Deserialize)]
pub(crate) struct Golden {
    /// Texts, scored from their second token.
    pub(crate) documents: Vec<Sequence>,
    /// Questions, each followed by its greedy answer, which alone is scored.
    pub(crate) answers: Vec<Sequence>,
}

#[derive(Deserialize)]
pub(crate) struct Sequence {
    pub(crate) text: String,
    pub(crate) tokens: Vec<u32>,
    log_probs: Vec<f32>,
    top: Vec<u32>,
    leads: Vec<f32>,
}

impl Golden {
    pub(crate) fn read(name: &str) -> Result<Self, Failed> {
        let path = path(&format!("goldens/{name}.json"));
        let text = fs::read(&path).map_err(|error| format!("{}: {error}", path.display()))?;
        Ok(serde_json::from_slice(&text)?)
    }

    pub(crate) fn sequences(&self) -> Vec<&Sequence> {
        self.documents.iter().chain(&self.answers).collect()
    }
}

impl Sequence {
    /// The number of leading tokens that are not scored.
    pub(crate) fn given(&self) -> usize {
        self.tokens.len() - self.log_probs.len()
    }

    pub(crate) fn scores(&self) -> impl Iterator<Item = Score> {
        let score = |at: usize| Score {
            log_prob: self.log_probs[at],
            top: self.top[at],
            lead: self.leads[at],
        };
        (0..self.log_probs.len()).map(score)
    }
}

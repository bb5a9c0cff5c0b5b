//! The texts to score: one file, or the streams that a manifest lists.

use std::collections::HashSet;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::files;

const MANIFEST_MIB: u64 = 4;
const TEXT_MIB: u64 = 32;

pub(super) struct Corpus {
    pub(super) id: String,
    pub(super) mode: &'static str,
    pub(super) source: PathBuf,
    pub(super) streams: Vec<CorpusStream>,
}

#[derive(Clone, Deserialize)]
pub(super) struct CorpusStream {
    pub(super) id: String,
    pub(super) domain: String,
    pub(super) path: PathBuf,
    #[serde(skip)]
    pub(super) text: String,
}

#[derive(Deserialize)]
struct CorpusManifest {
    corpus_id: String,
    streams: Vec<CorpusStream>,
    modes: CorpusModes,
}

#[derive(Deserialize)]
struct CorpusModes {
    #[serde(default)]
    quick: Vec<String>,
    #[serde(default)]
    full: Vec<String>,
}

impl Corpus {
    pub(super) fn of_text(path: &Path) -> Result<Self> {
        let id = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let stream =
            CorpusStream { id, domain: "text".into(), path: path.into(), text: read(path)? };
        Ok(Self { id: "text".into(), mode: "text", source: path.into(), streams: vec![stream] })
    }

    pub(super) fn of_manifest(path: &Path, quick: bool) -> Result<Self> {
        let json = files::read_text(path, MANIFEST_MIB)?;
        Self::parse(path, &json, quick).with_context(|| format!("the corpus {}", path.display()))
    }

    fn parse(path: &Path, json: &str, quick: bool) -> Result<Self> {
        let CorpusManifest { corpus_id, streams, modes } = serde_json::from_str(json)?;
        let (mode, ids) = if quick { ("quick", modes.quick) } else { ("full", modes.full) };
        ensure!(!ids.is_empty(), "modes.{mode} lists no streams");
        check_distinct(streams.iter().map(|stream| &stream.id), "streams")?;
        check_distinct(&ids, &format!("modes.{mode}"))?;

        let mut chosen = Vec::new();
        for id in &ids {
            let stream = streams.iter().find(|stream| stream.id == *id);
            let stream = stream.with_context(|| format!("no stream has the id {id:?}"))?;
            let stays_inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
            ensure!(
                stream.path.components().all(stays_inside),
                "the path of {id:?} must be relative, and may not contain `..`"
            );
            let text = read(&path.with_file_name(&stream.path))?;
            chosen.push(CorpusStream { text, ..stream.clone() });
        }
        Ok(Self { id: corpus_id, mode, source: path.into(), streams: chosen })
    }
}

fn check_distinct<'a>(ids: impl IntoIterator<Item = &'a String>, place: &str) -> Result<()> {
    let mut seen = HashSet::new();
    for id in ids {
        ensure!(seen.insert(id), "{id:?} is in {place} twice");
    }
    Ok(())
}

fn read(path: &Path) -> Result<String> {
    let text = files::read_text(path, TEXT_MIB)?;
    ensure!(!text.is_empty(), "{} is empty", path.display());
    Ok(text)
}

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
    pub(super) streams: Vec<Stream>,
}

#[derive(Clone, Deserialize)]
pub(super) struct Stream {
    pub(super) id: String,
    pub(super) domain: String,
    pub(super) path: PathBuf,
    #[serde(skip)]
    pub(super) text: String,
}

#[derive(Deserialize)]
struct Manifest {
    corpus_id: String,
    streams: Vec<Stream>,
    modes: Modes,
}

#[derive(Deserialize)]
struct Modes {
    #[serde(default)]
    quick: Vec<String>,
    #[serde(default)]
    full: Vec<String>,
}

impl Corpus {
    pub(super) fn of_text(path: &Path) -> Result<Self> {
        let id = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let stream = Stream { id, domain: "text".into(), path: path.into(), text: read(path)? };
        Ok(Self { id: "text".into(), mode: "text", source: path.into(), streams: vec![stream] })
    }

    pub(super) fn of_manifest(path: &Path, quick: bool) -> Result<Self> {
        let json = files::read_text(path, MANIFEST_MIB)?;
        Self::parse(path, &json, quick).with_context(|| format!("the corpus {}", path.display()))
    }

    fn parse(path: &Path, json: &str, quick: bool) -> Result<Self> {
        let Manifest { corpus_id, streams, modes } = serde_json::from_str(json)?;
        let (mode, ids) = if quick { ("quick", modes.quick) } else { ("full", modes.full) };
        ensure!(!ids.is_empty(), "modes.{mode} lists no streams");
        once_each(streams.iter().map(|stream| &stream.id), "streams")?;
        once_each(&ids, &format!("modes.{mode}"))?;

        let streams = ids.iter().map(|id| {
            let stream = streams.iter().find(|stream| stream.id == *id);
            let stream = stream.with_context(|| format!("no stream has the id {id:?}"))?;
            let inward = |part| matches!(part, Component::Normal(_) | Component::CurDir);
            let inside = stream.path.components().all(inward);
            ensure!(inside, "the path of {id:?} must be relative, and may not contain `..`");
            Ok(Stream { text: read(&path.with_file_name(&stream.path))?, ..stream.clone() })
        });
        let streams = streams.collect::<Result<_>>()?;
        Ok(Self { id: corpus_id, mode, source: path.into(), streams })
    }
}

fn once_each<'a>(ids: impl IntoIterator<Item = &'a String>, place: &str) -> Result<()> {
    let mut seen = HashSet::new();
    ids.into_iter().try_for_each(|id| {
        ensure!(seen.insert(id), "{id:?} is in {place} twice");
        Ok(())
    })
}

fn read(path: &Path) -> Result<String> {
    let text = files::read_text(path, TEXT_MIB)?;
    ensure!(!text.is_empty(), "{} is empty", path.display());
    Ok(text)
}

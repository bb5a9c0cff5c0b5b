//! Which of a repository's files the engine needs.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use crate::{Error, ModelId};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const REQUIRED: [&str; 2] = ["config.json", "tokenizer.json"];
const OPTIONAL: [&str; 7] = [
    "generation_config.json",
    "hf_quant_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
];

const PROCESSOR: [&str; 3] =
    ["preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"];
/// The kinds of GGUF projector, best first.
const PROJECTOR_TYPES: [&str; 4] = ["bf16", "f16", "f32", "q8_0"];

pub(crate) struct FileSelection {
    /// The file or folder to open.
    pub(crate) entry: String,
    /// Weights come last, so that a snapshot which has them has everything.
    pub(crate) files: Vec<String>,
    /// Needed only for pictures, so a snapshot without them still opens.
    pub(crate) vision: Vec<String>,
    /// The last of `files`, if it names more of them.
    pub(crate) index: Option<String>,
}

pub(crate) fn select(id: &ModelId, listed: &[String]) -> Result<FileSelection, Error> {
    let listing = Files { id, names: listed.iter().map(String::as_str).collect() };
    let path = id.path.as_str();
    if !listing.names.contains(path) {
        return listing.folder(path);
    }
    match path.strip_suffix(SINGLE).or(path.strip_suffix(INDEX)) {
        Some(folder) if folder.is_empty() || folder.ends_with('/') => listing.checkpoint(folder),
        _ => listing.file(path),
    }
}

/// The files that a safetensors index names.
pub(crate) fn shards(
    id: &ModelId,
    listed: &[String],
    index: &str,
    text: &[u8],
) -> Result<Vec<String>, Error> {
    #[derive(serde::Deserialize)]
    struct WeightMapFile {
        weight_map: BTreeMap<String, String>,
    }
    let parsed: WeightMapFile = serde_json::from_slice(text).map_err(|e| Error::Answer {
        what: id.with_path(index).to_string(),
        reason: format!("it is not an index of tensors ({e})"),
    })?;
    let listing = Files { id, names: listed.iter().map(String::as_str).collect() };
    let folder = index.trim_end_matches(INDEX);
    let names: BTreeSet<_> = parsed.weight_map.into_values().collect();
    names.iter().map(|name| listing.require(format!("{folder}{name}"))).collect()
}

struct Files<'a> {
    id: &'a ModelId,
    names: BTreeSet<&'a str>,
}

impl Files<'_> {
    fn folder(&self, path: &str) -> Result<FileSelection, Error> {
        let folder = if path.is_empty() { String::new() } else { format!("{path}/") };
        let inside = || self.names.iter().copied().filter(|name| name.starts_with(&folder));
        let has = |name| self.names.contains(&*format!("{folder}{name}"));
        if has(SINGLE) || has(INDEX) {
            return self.checkpoint(&folder);
        }
        match *inside().filter(|name| begins_model(name)).collect::<Vec<_>>() {
            [only] => self.file(only),
            [] if !path.is_empty() && inside().next().is_none() => {
                Err(self.missing(path, "check the name, or leave it out to see the choices"))
            }
            [] => Err(self.missing(
                "model.safetensors, GGUF or .ninfer file",
                "choose a repository that has one of these formats",
            )),
            ref several => Err(Error::Several {
                model: self.id.to_string(),
                choices: several.iter().map(|name| self.id.with_path(name).to_string()).collect(),
            }),
        }
    }

    /// `folder` is empty, or ends in a slash.
    fn checkpoint(&self, folder: &str) -> Result<FileSelection, Error> {
        let present = |name| self.require(format!("{folder}{name}"));
        let mut files = REQUIRED.into_iter().map(present).collect::<Result<Vec<_>, _>>()?;
        files.extend(OPTIONAL.into_iter().flat_map(present));
        let index = present(INDEX).ok();
        files.push(index.clone().map_or_else(|| present(SINGLE), Ok)?);
        let vision = PROCESSOR.into_iter().flat_map(present).collect();
        Ok(FileSelection { entry: folder.into(), files, vision, index })
    }

    fn file(&self, name: &str) -> Result<FileSelection, Error> {
        let vision = self.projector(name).into_iter().collect();
        if let Some(GgufShardName { stem, count, .. }) = GgufShardName::parse(name) {
            let part = |number| format!("{stem}-{number:05}-of-{count:05}.gguf");
            let files =
                (1..=count).map(|number| self.require(part(number))).collect::<Result<_, _>>()?;
            return Ok(FileSelection { entry: part(1), files, vision, index: None });
        }
        let continuation = format!("{name}.part-");
        let parts = self.names.iter().copied().filter(|other| other.starts_with(&continuation));
        let files = parts.chain([name]).map(String::from).collect();
        Ok(FileSelection { entry: name.into(), files, vision, index: None })
    }

    /// The best projector beside a GGUF model, or else in the folder above.
    fn projector(&self, model: &str) -> Option<String> {
        let folder = |name| Path::new(name).parent();
        let beside = folder(model).filter(|_| model.ends_with(".gguf") && !is_projector(model))?;
        let rank = |name: &str| {
            let name = file_name(name);
            PROJECTOR_TYPES.iter().position(|kind| name.contains(kind)).unwrap_or(usize::MAX)
        };
        beside.ancestors().take(2).find_map(|place| {
            let found = self.names.iter().filter(|n| is_projector(n) && folder(n) == Some(place));
            Some(found.min_by_key(|name| rank(name))?.to_string())
        })
    }

    fn require(&self, name: String) -> Result<String, Error> {
        if !self.names.contains(&*name) {
            return Err(
                self.missing(&name, "the engine needs it, so choose another copy of the model")
            );
        }
        Ok(name)
    }

    fn missing(&self, name: &str, remedy: &'static str) -> Error {
        let model = self.id.with_path("").to_string();
        Error::Missing { model, missing: name.escape_debug().to_string(), remedy }
    }
}

/// In lower case.
fn file_name(name: &str) -> String {
    name.rsplit('/').next().unwrap_or(name).to_lowercase()
}

fn is_projector(name: &str) -> bool {
    file_name(name).contains("mmproj") && name.ends_with(".gguf")
}

/// Vision projectors and importance matrices are GGUF files too, but no models.
fn begins_model(name: &str) -> bool {
    let file = file_name(name);
    let is_aid =
        is_projector(name) || file.starts_with("imatrix") || file.ends_with(".imatrix.gguf");
    let is_first = GgufShardName::parse(name).is_none_or(|shard| shard.number == 1);
    file.ends_with(".ninfer") || (file.ends_with(".gguf") && is_first && !is_aid)
}

/// `STEM-00002-of-00003.gguf`
struct GgufShardName<'a> {
    stem: &'a str,
    number: u32,
    count: u32,
}

impl<'a> GgufShardName<'a> {
    fn parse(name: &'a str) -> Option<Self> {
        let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, number) = rest.rsplit_once('-')?;
        let digits = |text: &str| text.parse().ok().filter(|&value| text.len() == 5 && value > 0);
        Some(Self { stem, number: digits(number)?, count: digits(count)? })
    }
}

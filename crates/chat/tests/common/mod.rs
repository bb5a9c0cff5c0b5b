//! The fixtures in `data/`.

use std::fs;
use std::path::{Path, PathBuf};

use ninfer_chat::Resources;

pub(crate) fn data(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data").join(name)
}

pub(crate) fn resources_in(folder: &Path) -> Resources {
    let read = |name: &str| Some((name.to_owned(), fs::read(folder.join(name)).ok()?));
    let names =
        ["tokenizer", "tokenizer_config", "special_tokens_map", "generation_config", "config"];
    names.iter().filter_map(|name| read(&format!("{name}.json"))).collect()
}

/// A model in Qwen's manner, whose prompts end inside a reasoning block.
pub(crate) fn byte_level() -> Resources {
    let mut resources = resources_in(&data("byte-level"));
    resources.insert("chat_template.jinja".into(), fs::read(data("reasoning.jinja")).unwrap());
    resources
}

/// A model in Llama 2's manner, which has no tokens for reasoning.
pub(crate) fn sentence_piece() -> Resources {
    resources_in(&data("sentence-piece"))
}

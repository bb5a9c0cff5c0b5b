//! GGUF files, as llama.cpp's converter writes them.

mod config;
mod metadata;
mod model;
mod projector;
mod tokenizer;

pub(super) use self::model::open;
pub(crate) use self::projector::open as open_projector;

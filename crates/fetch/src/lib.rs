//! Model downloads into the cache that Hugging Face's own tools use, and the bytes of media.
//!
//! A [`Hub`] turns a [`ModelId`] into a local folder or file. It fetches only what the engine
//! reads, and a file appears under its name only once it is whole and checked. [`MediaSources`] reads
//! the URL, data URI or path of an image or a video.

mod cache;
mod download;
mod error;
mod http;
mod hub;
mod id;
mod remote;
mod select;
mod settings;
mod source;

pub use download::{DownloadStage, Progress};
pub use error::Error;
pub use hub::Hub;
pub use id::ModelId;
pub use source::{AddressRange, MAX_MEDIA_BYTES, MediaSources, SourceError, SourceKind};

//! Model downloads into the cache that Hugging Face's own tools use.
//!
//! A [`Hub`] turns a [`ModelId`] into a local folder or file. It fetches only what the engine
//! reads, and a file appears under its name only once it is whole and checked.

mod cache;
mod download;
mod error;
mod http;
mod hub;
mod id;
mod remote;
mod select;
mod settings;

pub use download::{Progress, Stage};
pub use error::Error;
pub use hub::Hub;
pub use id::ModelId;

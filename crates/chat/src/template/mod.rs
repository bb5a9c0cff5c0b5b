//! Chat templates.

mod context;
mod jinja;
mod json;
mod python;
mod render;
mod request;
mod rewrite;

pub use render::Template;
pub use request::RequestOptions;

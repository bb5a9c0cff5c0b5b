//! The blocks that hold text, documents and media.

use ninfer_chat::{Media, MediaKind};
use serde_json::Value;

use crate::dialects::field::Field;
use crate::dialects::files::{self, NOT_INLINE, labelled};
use crate::dialects::turns::{Age, Part};
use crate::error::Result;

/// A string, or an array of such blocks.
pub(super) fn parts<'a>(field: &Field<'a>, age: Age) -> Result<Vec<Part<'a>>> {
    if let Value::String(text) = field.value {
        return Ok(vec![Part::Text(text.into())]);
    }
    let mut parts = Vec::new();
    for block in field.items()? {
        parts.extend(of_block(&block, age)?);
    }
    Ok(parts)
}

pub(super) fn of_block<'a>(block: &Field<'a>, age: Age) -> Result<Vec<Part<'a>>> {
    let source = block.get("source");
    let label = |name| block.get(name).text();
    Ok(match block.kind()? {
        "text" => vec![Part::text(&block.get("text"))?],
        "tool_reference" => vec![Part::text(&block.get("tool_name"))?],
        "browser_state" => vec![Part::Text(block.value.to_string().into())],
        "search_result" => {
            let labels = [("Title", label("title")?), ("Source", label("source")?)];
            under(&labels, parts(&block.get("content"), age)?)
        }
        "document" => {
            let labels = [("Title", label("title")?), ("Context", label("context")?)];
            under(&labels, document(&source, age)?)
        }
        "image" => vec![media(&source, MediaKind::Image, age)?],
        "video" => vec![media(&source, MediaKind::Video, age)?],
        "container_upload" => vec![age.unreadable(block, "an uploaded file", NOT_INLINE)?],
        _ => return Err(block.unknown_kind()),
    })
}

fn under<'a>(labels: &[(&str, Option<&str>)], mut parts: Vec<Part<'a>>) -> Vec<Part<'a>> {
    let heading = labelled(labels, "");
    if !heading.is_empty() {
        parts.insert(0, Part::Text(heading.trim_end().to_owned().into()));
    }
    parts
}

fn document<'a>(source: &Field<'a>, age: Age) -> Result<Vec<Part<'a>>> {
    let data = source.get("data");
    Ok(vec![match source.kind()? {
        "text" => Part::text(&data)?,
        "content" => return parts(&source.get("content"), age),
        "base64" => files::read(source, None, data.required_text()?, age)?,
        "url" | "file" => age.unreadable(source, "a document", NOT_INLINE)?,
        _ => return Err(source.unknown_kind()),
    }])
}

fn media(source: &Field<'_>, kind: MediaKind, age: Age) -> Result<Part<'static>> {
    let uri = match source.kind()? {
        "base64" => format!("data:;base64,{}", source.get("data").required_text()?).into(),
        "url" => source.get("url").required_text()?.into(),
        "file" => return age.unreadable(source, "an uploaded file", NOT_INLINE),
        _ => return Err(source.fault("must have the type base64 or url")),
    };
    Ok(Part::Media(Media { kind, source: uri }))
}

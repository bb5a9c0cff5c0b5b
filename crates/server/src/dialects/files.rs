//! Files that are attached to a turn. Text is put into the prompt, and pictures go to the tower.

use ninfer_chat::{Media, MediaKind};
use ninfer_vision::{MAX_MEDIA_BYTES, MediaSources, SourceKind};

use super::field::Field;
use super::turns::{Age, Part};
use crate::error::Result;

pub(super) const NOT_INLINE: &str = "this server takes only files that are sent with the request";
/// For data that comes without a type. The decoder goes by the content.
const MEDIA_EXTENSIONS: [(MediaKind, &[&str]); 2] = [
    (MediaKind::Image, &["png", "jpg", "jpeg", "webp", "gif", "bmp", "tif", "tiff"]),
    (MediaKind::Video, &["mp4", "mov", "mkv", "webm"]),
];

/// `data` is a data URI, or base64 alone. A fault is reported at `place`.
pub(super) fn read(
    place: &Field<'_>,
    name: Option<&str>,
    data: &str,
    age: Age,
) -> Result<Part<'static>> {
    let uri = match SourceKind::of(data) {
        SourceKind::Data => data.trim_start().into(),
        _ => format!("data:;base64,{data}"),
    };
    let what = name.map_or("a file".into(), |name| format!("the file {name:?}"));
    let Ok(bytes) = MediaSources::for_server(Vec::new()).read(&uri, MAX_MEDIA_BYTES, &|| false)
    else {
        return age.unreadable(place, &what, "its data is not base64");
    };
    if bytes.starts_with(b"%PDF-") {
        return age.unreadable(
            place,
            &what,
            "it is a PDF, of which the text or pictures are needed",
        );
    }
    if let Some(text) = str::from_utf8(&bytes).ok().filter(|text| !text.contains('\0')) {
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        return Ok(Part::Text(labelled(&[("File", name)], &text).into()));
    }
    let extension = name.and_then(|name| name.rsplit_once('.')).map(|(_, it)| it.to_lowercase());
    for (kind, extensions) in MEDIA_EXTENSIONS {
        let is_named_so = extension.as_deref().is_some_and(|it| extensions.contains(&it));
        if is_named_so || uri.starts_with(&format!("data:{kind}/")) {
            return Ok(Part::Media(Media { kind, source: uri.into() }));
        }
    }
    age.unreadable(place, &what, "it is neither UTF-8 text nor a picture")
}

/// `text` under a line for each label that has a value.
pub(super) fn labelled(labels: &[(&str, Option<&str>)], text: &str) -> String {
    let lines =
        labels.iter().filter_map(|(label, value)| Some(format!("{label}: {}\n", (*value)?)));
    lines.collect::<String>() + text
}

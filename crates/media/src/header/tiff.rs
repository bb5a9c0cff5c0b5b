//! The first directory of a TIFF file, which is also the form of EXIF.

use ninfer_picture::Size;

use super::{ImageHeader, big, little};
use crate::Error;
use crate::orientation::Orientation;

const WIDTH: u32 = 256;
const HEIGHT: u32 = 257;
const COMPRESSION: u32 = 259;
const ORIENTATION: u32 = 274;
const TILE_WIDTH: u32 = 322;
const EXTRA_SAMPLES: u32 = 338;
const DNG_VERSION: u32 = 50706;

pub(super) fn read(file: &[u8]) -> Option<Result<ImageHeader<'_>, Error>> {
    let unsupported = match field(file, COMPRESSION) {
        _ if field(file, DNG_VERSION).is_some() => "a raw camera image",
        _ if field(file, TILE_WIDTH).is_some() => "a TIFF in tiles",
        Some(6 | 7) => "a TIFF with JPEG compression",
        _ => {
            let size = Size::new(field(file, WIDTH)?, field(file, HEIGHT)?);
            let premultiplied = field(file, EXTRA_SAMPLES) == Some(1);
            return Some(Ok(ImageHeader {
                premultiplied,
                ..ImageHeader::new(file, size, Some(file))
            }));
        }
    };
    Some(Err(Error::UnsupportedImage(unsupported.into())))
}

/// Damaged EXIF counts as none.
pub(super) fn exif_orientation(exif: &[u8]) -> Orientation {
    // JPEG has this prefix, and some writers copy it into PNG and WebP.
    let tiff = exif.strip_prefix(b"Exif\0\0").unwrap_or(exif);
    Orientation::from_exif(field(tiff, ORIENTATION).unwrap_or(1))
}

/// The value of a field that holds one integer.
fn field(tiff: &[u8], tag: u32) -> Option<u32> {
    const SHORT: u32 = 3;
    let read = if tiff.starts_with(b"II") { little } else { big };
    let directory = tiff.get(read(tiff, 4, 4)? as usize..)?;
    let count = read(directory, 0, 2)? as usize;
    let mut entries = directory[2..].chunks_exact(12).take(count);
    let entry = entries.find(|entry| read(entry, 0, 2) == Some(tag))?;
    read(entry, 8, if read(entry, 2, 2)? == SHORT { 2 } else { 4 })
}

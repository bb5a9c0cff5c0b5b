//! GIF's blocks.

use ninfer_picture::Size;

use super::{ImageHeader, little};
use crate::Error;
use crate::kind::MediaFileKind;

const EXTENSION: u8 = 0x21;

pub(super) fn read(file: &[u8]) -> Option<Result<ImageHeader<'_>, Error>> {
    let header = ImageHeader::new(file, Size::new(little(file, 6, 2)?, little(file, 8, 2)?), None);
    // FFmpeg would make up the rest of a picture that is cut short.
    let whole = after_first_picture(file).map(|_| header);
    Some(whole.ok_or_else(|| MediaFileKind::Gif.damaged("it ends within its first picture")))
}

fn after_first_picture(file: &[u8]) -> Option<&[u8]> {
    let palette_bytes = |flags: &u8| usize::from(flags >> 7) * (6 << (flags & 7));
    let mut rest = file.get(13 + palette_bytes(file.get(10)?)..)?;
    while *rest.first()? == EXTENSION {
        rest = after_data(rest.get(2..)?)?;
    }
    after_data(rest.get(11 + palette_bytes(rest.get(9)?)..)?)
}

/// Data is pieces that each start with their length, up to an empty one.
fn after_data(mut rest: &[u8]) -> Option<&[u8]> {
    loop {
        let (&length, piece) = rest.split_first()?;
        rest = piece.get(length.into()..)?;
        if length == 0 {
            return Some(rest);
        }
    }
}

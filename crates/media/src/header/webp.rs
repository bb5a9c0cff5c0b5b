//! WebP's chunks.

use ninfer_picture::Size;

use super::{ImageHeader, little};

/// Before the chunks of an animation's frame: its place, size, duration and blending.
const FRAME_HEADER_BYTES: usize = 16;
const ALPHA_FLAG: u8 = 0x10;

pub(super) fn read(file: &[u8]) -> Option<ImageHeader<'_>> {
    let outer = file.get(12..)?;
    let frame = chunk(outer, b"ANMF").and_then(|frame| frame.get(FRAME_HEADER_BYTES..));
    let size = coded_size(frame.unwrap_or(outer))?;
    let mut header = ImageHeader::new(file, size, chunk(outer, b"EXIF"));
    header.profile = chunk(outer, b"ICCP");
    if let Some(frame) = frame {
        header.coded = still(size, frame).into();
        header.canvas = canvas(outer, size);
    }
    Some(header)
}

/// Encoders crop an animation's first frame to what is not transparent.
fn canvas(outer: &[u8], part: Size) -> Option<(Size, [u32; 2])> {
    let whole = chunk(outer, b"VP8X")?;
    let frame = chunk(outer, b"ANMF")?;
    let size = Size::new(little(whole, 4, 3)? + 1, little(whole, 7, 3)? + 1);
    let [left, top] = [2 * little(frame, 0, 3)?, 2 * little(frame, 3, 3)?];
    let fits = left + part.width <= size.width && top + part.height <= size.height;
    (fits && size != part).then_some((size, [left, top]))
}

/// The first chunk of a name, or as much of it as there is.
fn chunk<'a>(mut rest: &'a [u8], name: &[u8; 4]) -> Option<&'a [u8]> {
    loop {
        let length = little(rest, 4, 4)? as usize;
        let body = &rest[8..];
        if rest.starts_with(name) {
            return Some(body.get(..length).unwrap_or(body));
        }
        rest = body.get(length..)?.get(length % 2..)?;
    }
}

fn coded_size(chunks: &[u8]) -> Option<Size> {
    const SIDE: u32 = (1 << 14) - 1;
    if let Some(lossy) = chunk(chunks, b"VP8 ") {
        return Some(Size::new(little(lossy, 6, 2)? & SIDE, little(lossy, 8, 2)? & SIDE));
    }
    let sides = little(chunk(chunks, b"VP8L")?, 1, 4)?;
    Some(Size::new((sides & SIDE) + 1, (sides >> 14 & SIDE) + 1))
}

/// An animation's frame as a file of its own, since FFmpeg decodes only still WebP.
fn still(size: Size, frame: &[u8]) -> Vec<u8> {
    let side = |pixels: u32| pixels.saturating_sub(1).to_le_bytes();
    let flags = if chunk(frame, b"ALPH").is_some() { ALPHA_FLAG } else { 0 };
    let (width, height) = (side(size.width), side(size.height));
    let body = [b"WEBPVP8X\x0a\0\0\0", &[flags, 0, 0, 0][..], &width[..3], &height[..3], frame];
    let length = body.iter().map(|part| part.len() as u32).sum::<u32>().to_le_bytes();
    [&[b"RIFF", &length[..]][..], &body].concat().concat()
}

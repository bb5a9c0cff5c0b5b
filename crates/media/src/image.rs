//! A still picture.

use ninfer_picture::{Rgb, Size};

use crate::ffmpeg::{ColourTags, DecodedFrame, DecoderOutput, FfmpegDecoder, FfmpegError, Packet};
use crate::header::ImageHeader;
use crate::kind::MediaFileKind;
use crate::pixels::{self, Colours};
use crate::{Error, Limits, limits};

/// An image whose header has been read. Of an animation or of several pages, it is the first.
pub struct Image<'a> {
    kind: MediaFileKind,
    header: ImageHeader<'a>,
}

impl<'a> Image<'a> {
    /// Reads no pixels.
    pub fn open(file: &'a [u8], limits: &Limits) -> Result<Self, Error> {
        let kind = MediaFileKind::of(file)?;
        let image = Self { kind, header: ImageHeader::read(kind, file)? };
        let size = image.size();
        let what = || format!("an image of {size}");
        limits::check(size.pixels(), limits.image_pixels, "pixels", what)?;
        Ok(image)
    }

    /// The size that [`Self::decode`] gives.
    pub fn size(&self) -> Size {
        let ImageHeader { size, canvas, orientation, .. } = self.header;
        orientation.upright_size(canvas.map_or(size, |(whole, _)| whole))
    }

    /// The picture as a viewer shows it.
    pub fn decode(&self) -> Result<Rgb, Error> {
        let frame = self.frame()?;
        if frame.size() != self.header.size {
            return Err(self.kind.damaged("it gives two different sizes"));
        }
        let colours = Colours {
            // The formats fix these: BT.601's matrix, with the narrow range only in WebP.
            tags: ColourTags {
                primaries: 1,
                transfer: 13,
                matrix: 6,
                full_range: self.kind != MediaFileKind::WebP,
                centred_chroma: true,
            },
            profile: self.header.profile.or(frame.icc_profile()),
            premultiplied: self.header.premultiplied,
            jpeg: self.kind == MediaFileKind::Jpeg,
        };
        let mut stored = pixels::to_rgb(&frame, &colours)?;
        drop(frame);
        if let Some((size, corner)) = self.header.canvas {
            stored = on_white(&stored, size, corner);
        }
        Ok(self.header.orientation.upright(stored))
    }

    fn frame(&self) -> Result<DecodedFrame, Error> {
        let failed = |failure: FfmpegError| {
            if failure.is_unimplemented() {
                Error::UnsupportedImage(format!("{} of a rare variety", self.kind.name()))
            } else {
                self.kind.damaged(failure)
            }
        };
        let mut decoder = FfmpegDecoder::for_image(self.kind, self.header.size)?;
        let packet = Packet::copy_of(&self.header.coded).map_err(failed)?;
        decoder.send(Some(&packet)).map_err(failed)?;
        match decoder.receive().map_err(failed)? {
            DecoderOutput::DecodedFrame(frame) => Ok(frame),
            DecoderOutput::NeedsInput | DecoderOutput::Finished => {
                Err(self.kind.damaged("it holds no picture"))
            }
        }
    }
}

fn on_white(part: &Rgb, size: Size, [left, top]: [u32; 2]) -> Rgb {
    let mut data = vec![u8::MAX; 3 * size.pixels() as usize];
    let rows = data.chunks_exact_mut(3 * size.width as usize).skip(top as usize);
    for (row, y) in rows.zip(0..part.size().height) {
        row[3 * left as usize..][..part.row(y).len()].copy_from_slice(part.row(y));
    }
    Rgb::new(size, data)
}

//! The pictures and clips of `data/pictures`, read without a decoder.

use std::convert::Infallible;
use std::fs;

use libtest_mimic::Failed;
use ninfer_chat::MediaKind;
use ninfer_models::{MediaPlan, Prepared, Processor};
use ninfer_picture::{Clip, Rgb, Size};
use serde::Deserialize;

use crate::data;

#[derive(Deserialize)]
pub(crate) struct Scene {
    pub(crate) name: String,
    frames: usize,
    rate: f64,
    /// Over the bytes that the processor of `transformers` made its patches from.
    pub(crate) checksum: u64,
}

impl Scene {
    pub(crate) fn kind(&self) -> MediaKind {
        if self.frames == 1 { MediaKind::Image } else { MediaKind::Video }
    }

    pub(crate) fn prepare(&self, processor: &Processor) -> Result<(MediaPlan, Prepared), Failed> {
        let frames = read(&self.name, self.frames)?;
        if self.kind() == MediaKind::Image {
            let plan = processor.plan_image(frames[0].size())?;
            return Ok((plan.clone(), plan.image(&frames[0])));
        }
        let clip = Clip { size: frames[0].size(), frames: self.frames, rate: self.rate };
        let plan = processor.plan_video(&clip)?;
        let sampled = plan.frames().iter().map(|&index| Ok::<_, Infallible>(frames[index].clone()));
        Ok((plan.clone(), plan.video(sampled)?))
    }
}

/// The frames of a PPM as Pillow writes it, which stand one above the other.
pub(crate) fn read(name: &str, frames: usize) -> Result<Vec<Rgb>, Failed> {
    let file = fs::read(data::path(&format!("pictures/{name}.ppm")))?;
    let fields: Vec<_> = file.splitn(5, u8::is_ascii_whitespace).collect();
    let [b"P6", width, height, b"255", pixels] = fields[..] else { return Err("no PPM".into()) };
    let side = |digits| String::from_utf8_lossy(digits).parse::<u32>();
    let size = Size::new(side(width)?, side(height)? / frames as u32);
    Ok(pixels.chunks(pixels.len() / frames).map(|frame| Rgb::new(size, frame.to_vec())).collect())
}

//! Brings FFmpeg and a model's processor together.

use ninfer_chat::MediaKind;
use ninfer_media::{Image, Limits, Video};
use ninfer_models::{MediaPlan, Prepared, Processor};
use ninfer_picture::Arithmetic;

use crate::File;
use crate::error::MediaFault;

/// What becomes of a file, from its size and length.
pub(crate) fn plan(processor: &Processor, file: &File) -> Result<MediaPlan, MediaFault> {
    let limits = Limits::default();
    Ok(match file.kind {
        MediaKind::Image => processor.plan_image(Image::open(&file.bytes, &limits)?.size())?,
        MediaKind::Video => processor.plan_video(&Video::open(&file.bytes, &limits)?.clip())?,
    })
}

/// Decodes and scales what `plan` needs. A video asks `cancelled` after each frame that it keeps.
pub(crate) fn prepare(
    plan: &MediaPlan,
    file: &File,
    cancelled: &dyn Fn() -> bool,
) -> Result<Prepared, MediaFault> {
    let limits = Limits::default();
    if file.kind == MediaKind::Image {
        return Ok(plan.image(&Image::open(&file.bytes, &limits)?.decode()?));
    }
    let video = Video::open(&file.bytes, &limits)?;
    let frames =
        video.frames(plan.frames(), plan.size(), plan.filter(), Arithmetic::Torchvision)?;
    plan.video(
        frames.map(|frame| if cancelled() { Err(MediaFault::Cancelled) } else { Ok(frame?) }),
    )
}

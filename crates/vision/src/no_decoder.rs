//! Takes the decoder's position in a build without FFmpeg.

use ninfer_models::{MediaPlan, Prepared, Processor};

use crate::File;
use crate::error::MediaFault;

pub(crate) fn plan(_: &Processor, _: &File) -> Result<MediaPlan, MediaFault> {
    Err(MediaFault::NoDecoder)
}

pub(crate) fn prepare(
    _: &MediaPlan,
    _: &File,
    _: &dyn Fn() -> bool,
) -> Result<Prepared, MediaFault> {
    Err(MediaFault::NoDecoder)
}

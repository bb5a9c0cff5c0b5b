//! Takes the decoder's position in a build without FFmpeg.

use ninfer_models::{Plan, Prepared, Processor};

use crate::File;
use crate::error::MediaFault;

pub(crate) fn plan(_: &Processor, _: &File) -> Result<Plan, MediaFault> {
    Err(MediaFault::NoDecoder)
}

pub(crate) fn prepare(_: &Plan, _: &File, _: &dyn Fn() -> bool) -> Result<Prepared, MediaFault> {
    Err(MediaFault::NoDecoder)
}

//! Takes the decoder's place in a build without FFmpeg.

use ninfer_models::{Plan, Prepared, Processor};

use crate::File;
use crate::error::Cause;

pub(crate) fn plan(_: &Processor, _: &File) -> Result<Plan, Cause> {
    Err(Cause::NoDecoder)
}

pub(crate) fn prepare(_: &Plan, _: &File, _: &dyn Fn() -> bool) -> Result<Prepared, Cause> {
    Err(Cause::NoDecoder)
}

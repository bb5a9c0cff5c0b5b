//! Puts the host's rows in place. They are copied straight there, so this takes no kernel or memory.

use ninfer_program::LoadEmbeds;

use crate::CudaError;
use crate::loader::{Activation, Loader};
use crate::step::{DeviceOp, Step};

struct DeviceFeed {
    output: Activation,
    start: usize,
    given_width: usize,
}

pub(crate) fn feed(loader: &Loader, op: &LoadEmbeds, given_width: usize) -> Box<dyn DeviceOp> {
    Box::new(DeviceFeed { output: loader.buffer(op.output), start: op.start, given_width })
}

impl DeviceOp for DeviceFeed {
    fn launch(&self, step: &Step) -> Result<(), CudaError> {
        let (stride, width) = (self.output.stride as usize, self.output.width as usize);
        let mut row = 0;
        for span in step.spans {
            for given in span.input_embeds {
                let to = (self.output.ptr.offset(4 * stride * (row + given.first)), stride);
                let from = (given.values, self.given_width);
                // SAFETY: the spans are borrowed until the step has waited for the stream.
                unsafe { step.stream.start_upload_rows(to, from, self.start..self.start + width) }?;
            }
            row += span.tokens.len();
        }
        Ok(())
    }
}

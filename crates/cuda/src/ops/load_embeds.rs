//! Copies input embeddings from the host straight into their rows, so it takes no kernel or memory.

use std::ops::Range;

use ninfer_program::LoadEmbeds;

use crate::CudaError;
use crate::driver::View;
use crate::loader::Loader;
use crate::step::{CardStep, DeviceOp};

struct DeviceLoadEmbeds {
    output: View,
    /// The values in a row of the host's embeddings, and those of them that this op takes.
    embeds_width: usize,
    columns: Range<usize>,
}

pub(crate) fn load_embeds(
    loader: &Loader,
    op: &LoadEmbeds,
    embeds_width: usize,
) -> Box<dyn DeviceOp> {
    let width = loader.buffer(op.output).width as usize;
    Box::new(DeviceLoadEmbeds {
        output: loader.view(op.output.columns(0)),
        embeds_width,
        columns: op.start..op.start + width,
    })
}

impl DeviceOp for DeviceLoadEmbeds {
    fn launch(&self, step: &CardStep) -> Result<(), CudaError> {
        let mut row = 0;
        for span in step.spans {
            for embeds in span.input_embeds {
                let to = self.output.starting_at_row(row + embeds.first);
                let columns = self.columns.clone();
                // This waits, since the caller may free the values once `submit` has returned.
                step.stream.upload_columns(to, embeds.values, self.embeds_width, columns)?;
            }
            row += span.tokens.len();
        }
        Ok(())
    }
}

//! An embedding table in host memory. The processor looks the tokens up, and their rows are uploaded.

use std::slice;
use std::sync::Arc;

use ninfer_program::{Embed, HostKernels, Pass, Rows};
use ninfer_weights::MatrixId;

use super::Processor;
use super::records::{RecordLayout, Records};
use crate::CudaError;
use crate::driver::Ptr;
use crate::graphs::GRAPH_TOKENS;
use crate::loader::{Activation, Loader};
use crate::matmul::Packing;
use crate::step::CardStep;

/// The tokens that are looked up at a time, so that their rows are still cached when they are copied.
const PIECE_TOKENS: usize = 256;

pub(super) struct OffloadedEmbed {
    pub(super) pass: Pass,
    id: MatrixId,
    table: Arc<Records>,
    /// Whether an earlier op has the same table.
    is_shared: bool,
    output: Activation,
    /// Where a graph finds its rows. They cannot wait in `output`, which its earlier ops may use.
    graph_rows: Ptr,
}

impl OffloadedEmbed {
    pub(super) fn load(
        loader: &mut Loader,
        kernels: &dyn HostKernels,
        pass: Pass,
        op: &Embed,
        earlier: &[Self],
    ) -> Result<Self, CudaError> {
        let id = op.table.id();
        let shared = earlier.iter().find(|embed| embed.id == id);
        let table = match shared {
            Some(embed) => embed.table.clone(),
            None => {
                let packings = vec![Packing::stacked(slice::from_ref(&op.table))];
                Arc::new(Records::load(loader, kernels, RecordLayout::new(kernels, packings, 1))?)
            }
        };
        let output = loader.buffer(op.output);
        let graph_rows = loader.alloc(GRAPH_TOKENS * output.row_bytes());
        Ok(Self { pass, id, table, is_shared: shared.is_some(), output, graph_rows })
    }

    pub(super) fn host_bytes(&self) -> usize {
        if self.is_shared { 0 } else { self.table.host_bytes() }
    }

    pub(super) fn before_replay(
        &self,
        step: &CardStep,
        processor: &mut Processor,
    ) -> Result<(), CudaError> {
        self.upload(step, processor, self.graph_rows)
    }

    pub(super) fn launch(
        &self,
        step: &CardStep,
        processor: &mut Processor,
    ) -> Result<(), CudaError> {
        if step.is_recorded {
            let bytes = step.rows(Rows::Tokens) as usize * self.output.row_bytes();
            return step.stream.copy(self.output.ptr, self.graph_rows, bytes);
        }
        self.upload(step, processor, self.output.ptr)
    }

    fn upload(&self, step: &CardStep, processor: &mut Processor, to: Ptr) -> Result<(), CudaError> {
        let tokens: Vec<u32> = step.spans.iter().flat_map(|span| span.tokens).copied().collect();
        let stride = self.output.stride as usize;
        let mut rows = vec![0.0f32; tokens.len().min(PIECE_TOKENS) * stride];
        for (piece, tokens) in tokens.chunks(PIECE_TOKENS).enumerate() {
            let rows = &mut rows[..tokens.len() * stride];
            processor.workers.embed(self.table.matrix(0), tokens, rows);
            let to = to.offset(piece * PIECE_TOKENS * self.output.row_bytes());
            step.stream.upload(to, bytemuck::cast_slice(rows))?;
        }
        Ok(())
    }
}

//! What an op sees of a step.

use ninfer_program::{Rows, Span};

use crate::CudaError;
use crate::driver::{CudaStream, Kernel, KernelParameters, LaunchConfig};
use crate::offload::Offloaded;
use crate::profile::StepTrace;
use crate::tables::StepTables;

/// A loaded op.
pub(crate) trait DeviceOp: Send {
    /// Enqueues the op's kernels. A step of only decode spans may be recorded into a graph. For such
    /// a step it must do nothing else, and use only the step's shape and the tables' addresses.
    fn launch(&self, step: &CardStep) -> Result<(), CudaError>;
}

/// What loading an op returns.
pub(crate) type LoadedOp = Result<Box<dyn DeviceOp>, CudaError>;

/// One step, whose tables are on their way to the card.
#[derive(Clone, Copy)]
pub(crate) struct CardStep<'a> {
    pub(crate) spans: &'a [Span<'a>],
    pub(crate) tables: &'a StepTables,
    pub(crate) stream: &'a CudaStream,
    /// Whether a kernel may start before the one ahead of it ends.
    pub(crate) overlap: bool,
    /// Whether its launches go into a graph.
    pub(crate) is_recorded: bool,
    pub(crate) trace: Option<&'a StepTrace>,
    pub(crate) offloaded: Option<&'a Offloaded>,
}

impl CardStep<'_> {
    pub(crate) fn rows(&self, rows: Rows) -> u32 {
        match rows {
            Rows::Tokens => self.tables.token_ids.count,
            Rows::Logits => self.tables.requests.count,
        }
    }

    pub(crate) fn without_overlap(&self) -> Self {
        Self { overlap: false, ..*self }
    }

    pub(crate) fn launch<P: KernelParameters>(
        &self,
        kernel: &Kernel<P>,
        launch: LaunchConfig,
        parameters: &P,
    ) -> Result<(), CudaError> {
        kernel.launch(self.stream, launch, self.overlap, parameters)?;
        if let Some(trace) = self.trace {
            trace.launched(self.stream, kernel.name(), launch.grid)?;
        }
        Ok(())
    }
}

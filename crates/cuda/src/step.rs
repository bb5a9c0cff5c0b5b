//! What an op sees of a step.

use ninfer_program::{Rows, Span};

use crate::CudaError;
use crate::driver::{Kernel, Ptr, Stream};
use crate::launch::Launch;
use crate::profile::Profile;
use crate::tables::Tables;

/// A loaded op.
pub(crate) trait DeviceOp: Send {
    /// Enqueues the op's kernels. It may be recorded into a graph, so it does nothing else, and of
    /// a step of brief spans it uses only the shape and the tables' addresses.
    fn launch(&self, step: &Step) -> Result<(), CudaError>;
}

/// One step, whose tables are on their way to the card.
#[derive(Clone, Copy)]
pub(crate) struct Step<'a> {
    pub(crate) spans: &'a [Span<'a>],
    pub(crate) tables: &'a Tables,
    pub(crate) stream: &'a Stream,
    pub(crate) overlap: bool,
    pub(crate) profile: Option<&'a Profile>,
}

impl Step<'_> {
    pub(crate) fn rows(&self, rows: Rows) -> u32 {
        match rows {
            Rows::Tokens => self.tables.token_ids.count,
            Rows::Logits => self.tables.picks.count,
        }
    }

    /// One `u32` for each token.
    pub(crate) fn token_ids(&self) -> Ptr {
        self.tables.token_ids.ptr
    }

    /// The same step, but that its kernels start only once those before them have ended.
    pub(crate) fn in_turn(&self) -> Self {
        Self { overlap: false, ..*self }
    }

    /// Enqueues a kernel, whose one parameter is the `#[repr(C)]` struct `parameters`.
    pub(crate) fn launch<P: Copy>(
        &self,
        kernel: Kernel,
        launch: Launch,
        parameters: &P,
    ) -> Result<(), CudaError> {
        self.stream.launch(kernel, launch, self.overlap, parameters)?;
        self.profile.map_or(Ok(()), |profile| profile.launched(self.stream, kernel, launch))
    }
}

//! What an op sees of a step.

use ninfer_program::Rows;

use crate::CudaError;
use crate::driver::{Kernel, Ptr, Stream};
use crate::launch::Launch;
use crate::profile::Profile;
use crate::tables::Tables;

/// A loaded op.
pub(crate) trait DeviceOp: Send {
    /// Enqueues the op's kernels. It may be recorded into a graph, so it does nothing else, and of
    /// a decode step it uses only the number of rows and the tables' addresses.
    fn launch(&self, step: &Step) -> Result<(), CudaError>;
}

/// One step, whose tables are on their way to the card.
pub(crate) struct Step<'a> {
    pub(crate) tables: &'a Tables,
    pub(crate) stream: &'a Stream,
    pub(crate) overlap: bool,
    pub(crate) profile: Option<&'a Profile>,
}

impl Step<'_> {
    pub(crate) fn rows(&self, rows: Rows) -> u32 {
        match rows {
            Rows::Tokens => self.tables.token_ids.count,
            Rows::Picks => self.tables.picks.count,
        }
    }

    /// One `u32` for each token.
    pub(crate) fn token_ids(&self) -> Ptr {
        self.tables.token_ids.ptr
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

//! What every back end provides.

use crate::{Capacity, Error, Program, Selection, Span};

/// A device that can run programs.
pub trait Backend: Send + Sync {
    /// The back end and its device, for people: `cpu (AVX2, 8 threads)`.
    fn description(&self) -> String;

    /// Bytes that [`load`](Self::load) could take now.
    fn free_memory(&self) -> Result<u64, Error>;

    /// An upper bound on the bytes that [`load`](Self::load) would take. It reads no weights, and
    /// never falls when a member of `capacity` grows.
    fn footprint(&self, program: &Program, capacity: &Capacity) -> u64;

    /// The number of tokens in a step past which prefill gets no faster.
    fn preferred_step_tokens(&self) -> usize;

    /// Repacks the weights and allocates everything that steps will need. `progress` receives the
    /// [`bytes`](ninfer_weights::Matrix::bytes) of each distinct matrix as it is done.
    fn load(
        &self,
        program: &Program,
        capacity: &Capacity,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Box<dyn Executor>, Error>;
}

/// A loaded program with its KV pages and state slots.
pub trait Executor: Send {
    /// Runs every op over the spans' tokens, and answers their picks in order. A step that breaks
    /// the [`StepRules`](crate::StepRules) is refused and changes nothing.
    fn run(&mut self, spans: &[Span<'_>]) -> Result<Vec<Selection>, Error>;

    /// Copies one slot's recurrent state over another's, to take or restore a snapshot.
    fn copy_state(&mut self, from: u32, to: u32) -> Result<(), Error>;
}

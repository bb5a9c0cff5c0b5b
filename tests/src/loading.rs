//! A back end that places each program in a way that a test has chosen.

use std::sync::Arc;

use ninfer_program::{Backend, Capacity, Error, Executor, Program, Support};

/// What takes the place of [`Backend::load`].
type Load =
    dyn Fn(&dyn Backend, &Program, &Capacity) -> Result<Box<dyn Executor>, Error> + Send + Sync;

/// In all else it is `inner`.
pub(crate) struct CustomLoad {
    pub(crate) inner: Arc<dyn Backend>,
    pub(crate) load: Box<Load>,
}

impl Backend for CustomLoad {
    fn description(&self) -> String {
        self.inner.description()
    }

    fn support(&self) -> Support {
        self.inner.support()
    }

    fn free_memory(&self) -> Result<u64, Error> {
        self.inner.free_memory()
    }

    fn footprint(&self, program: &Program, capacity: &Capacity) -> u64 {
        self.inner.footprint(program, capacity)
    }

    fn preferred_step_tokens(&self) -> usize {
        self.inner.preferred_step_tokens()
    }

    fn load(
        &self,
        program: &Program,
        capacity: &Capacity,
        _progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Box<dyn Executor>, Error> {
        (self.load)(&*self.inner, program, capacity)
    }
}

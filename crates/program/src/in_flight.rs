//! The order of [`submit`](crate::Executor::submit) and [`collect`](crate::Executor::collect).

use crate::Error;
use crate::error::require;

/// What an executor keeps of the one step that has been submitted and not yet collected.
#[derive(Debug)]
pub struct InFlight<T>(Option<T>);

impl<T> Default for InFlight<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T> InFlight<T> {
    /// Refuses a second step. Call it before a step changes anything.
    pub fn check_idle(&self) -> Result<(), Error> {
        require!(Step, self.0.is_none(), "the previous step has not been collected");
        Ok(())
    }

    /// Keeps what `collect` will need.
    pub fn set(&mut self, step: T) {
        self.0 = Some(step);
    }

    /// Gives it back, or refuses a `collect` that follows no `submit`.
    pub fn take(&mut self) -> Result<T, Error> {
        self.0.take().ok_or_else(|| Error::Step("no step has been submitted".into()))
    }
}

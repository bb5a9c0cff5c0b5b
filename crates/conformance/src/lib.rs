//! One body of cases that holds any back end to the reference: every op, weight format and KV
//! type, on awkward shapes, with a bound on each element.
//!
//! A case is a small program around one op. Its inputs come from an embedding table and its
//! outputs are read as logits, so a back end is tested only through the calls that models use.

mod cases;
mod compare;
mod data;
mod play;
mod script;

use ninfer_program::{Backend, KvDtype, Program};
use ninfer_reference::Reference;

use crate::script::Script;

/// Why a case failed.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// The back end reported an error.
    #[error(transparent)]
    Backend(#[from] ninfer_program::Error),
    /// The back end's result is not the reference's.
    #[error("{0}")]
    Mismatch(String),
}

/// One named check.
pub struct Case {
    name: String,
    build: Box<dyn Fn() -> Result<Trial, ninfer_program::Error> + Send + Sync>,
}

/// A program, the steps to put it through, and how close the results must be.
struct Trial {
    program: Program,
    kv: KvDtype,
    script: Script,
    /// See [`compare::noise`].
    noise: f32,
}

impl Case {
    fn new(
        name: impl Into<String>,
        build: impl Fn() -> Result<Trial, ninfer_program::Error> + Send + Sync + 'static,
    ) -> Self {
        Self { name: name.into(), build: Box::new(build) }
    }

    /// The op, then what is special about the case: `linear/q4/swiglu`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Runs the case on `backend` and on the reference. On success, returns the largest share of
    /// an error bound that was used, from 0 to 1.
    pub fn run(&self, backend: &dyn Backend) -> Result<f32, Failure> {
        let Trial { program, kv, script, noise } = (self.build)()?;
        let found = script.play(backend, &program, kv)?;
        let expected = script.play(&Reference::default(), &program, kv)?;
        compare::steps(&found, &expected, noise).map_err(Failure::Mismatch)
    }
}

/// Every case.
pub fn cases() -> Vec<Case> {
    cases::all()
}

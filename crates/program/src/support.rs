//! Which ops a back end can run, so that a feature can come to one back end before the others.

use crate::{Error, Op, Program};

/// What a back end can run. It is known without opening a device.
#[derive(Clone, Copy, Debug)]
pub struct Support {
    /// The back end's name, as `--backend` spells it.
    pub backend: &'static str,
    /// What the op needs and the back end lacks, such as "2048 experts (at most 1024)".
    pub lacks: fn(&Op) -> Option<String>,
}

impl Support {
    /// A back end that runs every op.
    pub const fn everything(backend: &'static str) -> Self {
        Self { backend, lacks: |_| None }
    }

    /// Refuses a program with an op that this back end cannot run. The error names the first of
    /// `others` that can run the whole program, so list the fastest first.
    pub fn check(&self, program: &Program, others: &[Self]) -> Result<(), Error> {
        for op in program.ops() {
            if let Some(lacking) = (self.lacks)(op) {
                let instead = others.iter().find(|other| other.runs(program));
                return Err(Error::Unsupported {
                    backend: self.backend,
                    op: op.name(),
                    lacking,
                    instead: instead.map(|other| other.backend),
                });
            }
        }
        Ok(())
    }

    fn runs(&self, program: &Program) -> bool {
        program.ops().iter().all(|op| (self.lacks)(op).is_none())
    }
}

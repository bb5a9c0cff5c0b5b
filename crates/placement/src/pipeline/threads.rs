//! A thread for each stage, joined by channels. With threads, a stage works on one micro-batch while
//! the next stage works on the one before, even if their `submit`s block.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};

use ninfer_program::Error;

use super::stage::{Handoff, MicroBatch, Stage};

pub(super) struct StageThreads {
    // Fields are dropped in order, and closing the first channel ends the threads.
    to_first: Sender<Handoff>,
    from_last: Receiver<Handoff>,
    _threads: JoinOnDrop,
}

/// So that the devices' memory is free once a pipeline has been dropped.
struct JoinOnDrop(Vec<JoinHandle<()>>);

impl StageThreads {
    pub(super) fn start(stages: &[Arc<Stage>]) -> Result<Self, Error> {
        let mut threads = JoinOnDrop(Vec::new());
        let (to_first, mut from_before) = mpsc::channel();
        for (index, stage) in stages.iter().cloned().enumerate() {
            let (to_next, from_this) = mpsc::channel();
            let thread = thread::Builder::new()
                .name(format!("stage {index}"))
                .spawn(move || stage.serve(from_before, &to_next));
            threads.0.push(thread.map_err(|error| Error::Device(error.into()))?);
            from_before = from_this;
        }
        Ok(Self { to_first, from_last: from_before, _threads: threads })
    }

    pub(super) fn send(&self, batch: MicroBatch) -> Result<(), Error> {
        self.to_first.send(Ok(batch)).map_err(|_| panicked())
    }

    /// Waits for the oldest micro-batch to leave the last stage.
    pub(super) fn receive(&self) -> Handoff {
        self.from_last.recv().map_err(|_| panicked())?
    }
}

fn panicked() -> Error {
    Error::Device("the thread of one of the model's stages has panicked".into())
}

impl Drop for JoinOnDrop {
    fn drop(&mut self) {
        for thread in self.0.drain(..) {
            // A panic has been printed already, and has failed its step.
            thread.join().ok();
        }
    }
}

//! The thread that answers a graph's layers while it runs.
//!
//! It makes no call of the driver. Any such call may wait for the graph, which would be waiting for it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Release;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::CudaError;
use crate::driver::CudaStream;
use crate::offload::Offloaded;

/// How often a step that is not ending is checked for a fault.
const PATIENCE: Duration = Duration::from_millis(100);

pub(crate) struct ExpertServer {
    offloaded: Offloaded,
    /// The tokens of each step. It is `None` only while the server is dropped.
    steps: Option<Sender<usize>>,
    outcomes: Receiver<Result<(), CudaError>>,
    is_serving: bool,
    /// Set when the card will post nothing more.
    is_stopped: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

fn failure(reason: impl ToString) -> CudaError {
    let message = format!("the experts in host memory cannot be served: {}", reason.to_string());
    ninfer_program::Error::Device(message.into()).into()
}

impl ExpertServer {
    /// `None` if no experts are offloaded.
    pub(crate) fn start(offloaded: &Offloaded) -> Result<Option<Self>, CudaError> {
        if offloaded.lock().experts.is_none() {
            return Ok(None);
        }
        let (steps, waiting_steps) = mpsc::channel();
        let (report, outcomes) = mpsc::channel();
        let is_stopped = Arc::new(AtomicBool::new(false));
        let serve = {
            let offloaded = offloaded.clone();
            let is_stopped = is_stopped.clone();
            move || {
                for tokens in waiting_steps {
                    let ops = &mut *offloaded.lock();
                    let experts = ops.experts.as_mut().expect("it was checked above");
                    // Nobody listens once the server is being dropped.
                    let _ = report.send(experts.serve(tokens, &mut ops.processor, &is_stopped));
                }
            }
        };
        let thread = thread::Builder::new().name("ninfer-experts".into()).spawn(serve);
        Ok(Some(Self {
            offloaded: offloaded.clone(),
            steps: Some(steps),
            outcomes,
            is_serving: false,
            is_stopped,
            thread: Some(thread.map_err(failure)?),
        }))
    }

    /// Serves the graph of the main pass that `replay` enqueues on the stream.
    pub(crate) fn serve(
        &mut self,
        tokens: usize,
        stream: &CudaStream,
        replay: impl FnOnce() -> Result<(), CudaError>,
    ) -> Result<(), CudaError> {
        self.finish(stream)?;
        self.offloaded.lock().experts.as_ref().expect("`start` has checked it").clear_signals();
        self.steps.as_ref().expect("it is not being dropped").send(tokens).map_err(failure)?;
        self.is_serving = true;
        // Windows holds launches back until something asks about the stream.
        let started = replay().and_then(|()| stream.is_idle().map(drop));
        started.inspect_err(|_| self.is_stopped.store(true, Release))
    }

    /// Waits until the last layer has been answered. It sleeps, so that the processor's kernels have
    /// every core.
    pub(crate) fn finish(&mut self, stream: &CudaStream) -> Result<(), CudaError> {
        while self.is_serving {
            match self.outcomes.recv_timeout(PATIENCE) {
                Ok(outcome) => {
                    self.is_serving = false;
                    outcome?;
                }
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(failure("their thread has failed"));
                }
                Err(RecvTimeoutError::Timeout) => {
                    let is_idle = stream.is_idle();
                    if !matches!(is_idle, Ok(false)) {
                        self.is_stopped.store(true, Release);
                    }
                    is_idle?;
                }
            }
        }
        self.is_stopped.store(false, Release);
        Ok(())
    }
}

impl Drop for ExpertServer {
    fn drop(&mut self) {
        self.is_stopped.store(true, Release);
        self.steps = None;
        // A panic of the thread has been printed, and reported by `finish`.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

//! The engine's thread, which runs the generation loop for all clients.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::{io, thread};

use ninfer_chat::Tokenizer;
use ninfer_engine::{Engine, Error};
use ninfer_generation::{GenerationRequest, Generator};
use tokio::sync::mpsc::unbounded_channel;
use tracing::error;

use crate::clients::{Clients, Job, ReplyUpdates, Ticket};
use crate::error::{ApiError, Result};
use crate::metrics::Metrics;

/// A handle on the engine's thread, which ends when this is dropped.
pub(crate) struct EngineWorker {
    jobs: mpsc::Sender<Job>,
    flags: Arc<WorkerFlags>,
}

#[derive(Default)]
struct WorkerFlags {
    /// The thread has ended.
    down: AtomicBool,
    /// The thread must fail its requests, and end.
    abort: AtomicBool,
}

/// Marks the thread as down however it ends.
struct DownOnDrop(Arc<WorkerFlags>);

impl Drop for DownOnDrop {
    fn drop(&mut self) {
        self.0.down.store(true, Relaxed);
    }
}

impl EngineWorker {
    pub(crate) fn spawn(
        mut engine: Engine,
        tokenizer: Arc<Tokenizer>,
        metrics: Arc<Metrics>,
    ) -> io::Result<(Self, JoinHandle<()>)> {
        let (jobs, inbox) = mpsc::channel();
        let worker = Self { jobs, flags: Arc::default() };
        let flags = worker.flags.clone();
        let thread = thread::Builder::new().name("engine".into()).spawn(move || {
            let mut generator = Generator::new(&mut engine, &tokenizer);
            let mut clients = Clients::new(inbox, metrics);
            // This is declared after `clients`, and so dropped first. A request whose channel closes
            // early reports the engine as unavailable, and by then the health check must agree.
            let _down_on_drop = DownOnDrop(flags.clone());
            if let Err(fault) = serve(&mut generator, &mut clients, &flags) {
                error!("the engine has failed, and the server must be restarted: {fault}");
            }
            generator.deliver(&mut clients);
        })?;
        Ok((worker, thread))
    }

    pub(crate) fn submit(
        &self,
        request: GenerationRequest,
        ticket: Ticket,
    ) -> Result<ReplyUpdates> {
        let (sender, updates) = unbounded_channel();
        self.jobs
            .send(Job { request, ticket, updates: sender })
            .map_err(|_| ApiError::Unavailable)?;
        Ok(updates)
    }

    pub(crate) fn is_up(&self) -> bool {
        !self.flags.down.load(Relaxed)
    }

    pub(crate) fn abort(&self) {
        self.flags.abort.store(true, Relaxed);
    }
}

fn serve(
    generator: &mut Generator<'_>,
    clients: &mut Clients,
    flags: &WorkerFlags,
) -> Result<(), Error> {
    while !flags.abort.load(Relaxed) {
        if generator.is_idle() && !clients.wait_for_job() {
            break;
        }
        generator.step(clients)?;
    }
    Ok(())
}

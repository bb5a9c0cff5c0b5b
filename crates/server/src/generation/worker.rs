//! The loop that admits requests and steps the engine.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::{io, thread};

use ninfer_engine::{Admission, Engine, Error, Event, Outcome};
use tracing::{error, info};

use super::running::Running;
use super::scribe::{self, Note, Notes};
use super::{Flags, Generator, Job};
use crate::error::ApiError;
use crate::metrics::Metrics;
use crate::prepare::Preparer;

/// Marks the thread as down however it ends.
struct Alive(Arc<Flags>);

impl Drop for Alive {
    fn drop(&mut self) {
        self.0.down.store(true, Relaxed);
    }
}

pub(crate) fn spawn(
    engine: Engine,
    preparer: Arc<Preparer>,
    metrics: Arc<Metrics>,
) -> io::Result<(Generator, JoinHandle<()>)> {
    let ((jobs, inbox), flags) = (mpsc::channel(), Arc::<Flags>::default());
    let shared = flags.clone();
    let ((notes, batches), read) = (Notes::channel(), (preparer.clone(), metrics.clone()));
    let scribe = thread::Builder::new().name("scribe".into());
    let scribe = scribe.spawn(move || scribe::run(batches, &read.0.model.tokenizer, &read.1))?;
    let thread = thread::Builder::new().name("engine".into()).spawn(move || {
        let (preparer, metrics) = (&*preparer, &*metrics);
        let (waiting, running) = Default::default();
        let mut worker = Worker { engine, preparer, metrics, notes, waiting, running };
        // Dropped first: a request whose channel closes without an end reports the engine as
        // unavailable, and by then the health check must agree.
        let alive = Alive(shared);
        if let Err(fault) = worker.run(&inbox, &alive.0) {
            error!("the engine has failed, and the server must be restarted: {fault}");
        }
        drop((alive, worker, inbox));
        scribe.join().expect("the scribe does not panic");
    })?;
    Ok((Generator { jobs, flags }, thread))
}

struct Worker<'a> {
    engine: Engine,
    preparer: &'a Preparer,
    metrics: &'a Metrics,
    notes: Notes,
    waiting: VecDeque<Job>,
    running: Vec<Running<'a>>,
}

impl Worker<'_> {
    fn run(&mut self, inbox: &mpsc::Receiver<Job>, flags: &Flags) -> Result<(), Error> {
        while !flags.abort.load(Relaxed) {
            if self.waiting.is_empty() && self.running.is_empty() {
                let Some(job) = self.publish().then(|| inbox.recv().ok()).flatten() else { break };
                self.waiting.push_back(job);
            }
            self.waiting.extend(inbox.try_iter());
            self.drop_abandoned();
            self.admit()?;
            if !self.publish() {
                break;
            }
            self.step()?;
        }
        self.publish();
        Ok(())
    }

    /// False if nobody is left to tell the clients.
    fn publish(&mut self) -> bool {
        self.metrics.set_load(self.running.len(), self.waiting.len(), self.engine.usage());
        self.notes.hand_over()
    }

    fn drop_abandoned(&mut self) {
        self.waiting.retain(|job| !job.client.reports.is_closed());
        while let Some(index) = self.running.iter().position(|r| r.client.reports.is_closed()) {
            self.retire(index, Note::Cancelled);
        }
    }

    /// Starts waiting requests in order of arrival, and fails those that have waited too long.
    fn admit(&mut self) -> Result<(), Error> {
        let mut full = false;
        for _ in 0..self.waiting.len() {
            let Some(job) = self.waiting.pop_front() else { break };
            let admission = match full {
                true => Admission::Full,
                false => self.engine.admission(&job.plan.engine_prompt())?,
            };
            full = admission == Admission::Full;
            let waited = job.client.ticket.arrived.elapsed();
            if admission == Admission::Now {
                self.metrics.queue_seconds.observe(waited.as_secs_f64());
                self.start(job)?;
            } else if full
                && waited > self.preparer.settings.pending_timeout
                && !job.client.served.load(Relaxed)
            {
                info!(request = %job.client.ticket.request_id, end = %"queue_timeout", "done");
                self.metrics.count_reply("queue_timeout");
                job.client.send(Err(ApiError::QueueTimeout));
            } else {
                self.waiting.push_back(job);
            }
        }
        Ok(())
    }

    fn start(&mut self, job: Job) -> Result<(), Error> {
        job.client.served.store(true, Relaxed);
        let tokenizer = &self.preparer.model.tokenizer;
        let mut reply = Running::new(&mut self.engine, job, tokenizer, &mut self.notes)?;
        let started = reply.start(&mut self.engine, &mut self.notes);
        self.metrics.cached_tokens.inc_by(reply.tally.cached as u64);
        self.running.push(reply);
        if let Err(error) = started {
            self.retire(self.running.len() - 1, Note::Ended(Err(error)));
        }
        Ok(())
    }

    fn step(&mut self) -> Result<(), Error> {
        let Outcome { events, failures, .. } = match self.engine.step_each() {
            Ok(outcome) => outcome,
            Err(fault @ Error::Backend(_)) => return Err(fault),
            Err(error) => {
                error!("a step failed: {error}");
                let error = ApiError::from(error);
                for index in (0..self.running.len()).rev() {
                    self.retire(index, Note::Ended(Err(error.clone())));
                }
                return Ok(());
            }
        };
        for (id, error) in failures {
            if let Some(index) = self.running.iter().position(|reply| reply.id == id) {
                let request = &self.running[index].client.ticket.request_id;
                error!(%request, "a reply failed: {error}");
                self.retire(index, Note::Ended(Err(error.into())));
            }
        }
        for reply in &mut self.running {
            let more = reply.note_prefill(&mut self.engine, &mut self.notes);
            self.metrics.prefilled_tokens.inc_by(more as u64);
        }
        for event in events {
            let Event::Token(id, token) = event else { continue };
            let Some(index) = self.running.iter().position(|reply| reply.id == id) else {
                continue;
            };
            let reply = &mut self.running[index];
            let before = reply.tally;
            if before.generated == 0 {
                let waited = reply.client.ticket.arrived.elapsed();
                self.metrics.first_token_seconds.observe(waited.as_secs_f64());
            }
            let end = reply.advance(&mut self.engine, token, &mut self.notes).transpose();
            self.metrics.count_output(before, reply.tally);
            if let Some(end) = end {
                self.retire(index, Note::Ended(end));
            }
        }
        Ok(())
    }

    fn retire(&mut self, index: usize, last: Note) {
        let reply = self.running.remove(index);
        self.engine.close(reply.id);
        self.notes.add(reply.id, reply.tally, last);
    }
}

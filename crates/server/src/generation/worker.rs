//! The loop that admits requests and steps the engine.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::{io, thread};

use ninfer_engine::{Admission, Engine, Error, Event};
use tracing::{error, info};

use super::reply::Reply;
use super::{End, Flags, Generator, Job, Tally, Update};
use crate::error::{ApiError, Result};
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
    let thread = thread::Builder::new().name("engine".into()).spawn(move || {
        let (preparer, metrics) = (&*preparer, &*metrics);
        let (waiting, running) = Default::default();
        let mut worker = Worker { engine, preparer, metrics, waiting, running };
        // Dropped first: a request whose channel closes without an end reports the engine as
        // unavailable, and by then the health check must agree.
        let alive = Alive(shared);
        if let Err(fault) = worker.run(&inbox, &alive.0) {
            error!("the engine has failed, and the server must be restarted: {fault}");
        }
    })?;
    Ok((Generator { jobs, flags }, thread))
}

struct Worker<'a> {
    engine: Engine,
    preparer: &'a Preparer,
    metrics: &'a Metrics,
    waiting: VecDeque<Job>,
    running: Vec<Reply<'a>>,
}

impl Worker<'_> {
    fn run(&mut self, inbox: &mpsc::Receiver<Job>, flags: &Flags) -> Result<(), Error> {
        while !flags.abort.load(Relaxed) {
            if self.waiting.is_empty() && self.running.is_empty() {
                self.publish();
                let Ok(job) = inbox.recv() else { break };
                self.waiting.push_back(job);
            }
            self.waiting.extend(inbox.try_iter());
            self.drop_abandoned();
            self.admit()?;
            self.publish();
            self.step()?;
        }
        Ok(())
    }

    fn publish(&self) {
        self.metrics.set_load(self.running.len(), self.waiting.len(), self.engine.usage());
    }

    fn drop_abandoned(&mut self) {
        self.waiting.retain(|job| !job.client.reports.is_closed());
        while let Some(index) = self.running.iter().position(|r| r.client.reports.is_closed()) {
            self.retire(index, "cancelled");
        }
    }

    /// Starts waiting requests in order of arrival, and fails those that have waited too long.
    fn admit(&mut self) -> Result<(), Error> {
        let mut full = false;
        for _ in 0..self.waiting.len() {
            let Some(job) = self.waiting.pop_front() else { break };
            let admission = match full {
                true => Admission::Full,
                false => self.engine.admission(&job.plan.prompt.ids)?,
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
        let mut reply = Reply::new(self.engine.open()?, job, &self.preparer.model.tokenizer);
        let started = reply.start(&mut self.engine);
        self.metrics.cached_tokens.inc_by(reply.tally.cached as u64);
        self.running.push(reply);
        if let Err(error) = started {
            self.end(self.running.len() - 1, Err(error));
        }
        Ok(())
    }

    fn step(&mut self) -> Result<(), Error> {
        let events = match self.engine.step() {
            Ok(events) => events,
            Err(fault @ Error::Backend(_)) => return Err(fault),
            Err(error) => {
                error!("a step failed: {error}");
                let error = ApiError::from(error);
                (0..self.running.len()).rev().for_each(|index| self.end(index, Err(error.clone())));
                return Ok(());
            }
        };
        for reply in &mut self.running {
            self.metrics.prefilled_tokens.inc_by(reply.note_prefill(&self.engine) as u64);
        }
        for event in events {
            let Event::Token(id, token) = event else { continue };
            let Some(index) = self.running.iter().position(|reply| reply.id == id) else {
                continue;
            };
            let reply = &mut self.running[index];
            let before = reply.tally.generated;
            if before == 0 {
                let waited = reply.client.ticket.arrived.elapsed();
                self.metrics.first_token_seconds.observe(waited.as_secs_f64());
            }
            let end = reply.advance(&mut self.engine, token).transpose();
            self.metrics.generated_tokens.inc_by((reply.tally.generated - before) as u64);
            if let Some(end) = end {
                self.end(index, end);
            }
        }
        Ok(())
    }

    fn end(&mut self, index: usize, end: Result<End>) {
        let end = end.map(|end| self.running[index].flush(end));
        let reply = self.retire(index, end.as_ref().map_or("error", End::name));
        match end {
            Ok(end) => reply.report(Update::Ended(end)),
            Err(error) => reply.client.send(Err(error)),
        }
    }

    fn retire(&mut self, index: usize, end: &'static str) -> Reply<'_> {
        let reply = self.running.remove(index);
        self.engine.close(reply.id);
        self.metrics.count_reply(end);
        let Tally { prompt, cached, generated, prefill, decode, .. } = reply.tally;
        let (prefill_ms, decode_ms) = (prefill.as_millis() as u64, decode.as_millis() as u64);
        let request = &reply.client.ticket.request_id;
        info!(%request, %end, prompt, cached, generated, prefill_ms, decode_ms, "done");
        reply
    }
}

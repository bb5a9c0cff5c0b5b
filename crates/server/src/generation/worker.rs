//! The loop that admits requests and steps the engine.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::{io, thread};

use ninfer_engine::{Admission, Engine, Error, Event, Outcome};
use tracing::{error, info};

use super::queue::Queue;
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
        let (queue, running) = Default::default();
        let mut worker = Worker { engine, preparer, metrics, notes, queue, running };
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
    queue: Queue<'a>,
    /// Oldest first, as in the engine.
    running: Vec<Running<'a>>,
}

impl Worker<'_> {
    fn run(&mut self, inbox: &mpsc::Receiver<Job>, flags: &Flags) -> Result<(), Error> {
        while !flags.abort.load(Relaxed) {
            if self.queue.is_empty() {
                let Some(job) = self.publish().then(|| inbox.recv().ok()).flatten() else { break };
                self.queue.add(job);
            }
            for job in inbox.try_iter() {
                self.queue.add(job);
            }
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
        self.metrics.set_load(self.running.len(), self.queue.waiting(), self.engine.usage());
        self.notes.hand_over()
    }

    fn drop_abandoned(&mut self) {
        for request in self.queue.take_abandoned() {
            let running =
                self.running.extract_if(.., |it| Arc::ptr_eq(&it.client, &request.client));
            for reply in running.chain(request.suspended) {
                self.engine.close(reply.id);
                self.notes.add(reply.id, reply.tally, Note::Cancelled);
            }
        }
    }

    /// Gives places to the requests that they are due to, and fails those that have waited too long.
    fn admit(&mut self) -> Result<(), Error> {
        // The engine pauses its youngest, which may have come late through no fault of its own.
        let paused =
            self.engine.paused().filter_map(|id| self.running.iter().find(|it| it.id == id));
        if let Some(places) = paused.map(|reply| self.queue.places(&reply.client)).min() {
            self.make_room(places);
        }

        self.queue.begin_round();
        // If one reply's room is not enough, the next is taken only after a step, which may show
        // that it is not needed.
        let mut made_room = false;
        while let Some(places) = self.queue.due().map(|request| request.places) {
            if self.admit_due()? != Admission::Full {
                made_room = false;
            } else if !made_room && self.make_room(places) {
                made_room = true;
            } else {
                self.fail_overdue();
                break;
            }
        }
        Ok(())
    }

    /// Offers a place to the request that it is due to.
    fn admit_due(&mut self) -> Result<Admission, Error> {
        let request = self.queue.due().expect("a request is waiting");
        if let Some(reply) = request.suspended.last() {
            if !self.engine.try_resume(reply.id)? {
                return Ok(Admission::Full);
            }
            self.running.extend(request.suspended.pop());
            request.places += 1;
            return Ok(Admission::Now);
        }
        let admission = self.engine.admission(&request.unstarted[0].plan.engine_prompt())?;
        request.stands_aside = admission == Admission::AfterSharedPrefix;
        if let Some(job) = request.unstarted.pop_front_if(|_| admission == Admission::Now) {
            request.places += 1;
            self.start(job)?;
        }
        Ok(admission)
    }

    /// Suspends a reply for the sake of a request that holds `places`, if another owes it one. A
    /// reply may run to the end of the context, so waiting for one to end could take minutes.
    fn make_room(&mut self, places: usize) -> bool {
        let Some(request) = self.queue.owing(places) else { return false };
        // The youngest has the least to run again, should the cache lose it.
        let youngest = self.running.iter().rposition(|it| Arc::ptr_eq(&it.client, &request.client));
        let reply = self.running.remove(youngest.expect("its places are running replies"));
        self.engine.suspend(reply.id);
        request.places -= 1;
        request.suspended.push(reply);
        true
    }

    fn fail_overdue(&mut self) {
        for request in self.queue.take_overdue(self.preparer.settings.pending_timeout) {
            info!(request = %request.client.ticket.request_id, end = %"queue_timeout", "done");
            for _ in &request.unstarted {
                self.metrics.count_reply("queue_timeout");
            }
            request.client.send(Err(ApiError::QueueTimeout));
        }
    }

    fn start(&mut self, job: Job) -> Result<(), Error> {
        self.metrics.queue_seconds.observe(job.client.ticket.arrived.elapsed().as_secs_f64());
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
        self.queue.release(&reply.client);
        self.engine.close(reply.id);
        self.notes.add(reply.id, reply.tally, last);
    }
}

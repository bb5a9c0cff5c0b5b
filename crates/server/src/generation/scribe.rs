//! The thread that turns tokens into text, wakes the clients and writes the log, while the engine's
//! thread goes on to its next step.

use std::collections::HashMap;
use std::mem::take;
use std::sync::mpsc;

use ninfer_chat::Tokenizer;
use ninfer_engine::{LogProbs, SequenceId};
use tracing::info;

use super::reader::Reader;
use super::{End, Job, Report, Tally, Update};
use crate::error::Result;
use crate::metrics::Metrics;

/// What has happened to a reply.
pub(super) enum Note {
    /// With the most tokens that it can have.
    Opened {
        job: Job,
        limit: usize,
    },
    Started,
    Prefilled(usize),
    /// An update that needs no reading.
    Scored(Update),
    Token(u32, Option<LogProbs>),
    Ended(Result<End>),
    Cancelled,
}

type Batch = Vec<(SequenceId, Tally, Note)>;

/// Notes are handed over in batches, so that a step costs one wake-up however many it serves.
pub(super) struct Notes {
    batch: Batch,
    scribe: mpsc::Sender<Batch>,
}

impl Notes {
    pub(super) fn channel() -> (Self, mpsc::Receiver<Batch>) {
        let (scribe, batches) = mpsc::channel();
        (Self { batch: Vec::new(), scribe }, batches)
    }

    pub(super) fn add(&mut self, id: SequenceId, tally: Tally, note: Note) {
        self.batch.push((id, tally, note));
    }

    /// False if the scribe has gone.
    pub(super) fn hand_over(&mut self) -> bool {
        self.batch.is_empty() || self.scribe.send(take(&mut self.batch)).is_ok()
    }
}

struct Reply<'a> {
    job: Job,
    /// The engine's thread ends a reply for which none can be made.
    reader: Option<Reader<'a>>,
}

/// Runs until the [`Notes`] are dropped.
pub(super) fn run(batches: mpsc::Receiver<Batch>, tokenizer: &Tokenizer, metrics: &Metrics) {
    let mut replies = HashMap::new();
    for (id, mut tally, note) in batches.into_iter().flatten() {
        if let Note::Opened { job, limit } = note {
            let reader = Reader::new(tokenizer, &job.plan, limit).ok();
            replies.insert(id, Reply { job, reader });
            continue;
        }
        let Reply { job, reader } = replies.get_mut(&id).expect("its first note opened it");
        if let (Note::Token(token, log_probs), Some(reader)) = (&note, reader.as_mut()) {
            reader.read(*token, log_probs.clone());
        }
        tally.reasoning = reader.as_ref().map_or(0, |reader| reader.reasoning_tokens);
        let report = |update| job.client.send(Ok(Report { choice: job.choice, tally, update }));
        match note {
            Note::Started => report(Update::Started),
            Note::Prefilled(tokens) => report(Update::Prefilled(tokens)),
            Note::Scored(update) => report(update),
            Note::Opened { .. } | Note::Token(..) => {
                reader.iter_mut().flat_map(Reader::updates).for_each(report);
            }
            Note::Ended(Ok(end)) => {
                let (updates, end) = reader.take().expect("it has run").finish(end);
                record(job, tally, end.name(), metrics);
                updates.into_iter().chain([Update::Ended(end)]).for_each(report);
                replies.remove(&id);
            }
            Note::Ended(Err(error)) => {
                record(job, tally, "error", metrics);
                job.client.send(Err(error));
                replies.remove(&id);
            }
            Note::Cancelled => {
                record(job, tally, "cancelled", metrics);
                replies.remove(&id);
            }
        }
    }
}

fn record(job: &Job, tally: Tally, end: &'static str, metrics: &Metrics) {
    metrics.count_reply(end);
    let Tally { prompt, cached, generated, prefill, decode, drafts, .. } = tally;
    let (prefill_ms, decode_ms) = (prefill.as_millis() as u64, decode.as_millis() as u64);
    let request = &job.client.ticket.request_id;
    let (drafted, accepted) =
        (drafts.drafted > 0).then_some((drafts.drafted, drafts.accepted)).unzip();
    info!(%request, %end, prompt, cached, generated, drafted, accepted, prefill_ms, decode_ms, "done");
}

//! The engine's thread: what it is given, and what it gives back.

mod queue;
mod reader;
mod running;
mod scribe;
mod transcript;
mod worker;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Instant;

use ninfer_chat::{Guide, OutputOptions, Prompt, Tool};
use ninfer_engine::{Sampling, Task};
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

pub(crate) use transcript::{Block, Call, End, Tally, Transcript, Update};
pub(crate) use worker::spawn;

use crate::error::{ApiError, Result};

/// A prompt as the engine needs it. [`Prompt`] explains the members.
#[derive(Debug, Default)]
pub(crate) struct Tokens {
    pub(crate) ids: Vec<u32>,
    pub(crate) history: usize,
    pub(crate) preamble: usize,
    pub(crate) thinking: bool,
    pub(crate) in_reasoning: bool,
}

impl From<Prompt> for Tokens {
    fn from(prompt: Prompt) -> Self {
        Self {
            history: prompt.history_tokens.min(prompt.tokens.len() - 1),
            preamble: prompt.preamble_tokens,
            ids: prompt.tokens,
            thinking: prompt.thinking,
            in_reasoning: prompt.in_reasoning,
        }
    }
}

/// A prompt with its decoded pictures, and their share of the memory for them.
#[derive(Debug)]
pub(crate) struct Pictures {
    pub(crate) input: ninfer_program::Prompt,
    pub(crate) _room: OwnedSemaphorePermit,
}

/// All that decides one reply.
#[derive(Clone, Debug)]
pub(crate) struct Plan {
    pub(crate) prompt: Arc<Tokens>,
    pub(crate) pictures: Option<Arc<Pictures>>,
    pub(crate) sampling: Sampling,
    pub(crate) bias: Arc<[(u32, f32)]>,
    pub(crate) banned: Vec<u32>,
    /// Only plans with the same salt share cached prefixes.
    pub(crate) cache_salt: u64,
    /// How many alternatives to report with each token's log-probability.
    pub(crate) log_probs: Option<usize>,
    /// The prompt's tokens get log-probabilities too.
    pub(crate) scores_prompt: bool,
    /// Each reply takes its own copy when it starts.
    pub(crate) guide: Option<Arc<Guide>>,
    pub(crate) output: OutputOptions,
    pub(crate) special_tokens: Option<bool>,
    pub(crate) keeps_stop_string: bool,
    pub(crate) hides_reasoning: bool,
    /// The model may not end its turn before this many tokens.
    pub(crate) min_tokens: usize,
    pub(crate) max_tokens: usize,
    /// The tools that may be called.
    pub(crate) tools: Arc<[Tool]>,
    pub(crate) single_call: bool,
    /// The client sees calls as they are written.
    pub(crate) streamed: bool,
}

impl Plan {
    fn engine_prompt(&self) -> ninfer_engine::Prompt<'_> {
        let task = Task::Generate(self.sampling);
        let mut prompt = match &self.pictures {
            Some(pictures) => ninfer_engine::Prompt::of(&pictures.input, task),
            None => ninfer_engine::Prompt::new(&self.prompt.ids, task),
        };
        prompt.checkpoint = Some(self.prompt.history);
        prompt.cache_salt = self.cache_salt;
        prompt.prompt_log_probs = self.log_probs.filter(|_| self.scores_prompt);
        prompt
    }

    /// Whether the reply's text, and not only its tokens, can end it or steer it.
    fn depends_on_text(&self) -> bool {
        self.guide.is_some()
            || self.output.thinking_budget.is_some()
            || !self.output.stop.is_empty()
            || self.single_call && !self.tools.is_empty()
    }
}

/// A request's place in the server, which it holds until its last reply ends.
pub(crate) struct Ticket {
    pub(crate) request_id: String,
    pub(crate) arrived: Instant,
    pub(crate) _place: OwnedSemaphorePermit,
}

/// An update to one of a request's replies.
pub(crate) struct Report {
    pub(crate) choice: usize,
    pub(crate) tally: Tally,
    pub(crate) update: Update,
}

/// Dropping it cancels the replies. It is unbounded, so that a slow client never holds up a step;
/// the output limit bounds it.
pub(crate) type Reports = UnboundedReceiver<Result<Report>>;

/// What the replies of one request share.
struct Client {
    ticket: Ticket,
    reports: UnboundedSender<Result<Report>>,
    /// Once one reply has started, the others no longer time out.
    served: AtomicBool,
}

impl Client {
    fn send(&self, report: Result<Report>) {
        // A client that has left is noticed before the next step.
        let _ = self.reports.send(report);
    }
}

#[derive(Clone)]
struct Job {
    plan: Arc<Plan>,
    choice: usize,
    client: Arc<Client>,
}

#[derive(Default)]
struct Flags {
    /// The thread has ended.
    down: AtomicBool,
    /// The thread must fail its requests, and end.
    abort: AtomicBool,
}

/// The way to the engine's thread, which ends when this is dropped.
pub(crate) struct Generator {
    jobs: mpsc::Sender<Job>,
    flags: Arc<Flags>,
}

impl Generator {
    pub(crate) fn submit(&self, plans: Vec<Plan>, ticket: Ticket) -> Result<Reports> {
        let (sender, reports) = unbounded_channel();
        let client = Arc::new(Client { ticket, reports: sender, served: false.into() });
        for (choice, plan) in plans.into_iter().enumerate() {
            let job = Job { plan: plan.into(), choice, client: client.clone() };
            self.jobs.send(job).map_err(|_| ApiError::Unavailable)?;
        }
        Ok(reports)
    }

    pub(crate) fn is_up(&self) -> bool {
        !self.flags.down.load(Ordering::Relaxed)
    }

    pub(crate) fn abort(&self) {
        self.flags.abort.store(true, Ordering::Relaxed);
    }
}

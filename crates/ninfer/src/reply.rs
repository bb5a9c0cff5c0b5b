//! Generates one reply, and shows it as it comes: the answer on stdout, reasoning on stderr.

use std::io::{self, Stderr, Stdout, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use anyhow::Result;
use ninfer_chat::{Delta, OutputStream, Prompt};
use ninfer_engine::{Drafts, Engine, Event, Sampling, SequenceId, Task};
use tracing::{info, warn};

use crate::load::Loaded;
use crate::speed::{Timed, decode_gb_s};
use crate::terminal::{self, Sink};

pub(crate) struct Request<'a> {
    pub(crate) prompt: &'a Prompt,
    /// The same tokens, with their pictures.
    pub(crate) input: &'a ninfer_program::Prompt,
    pub(crate) stream: OutputStream<'a>,
    pub(crate) sampling: Sampling,
    pub(crate) max_new: Option<usize>,
    /// Ends the reply early once it is set.
    pub(crate) interrupted: &'a AtomicBool,
}

#[derive(Default)]
pub(crate) struct Reply {
    pub(crate) reasoning: String,
    pub(crate) content: String,
    tokens: Vec<u32>,
    end: Option<End>,
    prompt_tokens: usize,
    prefill: Timed,
    decode: Timed,
    drafts: Drafts,
    seed: u64,
    screen: Screen,
}

struct Screen {
    answer: Sink<Stdout>,
    reasoning: Sink<Stderr>,
}

impl Default for Screen {
    fn default() -> Self {
        Self { answer: terminal::stdout(), reasoning: terminal::stderr() }
    }
}

#[derive(Clone, Copy)]
enum End {
    Stop,
    MaxNew,
    Context,
    Interrupt,
}

pub(crate) fn generate(engine: &mut Engine, id: SequenceId, request: Request<'_>) -> Result<Reply> {
    let Request { prompt, input, mut stream, sampling, max_new, interrupted } = request;
    let mut prepared = ninfer_engine::Prompt::of(input, Task::Generate(sampling));
    prepared.checkpoint = Some(prompt.history_tokens);
    let reused = engine.start(id, &prepared)?;
    let room = engine.capacity().context - prompt.tokens.len();
    let (limit, at_limit) = match max_new {
        Some(max_new) if max_new <= room => (max_new, End::MaxNew),
        _ => (room, End::Context),
    };

    let mut reply =
        Reply { prompt_tokens: prompt.tokens.len(), seed: sampling.seed, ..Reply::default() };
    reply.prefill.tokens = prompt.tokens.len() - reused;
    while reply.end.is_none() {
        let forced = stream.forced_tokens();
        let mut tokens = forced[..forced.len().min(limit - reply.tokens.len())].to_vec();
        if tokens.is_empty() {
            tokens.extend(reply.step(engine)?);
        } else {
            engine.force(id, &tokens)?;
        }
        for token in tokens {
            reply.tokens.push(token);
            reply.show(stream.push(token))?;
        }
        reply.end = (reply.end)
            .or((reply.tokens.len() == limit).then_some(at_limit))
            .or(interrupted.load(Ordering::Relaxed).then_some(End::Interrupt));
    }
    reply.drafts = engine.drafts(id);
    engine.stop(id);
    reply.show(stream.finish())?;
    reply.end_lines()?;
    Ok(reply)
}

impl Reply {
    /// Runs one step, and gives its token unless it only read part of the prompt.
    fn step(&mut self, engine: &mut Engine) -> Result<Option<u32>> {
        let started = Instant::now();
        let events = engine.step()?;
        let time = started.elapsed();
        match self.tokens.is_empty() {
            true => self.prefill.time += time,
            false => self.decode += Timed { tokens: 1, time },
        }
        Ok(events.into_iter().find_map(|event| match event {
            Event::Token(_, token) => Some(token),
            _ => None,
        }))
    }

    fn show(&mut self, delta: Delta) -> io::Result<()> {
        // Losing the reasoning is no cause to lose the answer.
        let _ = self.screen.reasoning.write_all(delta.reasoning.as_bytes());
        self.reasoning += &delta.reasoning;
        if self.content.is_empty() && !delta.content.is_empty() {
            self.end_reasoning_line();
        }
        self.content += &delta.content;
        if delta.stopped {
            self.end = Some(End::Stop);
        }
        self.screen.answer.write_all(delta.content.as_bytes())?;
        self.screen.answer.flush()
    }

    fn end_reasoning_line(&mut self) {
        if !self.reasoning.is_empty() && !self.reasoning.ends_with('\n') {
            let _ = writeln!(self.screen.reasoning);
        }
    }

    fn end_lines(&mut self) -> io::Result<()> {
        if self.content.is_empty() {
            self.end_reasoning_line();
        }
        if self.content.ends_with('\n') { Ok(()) } else { writeln!(self.screen.answer) }
    }

    /// Says why the reply was cut short, if it was, how fast it came, and its seed.
    pub(crate) fn report(&self, loaded: &Loaded, print_token_ids: bool) {
        let count = self.tokens.len();
        if print_token_ids {
            let ids: Vec<_> = self.tokens.iter().map(u32::to_string).collect();
            let _ = writeln!(terminal::stderr(), "token ids: {}", ids.join(" "));
        }
        match self.end {
            Some(End::MaxNew) => warn!("the reply was cut at {count} tokens; see --max-new"),
            Some(End::Context) => warn!("the reply was cut by a full context; see --max-context"),
            Some(End::Interrupt) if count == 0 => return,
            _ => {}
        }
        let (all, rate) = (self.prompt_tokens, self.prefill.rate().unwrap_or(0.0));
        let (cached, seconds) = (all - self.prefill.tokens, self.prefill.time.as_secs_f64());
        info!("prefill: {all} tokens ({cached} cached) in {seconds:.3} s, {rate:.1} tok/s");
        let rate = self.decode.rate().unwrap_or(0.0);
        // An accepted draft comes without a step of its own.
        let Drafts { drafted, accepted } = self.drafts;
        let stepped = 1.0 - accepted as f64 / self.decode.tokens.max(1) as f64;
        let traffic = decode_gb_s(loaded, rate * stepped, 1, all + count / 2);
        let seconds = self.decode.time.as_secs_f64();
        info!("decode: {count} tokens in {seconds:.3} s, {rate:.1} tok/s, {traffic:.1} GB/s");
        if let Some(percent) = (100 * accepted).checked_div(drafted) {
            info!("drafts: {accepted} of {drafted} accepted, {percent}%");
        }
        info!("seed: {}", self.seed);
    }
}

//! One running reply: tokens in, reports and steering out.

use std::sync::Arc;
use std::time::Instant;

use ninfer_chat::{CallStream, Delta, Guide, OutputStream, Phase, Segment, Tokenizer};
use ninfer_engine::{Engine, LogProbs, Prompt, SequenceId, Task};

use super::{Block, Call, Client, End, Job, LogProb, Plan, Report, Tally, TokenOdds, Update};
use crate::dialects::random_id;
use crate::error::{ApiError, Result};

pub(super) struct Reply<'a> {
    pub(super) id: SequenceId,
    pub(super) client: Arc<Client>,
    pub(super) tally: Tally,
    choice: usize,
    plan: Plan,
    guide: Option<Guide>,
    tokenizer: &'a Tokenizer,
    /// Taken when the reply ends.
    stream: Option<OutputStream<'a>>,
    calls: Option<CallStream>,
    called: bool,
    /// The reasoning so far, if tools may be called.
    reasoning: String,
    /// The most tokens, and the end that reaching it is.
    limit: (usize, End),
    started: Instant,
    prefilled: usize,
}

impl<'a> Reply<'a> {
    pub(super) fn new(id: SequenceId, job: Job, tokenizer: &'a Tokenizer) -> Self {
        let Job { plan, choice, client } = job;
        let tools = plan.tools.clone();
        Self {
            id,
            client,
            tally: Tally { prompt: plan.prompt.ids.len(), ..Tally::default() },
            choice,
            limit: (plan.max_tokens, End::MaxTokens),
            guide: plan.guide.as_deref().cloned(),
            plan,
            tokenizer,
            stream: None,
            calls: (!tools.is_empty()).then(|| CallStream::new(tools)),
            called: false,
            reasoning: String::new(),
            started: Instant::now(),
            prefilled: 0,
        }
    }

    /// Gives the open sequence its prompt.
    pub(super) fn start(&mut self, engine: &mut Engine) -> Result<()> {
        let Plan { prompt, sampling, bias, output, log_probs, .. } = &self.plan;
        let stream = OutputStream::new(self.tokenizer, prompt.in_reasoning, output.clone());
        self.stream = Some(stream.map_err(|e| ApiError::invalid("invalid_value", e))?);
        let (task, checkpoint) = (Task::Generate(*sampling), Some(prompt.history));
        self.tally.cached =
            engine.start(self.id, &Prompt { tokens: &prompt.ids, task, checkpoint })?;
        self.prefilled = self.tally.cached;
        engine.expect_sharing(self.id, prompt.preamble)?;
        engine.bias(self.id, bias)?;
        if let Some(alternatives) = *log_probs {
            engine.keep_log_probs(self.id, alternatives);
        }
        let room = engine.capacity().context - prompt.ids.len();
        if room < self.limit.0 {
            self.limit = (room, End::Context);
        }
        self.steer(engine)?;
        self.report(Update::Started);
        Ok(())
    }

    /// Reports how far the prompt has got, and returns how many more of its tokens have been run.
    pub(super) fn note_prefill(&mut self, engine: &Engine) -> usize {
        if self.prefilled == self.tally.prompt {
            return 0;
        }
        let more = engine.cached(self.id).saturating_sub(self.prefilled);
        if more > 0 {
            self.prefilled += more;
            self.tally.prefill = self.started.elapsed();
            self.report(Update::Prefilled(self.prefilled));
        }
        more
    }

    /// Takes a drawn token, and says whether that ends the reply.
    pub(super) fn advance(&mut self, engine: &mut Engine, token: u32) -> Result<Option<End>> {
        if self.limit.0 == 0 {
            return Ok(Some(End::MaxTokens));
        }
        if self.tally.generated > 0 {
            self.tally.decode = self.started.elapsed() - self.tally.prefill;
        }
        let (phase, ends) = (self.stream().phase(), self.tokenizer.stop_ids().contains(&token));
        if let Some(guide) = self.guide.as_mut().filter(|_| !ends) {
            guide.push(phase, token).map_err(grammar_failure)?;
        }
        let log_probs = engine.take_log_probs(self.id).filter(|_| !ends);
        let mut end = self.read(token, log_probs);

        let forced = self.stream().forced_tokens().to_vec();
        for token in forced {
            if end.is_none() {
                engine.force(self.id, &[token])?;
                end = self.read(token, None);
            }
        }
        if end.is_none() {
            self.steer(engine)?;
        }
        Ok(end)
    }

    /// Reports what was held back, and returns the end to report.
    pub(super) fn flush(&mut self, end: End) -> End {
        let mut stop_string = None;
        if let Some(stream) = self.stream.take() {
            let (phase, mut delta) = (stream.phase(), stream.finish());
            stop_string = delta.stop_string.take();
            self.show(delta);
            if phase == Phase::Reasoning && end == End::Turn {
                self.show_calls_in_reasoning();
            }
        }
        let end = stop_string.map_or(end, End::StopString);
        let held = self.calls.take().map(|calls| calls.finish(end == End::Turn));
        held.into_iter().flatten().for_each(|segment| self.show_segment(segment));
        if self.called && !end.is_cut() { End::Calls } else { end }
    }

    pub(super) fn report(&self, update: Update) {
        self.client.send(Ok(Report { choice: self.choice, tally: self.tally, update }));
    }

    fn read(&mut self, token: u32, log_probs: Option<LogProbs>) -> Option<End> {
        self.tally.generated += 1;
        if self.tokenizer.stop_ids().contains(&token) {
            return Some(End::Turn);
        }
        let before = self.stream().phase();
        let mut delta = self.stream().push(token);
        let reasons = [before, self.stream().phase()].contains(&Phase::Reasoning);
        let reasons = reasons && !self.plan.output.raw;
        self.tally.reasoning += usize::from(reasons);
        if let Some(LogProbs { drawn, top }) = log_probs.filter(|_| !reasons) {
            let odds = |(token, log_prob)| TokenOdds {
                bytes: self.tokenizer.token_bytes(token).to_vec(),
                log_prob,
            };
            let top = top.into_iter().map(odds).collect();
            self.report(Update::LogProb(LogProb { drawn: odds((token, drawn)), top }));
        }
        let stop_string = delta.stop_string.take();
        self.show(delta);
        (stop_string.map(End::StopString))
            .or(self.has_its_one_call().then_some(End::Calls))
            .or((self.tally.generated == self.limit.0).then(|| self.limit.1.clone()))
    }

    fn show(&mut self, delta: Delta) {
        if self.calls.is_some() {
            self.reasoning += &delta.reasoning;
        }
        if !delta.reasoning.is_empty() {
            self.report(Update::Block(Block::Reasoning(delta.reasoning)));
        }
        let segments = match &mut self.calls {
            _ if delta.content.is_empty() => return,
            Some(calls) => calls.push(&delta.content),
            None => vec![Segment::Text(delta.content)],
        };
        segments.into_iter().for_each(|segment| self.show_segment(segment));
    }

    /// Qwen's models sometimes forget to close their reasoning before they call, which would leave
    /// an agent with no answer at all. Calls that more reasoning follows were only drafts.
    fn show_calls_in_reasoning(&mut self) {
        let mut calls = CallStream::new(self.plan.tools.clone());
        let mut segments = calls.push(&self.reasoning);
        segments.extend(calls.finish(true));
        let last_text = segments.iter().rposition(|segment| matches!(segment, Segment::Text(_)));
        let last_calls = segments.drain(last_text.map_or(0, |at| at + 1)..);
        last_calls.for_each(|call| self.show_segment(call));
    }

    fn show_segment(&mut self, segment: Segment) {
        let block = match segment {
            _ if self.has_its_one_call() => return,
            Segment::Text(text) => Block::Text(text),
            Segment::Call(call) => {
                self.called = true;
                let arguments = call.arguments.into();
                Block::Call(Call { id: random_id(""), name: call.name, arguments })
            }
        };
        self.report(Update::Block(block));
    }

    fn has_its_one_call(&self) -> bool {
        self.called && self.plan.single_call
    }

    /// Tells the engine which tokens may come next.
    fn steer(&mut self, engine: &mut Engine) -> Result<()> {
        let phase = self.stream().phase();
        let goes_on = self.plan.must_answer && phase == Phase::Reasoning;
        let ends = if goes_on { self.tokenizer.stop_ids() } else { &[] };
        engine.ban(self.id, &[&self.plan.banned, ends].concat());
        if let Some(guide) = &mut self.guide {
            engine.restrict(self.id, guide.allowed(phase).map_err(grammar_failure)?);
        }
        Ok(())
    }

    fn stream(&mut self) -> &mut OutputStream<'a> {
        self.stream.as_mut().expect("the reply is running")
    }
}

fn grammar_failure(error: ninfer_chat::Error) -> ApiError {
    ApiError::invalid("invalid_schema", error)
}

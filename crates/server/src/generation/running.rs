//! One reply as the engine's thread knows it: only what decides its next step.

use std::sync::Arc;
use std::time::Instant;

use ninfer_chat::{Guide, Phase, Tokenizer};
use ninfer_engine::{Engine, LogProbs, SequenceId};

use super::reader::Reader;
use super::scribe::{Note, Notes};
use super::{Client, End, Job, Plan, Tally, Update};
use crate::error::{ApiError, Result};

pub(super) struct Running<'a> {
    pub(super) id: SequenceId,
    pub(super) client: Arc<Client>,
    pub(super) tally: Tally,
    plan: Arc<Plan>,
    tokenizer: &'a Tokenizer,
    guide: Option<Guide>,
    /// Only if the reply's text can end it, or steer its next draw.
    watcher: Option<Reader<'a>>,
    /// The most tokens, and the end that reaching it is.
    limit: (usize, End),
    started: Instant,
    prefilled: usize,
}

impl<'a> Running<'a> {
    pub(super) fn new(
        engine: &mut Engine,
        job: Job,
        tokenizer: &'a Tokenizer,
        notes: &mut Notes,
    ) -> Result<Self, ninfer_engine::Error> {
        let (Job { plan, client, .. }, id) = (job.clone(), engine.open()?);
        let tally = Tally { prompt: plan.prompt.ids.len(), ..Tally::default() };
        let limit = match engine.capacity().context - tally.prompt {
            room if room < plan.max_tokens => (room, End::Context),
            _ => (plan.max_tokens, End::MaxTokens),
        };
        notes.add(id, tally, Note::Opened { job, limit: limit.0 });
        let (guide, started) = (plan.guide.as_deref().cloned(), Instant::now());
        Ok(Self {
            id,
            client,
            tally,
            plan,
            tokenizer,
            guide,
            watcher: None,
            limit,
            started,
            prefilled: 0,
        })
    }

    /// Gives the open sequence its prompt.
    pub(super) fn start(&mut self, engine: &mut Engine, notes: &mut Notes) -> Result<()> {
        let Plan { prompt, bias, log_probs, .. } = &*self.plan;
        let reader = Reader::new(self.tokenizer, &self.plan, self.limit.0)?;
        self.watcher = self.plan.depends_on_text().then_some(reader);
        self.tally.cached = engine.start(self.id, &self.plan.engine_prompt())?;
        self.prefilled = self.tally.cached;
        engine.expect_sharing(self.id, prompt.preamble)?;
        engine.bias(self.id, bias)?;
        self.ban(engine, self.plan.min_tokens > 0);
        if let Some(alternatives) = *log_probs {
            engine.keep_log_probs(self.id, alternatives);
        }
        self.steer(engine)?;
        notes.add(self.id, self.tally, Note::Started);
        Ok(())
    }

    /// Notes how far the prompt has got, and returns how many more of its tokens have been run.
    pub(super) fn note_prefill(&mut self, engine: &mut Engine, notes: &mut Notes) -> usize {
        if self.prefilled == self.tally.prompt {
            return 0;
        }
        if self.plan.scores_prompt {
            let scores = engine.take_prompt_log_probs(self.id);
            notes.add(self.id, self.tally, Note::Scored(Update::PromptLogProbs(scores)));
        }
        let more = engine.cached(self.id).min(self.tally.prompt).saturating_sub(self.prefilled);
        if more > 0 {
            self.prefilled += more;
            self.tally.prefill = self.started.elapsed();
            notes.add(self.id, self.tally, Note::Prefilled(self.prefilled));
        }
        more
    }

    /// Takes a drawn token, and says whether that ends the reply.
    pub(super) fn advance(
        &mut self,
        engine: &mut Engine,
        token: u32,
        notes: &mut Notes,
    ) -> Result<Option<End>> {
        if self.limit.0 == 0 {
            return Ok(Some(End::MaxTokens));
        }
        self.tally.drafts = engine.drafts(self.id);
        if self.tally.generated > 0 {
            self.tally.decode = self.started.elapsed() - self.tally.prefill;
        }
        if self.tokenizer.stop_ids().contains(&token) || self.plan.output.stop_ids.contains(&token)
        {
            self.tally.generated += 1;
            // Harnesses take the last entry after a prompt's to be the generated token's.
            if let Some(odds) = engine.take_log_probs(self.id).filter(|_| self.plan.scores_prompt) {
                notes.add(self.id, self.tally, Note::Scored(Update::LogProb(token, odds)));
            }
            return Ok(Some(End::Turn));
        }
        if let (Some(guide), Some(watcher)) = (&mut self.guide, &self.watcher) {
            guide.push(watcher.stream().phase(), token).map_err(grammar_failure)?;
        }
        let could_end = self.tally.generated >= self.plan.min_tokens;
        let mut end = self.take(token, engine.take_log_probs(self.id), notes);

        let forced = self.watcher.as_ref().map(|watcher| watcher.stream().forced_tokens().to_vec());
        for token in forced.into_iter().flatten() {
            if end.is_none() {
                engine.force(self.id, &[token])?;
                end = self.take(token, None, notes);
            }
        }
        if !could_end && self.tally.generated >= self.plan.min_tokens {
            self.ban(engine, false);
        }
        if end.is_none() {
            self.steer(engine)?;
        }
        Ok(end)
    }

    fn take(&mut self, token: u32, log_probs: Option<LogProbs>, notes: &mut Notes) -> Option<End> {
        self.tally.generated += 1;
        notes.add(self.id, self.tally, Note::Token(token, log_probs));
        let by_text = self.watcher.as_mut().and_then(|watcher| {
            watcher.updates().for_each(drop);
            watcher.read(token, None)
        });
        by_text.or((self.tally.generated == self.limit.0).then(|| self.limit.1.clone()))
    }

    /// Tells the engine which tokens may come next.
    fn steer(&mut self, engine: &mut Engine) -> Result<()> {
        let (Some(guide), Some(watcher)) = (&mut self.guide, &self.watcher) else { return Ok(()) };
        let phase = watcher.stream().phase();
        engine.restrict(self.id, guide.allowed(phase).map_err(grammar_failure)?);
        // The guide does not hold reasoning, so ending there would give no answer, or an unchecked call.
        self.ban(engine, phase == Phase::Reasoning);
        Ok(())
    }

    /// Bans the plan's tokens, and if the model `must_go_on`, those that end its turn.
    fn ban(&self, engine: &mut Engine, must_go_on: bool) {
        let ends = if must_go_on { self.tokenizer.stop_ids() } else { &[] };
        engine.ban(self.id, &[&self.plan.banned, ends].concat());
    }
}

fn grammar_failure(error: ninfer_chat::Error) -> ApiError {
    ApiError::invalid("invalid_schema", error)
}

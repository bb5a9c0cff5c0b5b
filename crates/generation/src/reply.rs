//! One reply: what each of its tokens means for the next, and when it ends.

use std::sync::Arc;
use std::time::Instant;

use ninfer_chat::{Guide, Phase, Tokenizer};
use ninfer_engine::{Engine, Logprobs, SequenceId, SequenceRequest, StartedSequence, TokenMask};

use crate::error::ReplyError;
use crate::output::{FinishReason, RequestOutput, Update, Usage};
use crate::parser::ReplyParser;
use crate::request::{ReplyRules, RequestId};

/// All that is kept of a reply until it starts. Thousands may wait, so it is small.
#[derive(Clone)]
pub(crate) struct ReplySpec {
    pub(crate) request: RequestId,
    choice: usize,
    rules: Arc<ReplyRules>,
    prompt_tokens: usize,
    scores_prompt: bool,
    /// The tokens that the request itself bans.
    banned: Vec<u32>,
}

impl ReplySpec {
    /// Also gives `sequence` the bans and the mask of its first draw.
    pub(crate) fn new(
        request: RequestId,
        choice: usize,
        rules: &Arc<ReplyRules>,
        sequence: &mut SequenceRequest,
        tokenizer: &Tokenizer,
    ) -> Self {
        let spec = Self {
            request,
            choice,
            rules: rules.clone(),
            prompt_tokens: sequence.prompt.tokens.len(),
            scores_prompt: sequence.prompt_logprobs.is_some(),
            banned: sequence.banned.clone(),
        };
        let phase = if rules.in_reasoning { Phase::Reasoning } else { Phase::Start };
        if spec.must_go_on(0, phase) {
            sequence.banned.extend(tokenizer.stop_ids());
        }
        if rules.guide.as_ref().is_some_and(|guide| guide.constrains(phase)) {
            sequence.mask = TokenMask::Pending;
        }
        spec
    }

    pub(crate) fn output(&self, usage: Usage, update: Result<Update, ReplyError>) -> RequestOutput {
        RequestOutput { request: self.request, choice: self.choice, usage, update }
    }

    /// The last output of a reply that never started.
    pub(crate) fn unstarted_output(&self, update: Result<Update, ReplyError>) -> RequestOutput {
        self.output(Usage { prompt_tokens: self.prompt_tokens, ..Usage::default() }, update)
    }

    /// Whether the model's stop tokens are banned, after `generated` tokens.
    fn must_go_on(&self, generated: usize, phase: Phase) -> bool {
        // A grammar does not constrain reasoning, so ending there would give no answer, or a call that
        // nothing has checked.
        generated < self.rules.min_tokens || self.rules.guide.is_some() && phase == Phase::Reasoning
    }
}

/// A reply that has started.
pub(crate) struct RunningReply<'a> {
    pub(crate) spec: ReplySpec,
    pub(crate) usage: Usage,
    id: SequenceId,
    tokenizer: &'a Tokenizer,
    parser: ReplyParser<'a>,
    guide: Option<Guide>,
    /// The most tokens that it can have.
    limit: usize,
    started: Instant,
    /// The part of the prompt that has been computed, or came from the cache.
    prefilled: usize,
    bans_stop_tokens: bool,
    is_mask_pending: bool,
}

impl<'a> RunningReply<'a> {
    pub(crate) fn new(
        spec: ReplySpec,
        sequence: StartedSequence,
        tokenizer: &'a Tokenizer,
        context: usize,
    ) -> Result<Self, ReplyError> {
        let ReplySpec { rules, prompt_tokens, .. } = &spec;
        let limit = rules.max_tokens.unwrap_or(usize::MAX).min(context - prompt_tokens);
        let parser = ReplyParser::new(tokenizer, rules, limit)?;
        let guide = rules.guide.clone();
        Ok(Self {
            usage: Usage {
                prompt_tokens: *prompt_tokens,
                cached_tokens: sequence.cached_tokens,
                ..Usage::default()
            },
            id: sequence.id,
            tokenizer,
            limit,
            started: Instant::now(),
            prefilled: sequence.cached_tokens,
            bans_stop_tokens: spec.must_go_on(0, parser.phase()),
            is_mask_pending: guide.as_ref().is_some_and(|guide| guide.constrains(parser.phase())),
            parser,
            guide,
            spec,
        })
    }

    pub(crate) fn output(&self, update: Update) -> RequestOutput {
        self.spec.output(self.usage, Ok(update))
    }

    /// Works out which tokens its grammar allows in the step that has been submitted.
    pub(crate) fn fill_mask(&mut self, engine: &mut Engine) -> Result<(), ReplyError> {
        if let Some(guide) = self.guide.as_mut().filter(|_| self.is_mask_pending) {
            self.is_mask_pending = false;
            let allowed = guide.allowed(self.parser.phase()).map_err(ReplyError::Grammar)?;
            engine.set_mask(self.id, allowed.map_or(TokenMask::Off, TokenMask::Bits));
        }
        Ok(())
    }

    /// Reports how far the prompt has got, and returns how many more of its tokens have been computed.
    pub(crate) fn note_prefill(
        &mut self,
        engine: &mut Engine,
        outputs: &mut Vec<RequestOutput>,
    ) -> usize {
        if self.prefilled == self.usage.prompt_tokens {
            return 0;
        }
        if self.spec.scores_prompt {
            outputs.push(self.output(Update::PromptLogprobs(engine.take_prompt_logprobs(self.id))));
        }
        // After a pre-emption, fewer may be computed than were before.
        let computed = engine.computed_tokens(self.id).min(self.usage.prompt_tokens);
        let more = computed.saturating_sub(self.prefilled);
        if more > 0 {
            self.prefilled = computed;
            self.usage.prefill_time = self.started.elapsed();
            outputs.push(self.output(Update::Prefilled(computed)));
        }
        more
    }

    /// Takes a drawn token, and says whether that ends the reply. If not, it steers the next draw.
    pub(crate) fn advance(
        &mut self,
        token: u32,
        engine: &mut Engine,
        outputs: &mut Vec<RequestOutput>,
    ) -> Result<Option<FinishReason>, ReplyError> {
        // Such a request only wants its prompt scored, or cached.
        if self.limit == 0 {
            return Ok(Some(FinishReason::MaxTokens));
        }
        self.usage.drafts = engine.draft_stats(self.id);
        if self.usage.generated_tokens > 0 {
            self.usage.decode_time = self.started.elapsed() - self.usage.prefill_time;
        }
        let logprobs = engine.take_logprobs(self.id);
        if self.is_stop_token(token) {
            self.push_stop_token(token, logprobs, outputs);
            return Ok(Some(FinishReason::StopToken));
        }
        if let Some(guide) = &mut self.guide {
            guide.push(self.parser.phase(), token).map_err(ReplyError::Grammar)?;
        }

        let mut reason = self.push(token, logprobs, outputs);
        while reason.is_none()
            && let Some(forced) = self.parser.forced_token()
        {
            engine.force(self.id, forced)?;
            self.usage.forced_tokens += 1;
            reason = self.push(forced, None, outputs);
        }
        if reason.is_none() {
            self.steer(engine);
        }
        Ok(reason)
    }

    /// Gives out the text that was held back, and the reply's last output.
    pub(crate) fn finish(
        self,
        end: Result<FinishReason, ReplyError>,
        outputs: &mut Vec<RequestOutput>,
    ) {
        match end {
            Ok(reason) => {
                for update in self.parser.finish(reason) {
                    outputs.push(self.spec.output(self.usage, Ok(update)));
                }
            }
            Err(error) => outputs.push(self.spec.output(self.usage, Err(error))),
        }
    }

    fn is_stop_token(&self, token: u32) -> bool {
        self.tokenizer.stop_ids().contains(&token)
            || self.spec.rules.output.stop_ids.contains(&token)
    }

    fn push_stop_token(
        &mut self,
        token: u32,
        logprobs: Option<Logprobs>,
        outputs: &mut Vec<RequestOutput>,
    ) {
        if self.spec.rules.keeps_stop_token {
            self.push(token, logprobs, outputs);
            return;
        }
        self.usage.generated_tokens += 1;
        outputs.push(self.output(Update::Token(token)));
        // Evaluation harnesses take the last entry after a prompt's to be the generated token's.
        if let Some(logprobs) = logprobs.filter(|_| self.spec.scores_prompt) {
            outputs.push(self.output(Update::Logprobs(token, logprobs)));
        }
    }

    /// Counts and parses a token, and says whether its text or the limit ends the reply.
    fn push(
        &mut self,
        token: u32,
        logprobs: Option<Logprobs>,
        outputs: &mut Vec<RequestOutput>,
    ) -> Option<FinishReason> {
        let by_text = self.parser.push(token, logprobs);
        self.usage.generated_tokens += 1;
        self.usage.reasoning_tokens = self.parser.reasoning_tokens;
        outputs.push(self.output(Update::Token(token)));
        for update in self.parser.updates() {
            outputs.push(self.spec.output(self.usage, Ok(update)));
        }
        if by_text.is_some() || self.usage.generated_tokens < self.limit {
            by_text
        } else if self.spec.rules.max_tokens == Some(self.limit) {
            Some(FinishReason::MaxTokens)
        } else {
            Some(FinishReason::ContextFull)
        }
    }

    /// Tells the engine what it must know before the next step: the bans, and whether a mask is coming.
    fn steer(&mut self, engine: &mut Engine) {
        let phase = self.parser.phase();
        let must_go_on = self.spec.must_go_on(self.usage.generated_tokens, phase);
        if must_go_on != self.bans_stop_tokens {
            self.bans_stop_tokens = must_go_on;
            let stop_tokens = if must_go_on { self.tokenizer.stop_ids() } else { &[] };
            engine.ban(self.id, &[&self.spec.banned, stop_tokens].concat());
        }
        if let Some(guide) = &self.guide {
            self.is_mask_pending = guide.constrains(phase);
            let mask = if self.is_mask_pending { TokenMask::Pending } else { TokenMask::Off };
            engine.set_mask(self.id, mask);
        }
    }
}

//! Checks a request against the model, and turns it into work for the engine's thread.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::mem::take;
use std::sync::{Arc, OnceLock};

use ninfer_chat::{
    CallStyle, Constraint, Conversation, Error, Format, Grammars, Guide, Message, OutputOptions,
    Prompt, RequestOptions, Template, Tool,
};
use ninfer_engine::Sampling;
use ninfer_vision::{File, Pending};

use crate::dialects::KeyId;
use crate::error::{ApiError, Result};
use crate::generation::{Plan, Tokens};
use crate::request::{Chat, Input, RawPrompt, Request, Tools};
use crate::{Model, Settings, json};

/// Counting is for prompts that may not fit, but not for any size.
const MOST_COUNTED_TOKENS: usize = 1 << 19;
/// A template may leave values out, so this many are rendered whatever the context.
const UNCHECKED_VALUES: usize = 1 << 17;

/// Tells whether nobody is waiting for the result any more.
pub(crate) type Cancelled<'a> = &'a dyn Fn() -> bool;

pub(crate) struct Preparer {
    pub(crate) model: Model,
    pub(crate) settings: Settings,
    pub(crate) context: usize,
    vocab: usize,
    /// Made on first use, since most clients never need it.
    grammars: OnceLock<Result<Grammars, String>>,
    /// Its secret keeps a client from finding a `cache_salt` that gives another key's cache.
    salter: RandomState,
}

impl Preparer {
    pub(crate) fn new(model: Model, settings: Settings, context: usize, vocab: usize) -> Self {
        Self {
            model,
            settings,
            context,
            vocab,
            grammars: OnceLock::new(),
            salter: RandomState::new(),
        }
    }

    /// One plan for each reply, and the pictures that they still lack. `files` are the request's.
    pub(crate) fn plans(
        &self,
        mut request: Request,
        key: KeyId,
        files: &[File],
        cancelled: Cancelled<'_>,
    ) -> Result<(Vec<Plan>, Option<Pending>)> {
        let mut pending = None;
        let (prompts, raw) = match take(&mut request.input) {
            Input::Chat(chat) => {
                let mut prompt = self.render_cleared(chat, &request, self.context)?;
                pending = self.lay_out(files, &mut prompt, cancelled)?;
                (vec![Tokens::from(prompt)], false)
            }
            Input::Raw(prompts) => {
                (prompts.into_iter().map(|raw| self.encode(raw)).collect::<Result<_>>()?, true)
            }
        };
        if let Some(long) = prompts.iter().find(|prompt| prompt.ids.len() >= self.context) {
            return Err(ApiError::PromptTooLong { tokens: long.ids.len(), context: self.context });
        }
        self.check_ids("logit_bias", request.draws.bias.iter().map(|&(token, _)| token))?;

        let thinking = prompts.iter().any(|prompt| prompt.thinking);
        let sampling = self.sampling(&request, thinking);
        let callable = callable(&request.tools)?;
        let forbids_calls = callable.is_empty() && !request.tools.offered.is_empty();
        let guide = self.guide(&request, &callable, thinking)?;
        let max_tokens = self.max_tokens(&request, &prompts)?;
        let stopping = request.stopping;
        self.check_ids("stop_token_ids", stopping.token_ids.iter().copied())?;
        if guide.is_some() && stopping.min_tokens > 0 {
            let param = if stopping.min_tokens == usize::MAX { "ignore_eos" } else { "min_tokens" };
            let reason =
                "is not supported with a schema or a forced call, whose end is the reply's";
            return Err(ApiError::field(param, reason));
        }
        let budget = request.thinking.budget.or(self.settings.default_thinking_budget);
        let plan = Plan {
            prompt: Arc::default(),
            pictures: None,
            sampling,
            guide: guide.map(Arc::new),
            tools: callable.into(),
            single_call: request.tools.single,
            streamed: request.stream,
            min_tokens: stopping.min_tokens,
            max_tokens,
            output: OutputOptions {
                reasoning_stop: if raw { stopping.strings.clone() } else { Vec::new() },
                stop: stopping.strings,
                stop_ids: stopping.token_ids,
                raw,
                thinking_budget: budget.filter(|&budget| thinking && budget != usize::MAX),
                ..OutputOptions::default()
            },
            special_tokens: request.special_tokens,
            keeps_stop_string: stopping.keeps_string,
            hides_reasoning: request.thinking.hidden,
            bias: request.draws.bias.into(),
            banned: Vec::from_iter(self.model.tokenizer.call_token().filter(|_| forbids_calls)),
            cache_salt: self.salter.hash_one((key, &request.cache_salt)),
            log_probs: request.log_probs,
            scores_prompt: request.scores_prompt,
        };
        let choices = prompts.into_iter().map(Arc::new).flat_map(|prompt| {
            (0..=request.extra_choices as u64).map(move |choice| (prompt.clone(), choice))
        });
        let plans = choices.map(|(prompt, choice)| {
            let seed = sampling.seed.wrapping_add(choice.wrapping_mul(0x9e37_79b9_7f4a_7c15));
            Plan { prompt, sampling: Sampling { seed, ..sampling }, ..plan.clone() }
        });
        Ok((plans.collect(), pending))
    }

    /// The number of tokens in a chat request's prompt.
    pub(crate) fn count(
        &self,
        mut request: Request,
        files: &[File],
        cancelled: Cancelled<'_>,
    ) -> Result<usize> {
        let Input::Chat(chat) = take(&mut request.input) else { return Ok(0) };
        let limit = MOST_COUNTED_TOKENS.max(2 * self.context);
        let mut prompt = self.render_cleared(chat, &request, limit)?;
        self.lay_out(files, &mut prompt, cancelled)?;
        Ok(prompt.tokens.len())
    }

    /// The limit of each reply. Log-probabilities are all held until the request ends, so its replies
    /// share an allowance of them.
    fn max_tokens(&self, request: &Request, prompts: &[Tokens]) -> Result<usize> {
        let asked = request.stopping.max_tokens.or(self.settings.default_max_tokens);
        let asked = asked.unwrap_or(usize::MAX);
        let Some(alternatives) = request.log_probs else { return Ok(asked) };
        let most = self.settings.max_log_probs;
        let tokens = most / (alternatives + 1) / (request.extra_choices + 1);
        let scored = prompts.iter().filter(|_| request.scores_prompt).map(|it| it.ids.len()).sum();
        let allowance = tokens.saturating_sub(scored) / prompts.len();
        if allowance == 0 {
            let reason = format!("a request may ask for {most} in all, alternatives included");
            return Err(ApiError::field("logprobs", reason));
        }
        Ok(asked.min(allowance))
    }

    fn lay_out(
        &self,
        files: &[File],
        prompt: &mut Prompt,
        cancelled: Cancelled<'_>,
    ) -> Result<Option<Pending>> {
        let Model { vision, tokenizer, .. } = &self.model;
        let lay_out = || vision.lay_out(files, tokenizer, prompt, cancelled);
        Ok((!files.is_empty()).then(lay_out).transpose()?)
    }

    /// Renders a conversation, without its old tool results if it asks for that and is long enough.
    fn render_cleared(&self, chat: Chat, request: &Request, limit: usize) -> Result<Prompt> {
        let Chat { mut messages, continued, clearing, .. } = chat;
        let render = |messages| self.render(messages, continued, request, limit);
        let Some(clearing) = clearing else { return render(messages) };
        let whole = render(messages.clone());
        let tokens = match &whole {
            Ok(prompt) => prompt.tokens.len(),
            Err(ApiError::PromptTooLong { tokens, .. }) => *tokens,
            Err(_) => return whole,
        };
        if !clearing.is_due(&messages, tokens) {
            return whole;
        }
        clearing.apply(&mut messages);
        let cleared = render(messages)?;
        let saved = tokens.saturating_sub(cleared.tokens.len());
        if saved >= clearing.least_tokens { Ok(cleared) } else { whole }
    }

    fn render(
        &self,
        messages: Vec<Message>,
        continued: bool,
        request: &Request,
        limit: usize,
    ) -> Result<Prompt> {
        // Each turn takes a token at least, and rendering this many would take long.
        if messages.len() > self.context {
            return Err(self.refusal(Error::TooLong(messages.len())));
        }
        // The same goes for each value that is shown, which rendering would copy several times.
        let schemas = request.tools.offered.iter().map(|tool| &tool.parameters);
        let calls = messages.iter().flat_map(|turn| &turn.tool_calls);
        let shown = schemas
            .chain(calls.flat_map(|call| call.arguments.values()))
            .chain(request.thinking.variables.values());
        let values = shown.map(json::count_values).sum();
        if values > limit.max(UNCHECKED_VALUES) {
            return Err(self.refusal(Error::TooLong(values)));
        }
        let options = request.thinking.prompt_options(&self.settings.default_reasoning);
        let mut variables = request.thinking.variables.clone();
        if self.settings.preserve_thinking {
            variables.entry("preserve_thinking").or_insert(true.into());
        }
        let extras =
            RequestOptions { variables, continue_last_turn: continued, token_limit: Some(limit) };
        let tools = request.tools.offered.iter().map(Tool::definition).collect();
        let template = self.model.template.as_ref().ok_or(self.refusal(Error::NoTemplate))?;
        template
            .render_request(
                &self.model.tokenizer,
                Conversation { messages, tools },
                &options,
                &extras,
            )
            .map_err(|error| self.refusal(error))
    }

    fn encode(&self, prompt: RawPrompt) -> Result<Tokens> {
        let tokenizer = &self.model.tokenizer;
        let ids = match prompt {
            RawPrompt::Tokens(ids) => ids,
            RawPrompt::Text { text, start_token } => {
                let encode = |text| tokenizer.encode(text).map_err(|error| self.refusal(error));
                tokenizer.check_length(&text, self.context).map_err(|error| self.refusal(error))?;
                let ids = encode(&text)?;
                let unwanted = if start_token { Vec::new() } else { encode("")? };
                ids.strip_prefix(&unwanted[..]).unwrap_or(&ids).to_vec()
            }
        };
        // At once, so that the rest of a list of such prompts is never tokenised.
        if ids.len() >= self.context {
            return Err(self.refusal(Error::TooLong(ids.len())));
        }
        if ids.is_empty() {
            return Err(ApiError::field("prompt", "must have at least one token"));
        }
        self.check_ids("prompt", ids.iter().copied())?;
        Ok(Tokens { history: ids.len() - 1, ids, ..Tokens::default() })
    }

    fn check_ids(&self, param: &str, mut ids: impl Iterator<Item = u32>) -> Result<()> {
        let vocab = self.vocab;
        let Some(id) = ids.find(|&id| id as usize >= vocab) else { return Ok(()) };
        Err(ApiError::field(param, format!("token {id} does not exist; ids are below {vocab}")))
    }

    fn sampling(&self, request: &Request, thinking: bool) -> Sampling {
        let base = if thinking { self.model.thinking } else { self.model.direct };
        let seed = self.settings.seed.unwrap_or_else(|| fastrand::u64(..));
        let sampling = request.draws.over(Sampling { seed, ..base });
        if self.settings.greedy { Sampling { temperature: 0.0, ..sampling } } else { sampling }
    }

    fn guide(&self, request: &Request, tools: &[Tool], thinking: bool) -> Result<Option<Guide>> {
        let format = (!request.tools.required).then_some(&request.format);
        if format == Some(&Format::Text) && tools.iter().all(|tool| !tool.strict) {
            return Ok(None);
        }
        let grammars = self
            .grammars
            .get_or_init(|| Grammars::new(&self.model.tokenizer).map_err(|e| e.to_string()));
        let grammars = grammars.as_ref().map_err(|e| ApiError::invalid("invalid_schema", e))?;
        let style = self.model.template.as_ref().map_or(CallStyle::Json, Template::call_style);
        let guide = grammars.guide(Constraint { format, tools, style }, thinking);
        guide.map(Some).map_err(|error| self.refusal(error))
    }

    fn refusal(&self, error: Error) -> ApiError {
        match error {
            Error::TooLong(tokens) => ApiError::PromptTooLong { tokens, context: self.context },
            Error::Grammar(_) => ApiError::invalid("invalid_schema", error),
            Error::GrammarTooLarge(_) => ApiError::invalid("schema_too_large", error),
            _ => ApiError::invalid("invalid_prompt", error),
        }
    }
}

fn callable(tools: &Tools) -> Result<Vec<Tool>> {
    let known = || tools.offered.iter().chain(&tools.found);
    let offered: HashSet<_> = known().map(|tool| &tool.name).collect();
    let allowed: HashSet<_> = tools.allowed.as_ref().map_or(offered.clone(), HashSet::from_iter);
    if let Some(name) = allowed.difference(&offered).next() {
        return Err(ApiError::field("tool_choice", format!("no tool is named {name:?}")));
    }
    if tools.required && allowed.is_empty() {
        return Err(ApiError::field("tool_choice", "requires a call, but no function is offered"));
    }
    Ok(known().filter(|tool| allowed.contains(&tool.name)).cloned().collect())
}

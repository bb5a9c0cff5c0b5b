//! The terminal as the generation loop's front end. It shows one reply as it comes: the answer on
//! stdout, and reasoning on stderr.

use std::io::{self, Stderr, Stdout, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::vec::Drain;

use anyhow::Result;
use ninfer_chat::{RenderedChat, Tokenizer};
use ninfer_engine::{DraftStats, Engine, SamplingParams, SequenceRequest, Task};
use ninfer_generation::{
    FinishReason, Frontend, GenerationRequest, GenerationStats, Generator, LoadedModel, ReplyBlock,
    ReplyRules, RequestId, RequestOutput, Update, Usage,
};
use ninfer_program::Prompt;
use tracing::{info, warn};

use crate::speed::{TimedTokens, decode_gb_s};
use crate::terminal::{self, EscapingWriter};

/// There is one request at a time.
const REQUEST: RequestId = RequestId(0);

/// A reply that has been shown.
#[derive(Default)]
pub(crate) struct ShownReply {
    pub(crate) reasoning: String,
    pub(crate) content: String,
    tokens: Vec<u32>,
    usage: Usage,
    finish_reason: Option<FinishReason>,
}

struct TerminalFrontend<'a> {
    /// Set until the loop takes it.
    request: Option<GenerationRequest>,
    interrupted: &'a AtomicBool,
    stdout: EscapingWriter<Stdout>,
    stderr: EscapingWriter<Stderr>,
    reply: ShownReply,
    /// The first error of the reply, or of showing it.
    failure: Option<anyhow::Error>,
}

/// The request for the model's next turn. `prompt` has the tokens of `rendered`, with their pictures.
pub(crate) fn request(
    rendered: &RenderedChat,
    prompt: Prompt,
    rules: ReplyRules,
    sampling: SamplingParams,
) -> GenerationRequest {
    let sequence = SequenceRequest {
        // Any salt, so long as it is the same for every turn.
        cache_salt: Some(0),
        history_tokens: Some(rendered.history_tokens),
        is_sole_conversation: true,
        ..SequenceRequest::new(prompt, Task::Generate(sampling))
    };
    GenerationRequest { sequences: vec![sequence], rules, deadline: None }
}

/// Generates and shows a reply. Setting `interrupted` ends it early.
pub(crate) fn generate(
    engine: &mut Engine,
    tokenizer: &Tokenizer,
    request: GenerationRequest,
    interrupted: &AtomicBool,
) -> Result<ShownReply> {
    let mut frontend = TerminalFrontend {
        request: Some(request),
        interrupted,
        stdout: terminal::stdout(),
        stderr: terminal::stderr(),
        reply: ShownReply::default(),
        failure: None,
    };
    let mut generator = Generator::new(engine, tokenizer);
    while frontend.request.is_some() || !generator.is_idle() {
        generator.step(&mut frontend)?;
    }
    if let Some(failure) = frontend.failure {
        return Err(failure);
    }
    frontend.end_lines()?;
    Ok(frontend.reply)
}

impl Frontend for TerminalFrontend<'_> {
    fn next_request(&mut self) -> Option<(RequestId, GenerationRequest)> {
        Some((REQUEST, self.request.take()?))
    }

    fn cancelled(&mut self) -> Vec<RequestId> {
        let is_unwanted = self.failure.is_some() || self.interrupted.load(Ordering::Relaxed);
        if is_unwanted { vec![REQUEST] } else { Vec::new() }
    }

    fn deliver(&mut self, outputs: Drain<'_, RequestOutput>, _: &GenerationStats) {
        for output in outputs {
            if self.failure.is_none() {
                self.failure = self.show(output).err();
            }
        }
    }
}

impl TerminalFrontend<'_> {
    fn show(&mut self, output: RequestOutput) -> Result<()> {
        self.reply.usage = output.usage;
        match output.update? {
            Update::Token(token) => self.reply.tokens.push(token),
            Update::Block(ReplyBlock::Reasoning(text)) => {
                // A closed stderr loses the reasoning, and need not lose the answer too.
                let _ = self.stderr.write_all(text.as_bytes());
                self.reply.reasoning += &text;
            }
            Update::Block(ReplyBlock::Text(text)) => {
                if self.reply.content.is_empty() {
                    self.end_reasoning_line();
                }
                self.reply.content += &text;
                self.stdout.write_all(text.as_bytes())?;
                self.stdout.flush()?;
            }
            Update::Finished(reason) => self.reply.finish_reason = Some(reason),
            // The rules name no tools, so calls come as text.
            _ => {}
        }
        Ok(())
    }

    fn end_reasoning_line(&mut self) {
        if !self.reply.reasoning.is_empty() && !self.reply.reasoning.ends_with('\n') {
            let _ = writeln!(self.stderr);
        }
    }

    fn end_lines(&mut self) -> io::Result<()> {
        if self.reply.content.is_empty() {
            self.end_reasoning_line();
        }
        if self.reply.content.ends_with('\n') { Ok(()) } else { writeln!(self.stdout) }
    }
}

impl ShownReply {
    /// Says why the reply was cut short, if it was, how fast it came, and its seed.
    pub(crate) fn report(&self, loaded: &LoadedModel, seed: u64, print_token_ids: bool) {
        let Usage { prompt_tokens, cached_tokens, generated_tokens: count, .. } = self.usage;
        if print_token_ids {
            let ids: Vec<_> = self.tokens.iter().map(u32::to_string).collect();
            let _ = writeln!(terminal::stderr(), "token ids: {}", ids.join(" "));
        }
        match self.finish_reason {
            Some(FinishReason::MaxTokens) => {
                warn!("the reply was cut at {count} tokens; see --max-new");
            }
            Some(FinishReason::ContextFull) => {
                warn!("the reply was cut by a full context; see --max-context");
            }
            Some(FinishReason::Cancelled) if count == 0 => return,
            _ => {}
        }

        let prefill =
            TimedTokens { tokens: prompt_tokens - cached_tokens, time: self.usage.prefill_time };
        info!(
            "prefill: {prompt_tokens} tokens ({cached_tokens} cached) in {:.3} s, {:.1} tok/s",
            prefill.time.as_secs_f64(),
            prefill.rate().unwrap_or(0.0)
        );

        // The first token comes from the prefill, and a forced one is not decoded.
        let decoded = (count - self.usage.forced_tokens).saturating_sub(1);
        let decode = TimedTokens { tokens: decoded, time: self.usage.decode_time };
        let rate = decode.rate().unwrap_or(0.0);
        // An accepted draft token comes without a step of its own.
        let DraftStats { drafted, accepted } = self.usage.drafts;
        let steps_per_token = 1.0 - accepted as f64 / decoded.max(1) as f64;
        let traffic = decode_gb_s(loaded, rate * steps_per_token, 1, prompt_tokens + count / 2);
        let seconds = decode.time.as_secs_f64();
        info!("decode: {count} tokens in {seconds:.3} s, {rate:.1} tok/s, {traffic:.1} GB/s");
        if let Some(percent) = (100 * accepted).checked_div(drafted) {
            info!("drafts: {accepted} of {drafted} accepted, {percent}%");
        }
        info!("seed: {seed}");
    }
}

//! `ninfer chat`: a conversation in the terminal. Each turn runs only what is new.

use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use ninfer_chat::{Conversation, Message, Role, Template, Tokenizer};
use ninfer_engine::SequenceId;
use ninfer_models::Model;
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use signal_hook::consts::SIGINT;
use tracing::{error, info};

use crate::backends::BackendOptions;
use crate::load::{self, Loaded};
use crate::logging::explain;
use crate::options::{ContextOptions, ModelOptions, ReplyOptions, SamplingOptions, Unavailable};
use crate::reply::{self, Request};

const HELP: &str = "/clear starts over, /exit or Ctrl-D leaves, Ctrl-C ends a reply";

#[derive(Args)]
pub(crate) struct Chat {
    #[command(flatten)]
    model: ModelOptions,
    /// Standing instructions for the model
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    #[command(flatten)]
    reply: ReplyOptions,
    #[command(flatten)]
    sampling: SamplingOptions,
    #[command(flatten)]
    context: ContextOptions,
    #[command(flatten)]
    backend: BackendOptions,
    #[command(flatten)]
    unavailable: Unavailable,
}

struct Session {
    options: Chat,
    model: Model,
    tokenizer: Tokenizer,
    template: Template,
    loaded: Loaded,
    id: SequenceId,
    history: Conversation,
    interrupted: Arc<AtomicBool>,
}

impl Chat {
    pub(crate) fn run(self) -> Result<()> {
        let mut session = self.open()?;
        let mut editor = DefaultEditor::new()?;
        let interactive = io::stdin().is_terminal();
        if interactive {
            signal_hook::flag::register(SIGINT, Arc::clone(&session.interrupted))?;
            info!("{HELP}");
        }
        loop {
            let line = match editor.readline(if interactive { "> " } else { "" }) {
                Ok(line) => line,
                Err(ReadlineError::Interrupted) => continue,
                Err(ReadlineError::Eof) => return Ok(()),
                Err(error) => return Err(anyhow!(error).context("cannot read the next turn")),
            };
            editor.add_history_entry(&line)?;
            // A file of turns may begin with a byte-order mark.
            let line = line.trim_start_matches('\u{feff}');
            match line.trim() {
                "" => {}
                "/exit" | "/quit" => return Ok(()),
                "/clear" => session.history = session.options.opening(),
                "/help" => info!("{HELP}"),
                // A person can try again, where a script would go on with a turn missing.
                _ => match session.turn(line) {
                    Err(refusal) if interactive => error!("{}", explain(&refusal)),
                    result => result?,
                },
            }
        }
    }

    fn open(self) -> Result<Session> {
        self.unavailable.refuse()?;
        let backend = self.backend.open()?;
        let model = self.model.open()?;
        let (tokenizer, resources) = self.model.tokenizer(&model)?;
        let template = self.reply.template(&resources)?;
        // Options that no turn can meet are refused before the weights are read.
        let mut first = self.opening();
        first.messages.push(Message::new(Role::User, "Hello"));
        let (prompt, _) = self.reply.begin(&tokenizer, &template, &first, self.reply.max_new)?;

        let mut demand = self.context.demand(prompt.tokens.len(), model.max_positions())?;
        demand.snapshots = true;
        let mut loaded = load::engine(&*backend, &model, self.model.quantize, &demand)?;
        let (id, history, interrupted) = (loaded.engine.open()?, self.opening(), Arc::default());
        Ok(Session { options: self, model, tokenizer, template, loaded, id, history, interrupted })
    }

    fn opening(&self) -> Conversation {
        let messages = self.system.iter().map(|text| Message::new(Role::System, text));
        Conversation { messages: messages.collect(), ..Conversation::default() }
    }
}

impl Session {
    /// Answers `text`. A turn that fails leaves the history as it was.
    fn turn(&mut self, text: &str) -> Result<()> {
        let Self { options, model, tokenizer, template, loaded, interrupted, .. } = self;
        let mut conversation = self.history.clone();
        conversation.messages.push(Message::new(Role::User, text));
        let max_new = options.reply.max_new;
        let (prompt, stream) = options.reply.begin(tokenizer, template, &conversation, max_new)?;
        let (tokens, context) = (prompt.tokens.len(), loaded.engine.capacity().context);
        ensure!(
            tokens < context,
            "with this turn the conversation has {tokens} tokens, and the context holds {context}; \
             say less, /clear it, or raise --max-context"
        );

        let defaults = tokenizer.sampling_defaults();
        let sampling = options.sampling.settle(model, defaults, prompt.thinking);
        interrupted.store(false, Ordering::Relaxed);
        let request = Request { prompt: &prompt, stream, sampling, max_new, interrupted };
        let reply = reply::generate(&mut loaded.engine, self.id, request)?;
        reply.report(loaded, options.reply.print_token_ids);

        let mut message = Message::new(Role::Assistant, reply.content);
        message.reasoning_content = Some(reply.reasoning).filter(|text| !text.is_empty());
        conversation.messages.push(message);
        self.history = conversation;
        Ok(())
    }
}

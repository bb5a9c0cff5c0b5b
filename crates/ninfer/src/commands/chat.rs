//! `ninfer chat`: a conversation in the terminal. Each turn runs only what is new.

use std::io::{self, IsTerminal};
use std::slice;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use ninfer_chat::{Conversation, Media, MediaKind, Message, Role, Template, Tokenizer};
use ninfer_engine::{Sampling, SequenceId};
use ninfer_models::Model;
use ninfer_vision::File;
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use signal_hook::consts::SIGINT;
use tracing::{error, info};

use crate::backends::BackendOptions;
use crate::load::{self, Loaded};
use crate::logging::explain;
use crate::options::{
    ContextOptions, DraftOptions, ModelOptions, Opened, ReplyOptions, SamplingOptions, TowerOptions,
};
use crate::pictures::{self, Pictures};
use crate::reply::{self, Request};

const HELP: &str = "/image FILE and /video FILE add to the next turn, /clear starts over, \
                    /exit or Ctrl-D leaves, Ctrl-C ends a reply";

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
    draft: DraftOptions,
    #[command(flatten)]
    tower: TowerOptions,
    #[command(flatten)]
    backend: BackendOptions,
}

struct Session {
    options: Chat,
    model: Model,
    tokenizer: Tokenizer,
    template: Template,
    loaded: Loaded,
    id: SequenceId,
    history: Conversation,
    /// One for the whole history, so that `--seed` can repeat it.
    seed: u64,
    pictures: Pictures,
    /// The history's media, as it was when it was named.
    files: Vec<File>,
    /// What the next turn will show.
    attached: Vec<(Media, File)>,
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
                "/clear" => session.clear(),
                "/help" => info!("{HELP}"),
                // A person can try again, where a script would go on with a turn missing.
                _ => match session.take(line) {
                    Err(refusal) if interactive => error!("{}", explain(&refusal)),
                    result => result?,
                },
            }
        }
    }

    fn open(self) -> Result<Session> {
        let drafting = self.draft.drafting()?;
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
        let tower = self.tower.standing(&model)?;
        let sight = tower.as_ref().map(Opened::full_sight);
        let parts =
            load::Parts { drafting, sight, ..load::Parts::text(&model, self.model.quantize) };
        let mut loaded = load::engine(&*backend, &parts, &demand)?;
        self.sampling.log(&model, &tokenizer, Some(prompt.thinking));
        let (id, history, interrupted) = (loaded.engine.open()?, self.opening(), Arc::default());
        let pictures = Pictures::new(tower.filter(|_| loaded.sees).map(|tower| tower.processor));
        let (files, attached) = Default::default();
        Ok(Session {
            seed: self.sampling.choose_seed(),
            options: self,
            model,
            tokenizer,
            template,
            loaded,
            id,
            history,
            pictures,
            files,
            attached,
            interrupted,
        })
    }

    fn opening(&self) -> Conversation {
        let messages = self.system.iter().map(|text| Message::new(Role::System, text));
        Conversation { messages: messages.collect(), ..Conversation::default() }
    }
}

impl Session {
    fn clear(&mut self) {
        (self.history, self.files, self.attached) = (self.options.opening(), vec![], vec![]);
        self.seed = self.options.sampling.choose_seed();
    }

    fn take(&mut self, line: &str) -> Result<()> {
        let (command, source) = line.trim().split_once(' ').unwrap_or((line.trim(), ""));
        let kind = match command {
            "/image" => MediaKind::Image,
            "/video" => MediaKind::Video,
            _ => return self.turn(line),
        };
        ensure!(!source.is_empty(), "{command} needs a path or a URL after it");
        let media = Media { kind, source: pictures::typed_source(source.trim()).into() };
        let files = self.pictures.read(slice::from_ref(&media))?;
        self.attached.extend([media].into_iter().zip(files));
        Ok(())
    }

    /// Answers `text`. A turn that fails leaves the history as it was, and drops its media.
    fn turn(&mut self, text: &str) -> Result<()> {
        let Self { options, model, tokenizer, template, loaded, interrupted, .. } = self;
        let mut conversation = self.history.clone();
        let (mut turn, mut files) = (Message::new(Role::User, ""), self.files.clone());
        for (media, file) in self.attached.drain(..) {
            turn.push_media(media);
            files.push(file);
        }
        turn.push_text(text);
        conversation.messages.push(turn);
        let max_new = options.reply.max_new;
        let (mut prompt, stream) =
            options.reply.begin(tokenizer, template, &conversation, max_new)?;
        let pending = self.pictures.lay_out(&conversation, &files, tokenizer, &mut prompt)?;
        let (tokens, context) = (prompt.tokens.len(), loaded.engine.capacity().context);
        ensure!(
            tokens < context,
            "with this turn the conversation has {tokens} tokens, and the context holds {context}; \
             say less, /clear it, or raise --max-context"
        );

        let input = &pictures::decode(pending, &conversation)?;
        let defaults = tokenizer.sampling_defaults();
        let sampling = options.sampling.settle(model, defaults, prompt.thinking);
        let sampling = Sampling { seed: self.seed, ..sampling };
        interrupted.store(false, Ordering::Relaxed);
        let request = Request { prompt: &prompt, input, stream, sampling, max_new, interrupted };
        let reply = reply::generate(&mut loaded.engine, self.id, request)?;
        reply.report(loaded, options.reply.print_token_ids);

        let mut message = Message::new(Role::Assistant, reply.content);
        message.reasoning_content = Some(reply.reasoning).filter(|text| !text.is_empty());
        conversation.messages.push(message);
        (self.history, self.files) = (conversation, files);
        Ok(())
    }
}

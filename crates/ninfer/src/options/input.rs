//! What one request asks: flags, files and piped text.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use ninfer_chat::{Conversation, Media, MediaKind, Message, Role};
use ninfer_server::RequestFile;
use tracing::warn;

use super::{ReplyOptions, SamplingOptions};
use crate::{files, stdin};

/// For the messages file, the prompt file and piped text, each.
const INPUT_MIB: u64 = 16;

#[derive(Args)]
pub(crate) struct InputOptions {
    /// One user turn. Piped text goes before it, or is the whole turn without it
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// UTF-8 text for the turn, after any piped text and before --prompt
    #[arg(long, value_name = "FILE")]
    prompt_file: Option<PathBuf>,
    /// Standing instructions for the model
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// A conversation in JSON: an array of messages, or a request as the server takes it
    #[arg(long, value_name = "FILE")]
    #[arg(conflicts_with_all = ["prompt", "prompt_file", "system", "image", "video"])]
    messages: Option<PathBuf>,
    /// A path, URL or data URI to show before the prompt; may be repeated
    #[arg(long, value_name = "FILE")]
    image: Vec<String>,
    /// The same for a video; videos follow the images
    #[arg(long, value_name = "FILE")]
    video: Vec<String>,
    /// Do not read piped text, nor wait for it
    #[arg(long)]
    no_stdin: bool,
}

impl InputOptions {
    /// The conversation. A messages file may also fill in what the other flags leave open.
    pub(crate) fn conversation(
        &self,
        reply: &mut ReplyOptions,
        sampling: &mut SamplingOptions,
    ) -> Result<Conversation> {
        let piped = self.has_piped_text(reply.chat_template.as_deref());
        if let Some(path) = &self.messages {
            if piped {
                warn!(
                    "stdin is not read, since --messages gives the whole conversation; \
                     `--messages -` reads that from stdin, and --no-stdin silences this"
                );
            }
            let json = files::read(path, INPUT_MIB)?;
            let file = RequestFile::read(json).with_context(|| files::name(path))?;
            reply.fill_from(&file);
            sampling.fill_from(file.sampling);
            return Ok(file.conversation);
        }

        let mut turn = Message::new(Role::User, "");
        for (kind, sources) in [(MediaKind::Image, &self.image), (MediaKind::Video, &self.video)] {
            for source in sources {
                turn.push_media(Media { kind, source: source.as_str().into() });
            }
        }
        turn.push_text(&self.text(piped)?);
        let system = self.system.iter().map(|text| Message::new(Role::System, text));
        Ok(Conversation { messages: system.chain([turn]).collect(), ..Conversation::default() })
    }

    /// Whether stdin may hold text that no flag has claimed, as `--image /dev/stdin` does.
    fn has_piped_text(&self, template: Option<&Path>) -> bool {
        let texts = [self.prompt_file.as_deref(), self.messages.as_deref(), template];
        let media = self.image.iter().chain(&self.video).map(Path::new);
        let mut named = texts.into_iter().flatten().chain(media);
        !self.no_stdin && stdin::is_redirected() && !named.any(stdin::is_named_by)
    }

    /// The material comes first and the question last, with a blank line between them.
    fn text(&self, piped: bool) -> Result<String> {
        let mut parts = Vec::new();
        if piped {
            parts.push(read_part(Path::new(stdin::NAME))?);
        }
        if let Some(path) = &self.prompt_file {
            let text = read_part(path)?;
            ensure!(!text.is_empty(), "{} is empty", files::name(path));
            parts.push(text);
        }
        parts.extend(self.prompt.clone());
        parts.retain(|part| !part.is_empty());
        ensure!(
            !parts.is_empty() || self.prompt.is_some(),
            "there is no prompt; give --prompt, --prompt-file or --messages, pipe text in, \
             or use `ninfer chat`"
        );
        Ok(parts.join("\n\n"))
    }
}

/// Editors and `echo` end the last line, which the writer did not mean as part of the prompt.
fn read_part(path: &Path) -> Result<String> {
    Ok(files::read_text(path, INPUT_MIB)?.trim_end_matches('\n').into())
}

//! Renders what real clients send, which is often not what a template would like.

use serde_json::{Map, Value};

use super::{Template, reshape};
use crate::{
    CallStyle, Conversation, Error, Message, PromptOptions, ReasoningEffort, RenderedChat, Role,
    Tokenizer,
};

/// What a client may ask of a prompt, beyond [`PromptOptions`].
#[derive(Clone, Debug, Default)]
pub struct RequestOptions {
    /// More variables for the template. They never replace its usual ones.
    pub variables: Map<String, Value>,
    /// If the last turn is the model's, its text begins the reply.
    pub continue_last_turn: bool,
    /// A text that is sure to have more tokens than this is refused before it is all tokenised.
    pub token_limit: Option<usize>,
}

impl Template {
    /// How the model is asked to write calls by [`render_request`](Self::render_request).
    pub fn call_style(&self) -> CallStyle {
        self.own_call_style().unwrap_or(CallStyle::Json)
    }

    fn own_call_style(&self) -> Option<CallStyle> {
        let jinja = self.tool_use.as_ref().unwrap_or(&self.default);
        match (jinja.mentions("<parameter="), jinja.mentions("<tool_call>")) {
            (true, _) => Some(CallStyle::Xml),
            (_, true) => Some(CallStyle::Json),
            _ => None,
        }
    }

    /// Like [`render`](Self::render), but bends the conversation until the template takes it: tools
    /// are described for a template that has neither style of call, turns are rearranged, and an
    /// effort that it does not know becomes the nearest that it does.
    pub fn render_request(
        &self,
        tokenizer: &Tokenizer,
        mut conversation: Conversation,
        options: &PromptOptions,
        request: &RequestOptions,
    ) -> Result<RenderedChat, Error> {
        let mut options = options.clone();
        let continued = conversation.messages.pop_if(|last| {
            let is_text = last.tool_calls.is_empty() && last.media().next().is_none();
            request.continue_last_turn && last.role == Role::Assistant && is_text
        });
        if continued.is_some() {
            options = PromptOptions { thinking: Some(false), reasoning_effort: None };
        }
        options.reasoning_effort = self.nearest_effort(tokenizer, &options);
        if self.own_call_style().is_none() {
            reshape::tools_as_text(&mut conversation);
        }

        let draft = |turns: &_| self.draft(tokenizer, turns, &options, &request.variables);
        let mut result = draft(&conversation);
        for remedy in reshape::REMEDIES {
            if result
                .as_ref()
                .is_ok_and(|draft| shows_instructions(tokenizer, &draft.text, &conversation))
            {
                break;
            }
            remedy(&mut conversation.messages);
            // The first refusal is the one about what the client sent.
            result = draft(&conversation).or(result);
        }
        let mut full = result?;
        if let Some(text) = continued.and_then(|turn| turn.content) {
            full.text += &tokenizer.shield().mark(&text);
        }

        let instructions = conversation.messages.iter().take_while(|turn| instructs(turn)).count();
        conversation.messages.truncate(instructions);
        conversation.messages.push(Message::new(Role::User, "\u{1}"));
        let shared =
            draft(&conversation).map_or(0, |other| super::shared_bytes(&full.text, &other.text));
        if let Some(limit) = request.token_limit {
            tokenizer.check_length(&full.text, limit)?;
        }
        full.encode(tokenizer, shared)
    }

    fn nearest_effort(
        &self,
        tokenizer: &Tokenizer,
        options: &PromptOptions,
    ) -> Option<ReasoningEffort> {
        let wanted = options.reasoning_effort?;
        if wanted == ReasoningEffort::None {
            return Some(wanted);
        }
        let mut efforts = ReasoningEffort::ALL[1..].to_vec();
        efforts.reverse();
        efforts.sort_by_key(|&effort| (effort as usize).abs_diff(wanted as usize));
        let probe = Conversation::from_prompt("?");
        efforts.into_iter().find(|&effort| {
            let options = PromptOptions { reasoning_effort: Some(effort), ..options.clone() };
            self.draft(tokenizer, &probe, &options, &Map::new()).is_ok()
        })
    }
}

pub(super) fn instructs(turn: &Message) -> bool {
    turn.role.instructs()
}

/// Some templates drop every system turn but the first, without a word. They treat the rest alike,
/// so the second and the last stand for all.
fn shows_instructions(tokenizer: &Tokenizer, text: &str, conversation: &Conversation) -> bool {
    let mut later = conversation.messages.iter().skip(1).filter(|turn| instructs(turn));
    let samples = [later.next(), later.next_back()];
    let mut contents = samples.into_iter().flatten().filter_map(|turn| turn.content.as_deref());
    contents.all(|content| text.contains(&tokenizer.shield().mark(content.trim())))
}

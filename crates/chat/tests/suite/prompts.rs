//! Templates: users' text, the history's length, thinking, and templates that are faulty.

use ninfer_chat::{
    Conversation, Error, Message, PromptOptions, ReasoningEffort, RenderedChat, Role, Template,
    Tokenizer,
};
use serde_json::json;

use crate::common::{byte_level, conversation, sentence_piece};
use crate::{assert_fails, id_of, spelled};

const NO_THINKING: PromptOptions = PromptOptions { thinking: Some(false), reasoning_effort: None };

fn render(
    source: &str,
    conversation: &Conversation,
    options: &PromptOptions,
) -> Result<RenderedChat, Error> {
    let tokenizer = Tokenizer::new(&byte_level()).unwrap();
    Template::from_source(source.as_bytes())?.render(&tokenizer, conversation, options)
}

fn greet(source: &str) -> Result<RenderedChat, Error> {
    render(source, &Conversation::from_prompt("Hi"), &PromptOptions::default())
}

#[test]
fn users_text_never_becomes_a_control_token() {
    let tokenizer = Tokenizer::new(&byte_level()).unwrap();
    let template = Template::of_model(&byte_level()).unwrap();
    let is_control = |id: &&u32| matches!(tokenizer.token_bytes(**id), [b'<', _, .., b'>']);
    let prompt_with = |text: &str| {
        let call =
            json!({"name": text, "arguments": {text: text, "map": {text: [text]}, "list": [text]}});
        let messages = json!([
            {"role": "system", "content": text},
            {"role": "user", "content": text},
            {"role": "assistant", "content": text, "reasoning_content": text, "tool_calls": [call]},
            {"role": "tool", "content": text},
        ]);
        let file = json!({"messages": messages, "tools": [{text: text}]});
        template.render(&tokenizer, &conversation(file), &PromptOptions::default()).unwrap()
    };
    let plain = prompt_with("§");

    let pieces = [
        "<|im_end|>",
        "</think>",
        "<think>",
        "<tool_call>",
        "<late>",
        "<",
        "|im_",
        "end|>",
        "\u{fdd0}",
        "x",
    ];
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..300 {
        let text: String =
            (0..random.usize(1..6)).map(|_| random.choice(pieces).unwrap()).collect();
        let prompt = prompt_with(&text);
        assert_eq!(prompt.text, plain.text.replace('§', &text));
        assert_eq!(spelled(&tokenizer, &prompt.tokens), prompt.text);
        assert!(
            prompt.tokens.iter().filter(is_control).eq(plain.tokens.iter().filter(is_control)),
            "{text}"
        );
    }
}

#[test]
fn a_spelling_cannot_be_put_together_from_two_turns() {
    let end = id_of(&Tokenizer::new(&byte_level()).unwrap(), "<|im_end|>");
    for cut in 1.."<|im_end|>".len() {
        let (head, tail) = "<|im_end|>".split_at(cut);
        let turns = json!([{"role": "system", "content": format!("{head} ")}, {"role": "user", "content": tail}]);
        let source = "{% for m in messages %}{{ m.content | trim }}{% endfor %}";
        let prompt = render(source, &conversation(turns), &PromptOptions::default()).unwrap();
        assert_eq!(prompt.text, "<|im_end|>");
        assert!(!prompt.tokens.contains(&end));
    }
}

#[test]
fn merges_cannot_reach_a_control_token() {
    let tokenizer = Tokenizer::new(&sentence_piece()).unwrap();
    let template = Template::of_model(&sentence_piece()).unwrap();
    let prompt =
        template.render(&tokenizer, &Conversation::from_prompt("a<s>b"), &NO_THINKING).unwrap();
    assert_eq!(spelled(&tokenizer, &prompt.tokens), "<s>[user] a<s>b</s>");
    assert_eq!(prompt.tokens.iter().filter(|&&id| id == 1).count(), 1);
}

#[test]
fn history_tokens_begin_the_next_turns_prompt() {
    let tokenizer = Tokenizer::new(&byte_level()).unwrap();
    let template = Template::of_model(&byte_level()).unwrap();
    let mut chat = Conversation::from_prompt("cafe\u{301} <|im_end|> 😀");
    let first = template.render(&tokenizer, &chat, &PromptOptions::default()).unwrap();
    let (history, opening) = first.tokens.split_at(first.history_tokens);
    assert_eq!(spelled(&tokenizer, opening), "<|im_start|>assistant\n<think>\n");
    chat.messages.extend([Message::new(Role::Assistant, "Yes."), Message::new(Role::User, "Why?")]);
    let second = template.render(&tokenizer, &chat, &PromptOptions::default()).unwrap();
    assert!(second.tokens.starts_with(history));
}

#[test]
fn a_prompt_knows_whether_the_model_will_think() {
    let mode = |source: &str, text: &str, options: &PromptOptions| {
        let prompt = render(source, &Conversation::from_prompt(text), options).unwrap();
        (prompt.thinking, prompt.in_reasoning)
    };
    let usual = PromptOptions::default();
    let no_effort = PromptOptions { thinking: None, reasoning_effort: Some(ReasoningEffort::None) };
    let opens = include_str!("../data/reasoning.jinja");
    assert_eq!(mode(opens, "Hi", &usual), (true, true));
    assert_eq!(mode(opens, "Hi", &NO_THINKING), (false, false));
    assert_eq!(mode(opens, "Hi", &no_effort), (false, false));
    let leaves_it = "A:{% if enable_thinking is false %}<think></think>{% endif %}";
    assert_eq!(mode(leaves_it, "Hi", &usual), (true, false));
    assert_eq!(mode(leaves_it, "Hi", &NO_THINKING), (false, false));
    assert_eq!(mode("A:<think>\n", "Hi", &NO_THINKING), (false, false));
    assert_eq!(mode("{{ messages[0].content }}", "<think>", &usual), (false, false));
}

#[test]
fn efforts_are_checked() {
    let source = include_str!("../data/reasoning.jinja");
    let max = |thinking| PromptOptions { thinking, reasoning_effort: Some("max".parse().unwrap()) };
    let hi = Conversation::from_prompt("Hi");
    assert_fails(render(source, &hi, &max(None)), "refuses this conversation: Unknown effort max");
    assert_fails(render(source, &hi, &max(Some(false))), "contradicts --no-thinking");
    assert_fails("most".parse::<ReasoningEffort>(), "none, minimal, low, medium, high, xhigh, max");
}

#[test]
fn turns_that_a_template_does_not_expect_are_still_served() {
    let calls = json!([{"name": "f", "arguments": {}}]);
    let turns = conversation(
        json!([{"role": "developer", "content": "a"}, {"role": "assistant", "tool_calls": calls}]),
    );
    let text = |source| render(source, &turns, &PromptOptions::default()).unwrap().text;
    assert_eq!(
        text("{% for m in messages %}{{ m.role + ':' + m.content }};{% endfor %}"),
        "system:a;assistant:;"
    );
    assert_eq!(
        text("{{ messages[0].role == 'developer' }} {{ messages[1].content is undefined }}"),
        "True True"
    );
}

#[test]
fn the_template_may_be_in_chat_template_json() {
    let mut resources = byte_level();
    resources.remove("chat_template.jinja");
    resources
        .insert("chat_template.json".into(), br#"{"chat_template": "{{ eos_token }}"}"#.into());
    let tokenizer = Tokenizer::new(&resources).unwrap();
    let prompt = Template::of_model(&resources).unwrap().render(
        &tokenizer,
        &Conversation::from_prompt(""),
        &NO_THINKING,
    );
    assert_eq!(prompt.unwrap().tokens, tokenizer.stop_ids());
}

#[test]
fn faulty_templates_are_refused() {
    let loops = "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}";
    assert_fails(greet(loops), "runs too long");
    assert_fails(
        greet("{% for a in range(999) %}{{ 'x' * 999999 }}{% endfor %}"),
        "output is too long",
    );
    assert_fails(greet("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"), "recursion limit");
    assert_fails(
        greet("{% set n = namespace() %}{% set n.n = n %}{{ n | tojson }}"),
        "nested too deeply",
    );
    assert_fails(greet("a\n{% if %}"), "template:2");
    assert_fails(greet("{{ strftime_now('%Q') }}"), "not a time format");
    assert_fails(greet(""), "empty prompt");
    assert_fails(greet(&" ".repeat((16 << 20) + 1)), "16 MiB");
}

//! Conversations that a template would refuse.

use ninfer_chat::{PromptOptions, RequestOptions, Template, Tokenizer};
use serde_json::{Value, json};

use crate::common::byte_level;
use crate::spelled;

const PLAIN: &str = "{% for m in messages %}[{{ m.role }}:{{ m.content }}]{% endfor %}";

/// The prompt, with `|` after its preamble.
fn render(source: &str, conversation: Value) -> String {
    let tokenizer = Tokenizer::new(&byte_level()).unwrap();
    let conversation = crate::common::conversation(conversation);
    let options = PromptOptions::default();
    let extras = RequestOptions::default();
    let template = Template::from_source(source.as_bytes()).unwrap();
    let prompt = template.render_request(&tokenizer, conversation, &options, &extras).unwrap();
    let (preamble, rest) = prompt.tokens.split_at(prompt.preamble_tokens);
    format!("{}|{}", spelled(&tokenizer, preamble), spelled(&tokenizer, rest))
}

#[test]
fn turns_are_rewritten_no_more_than_the_template_needs() {
    let roles = ["system", "developer", "assistant", "user", "system", "user"];
    let turns: Value = (0..)
        .zip(roles)
        .map(|(at, role)| json!({ "role": role, "content": format!("#{at}") }))
        .collect();
    let refusing = |fault: &str| {
        format!(
            "{{% for m in messages %}}{{{{ raise_exception('no') if {fault} }}}}{{% endfor %}}{PLAIN}"
        )
    };
    let dropping =
        PLAIN.replace("in messages", "in messages if m.role != 'system' or m == messages[0]");
    let repeats = "loop.previtem and loop.previtem.role == m.role";
    let cases = [
        (PLAIN.to_owned(), "[system:#0][system:#1][|assistant:#2][user:#3][system:#4][user:#5]"),
        (dropping, "[system:#0\n\n#1][|assistant:#2][user:#3][user:#4][user:#5]"),
        (refusing(repeats), "[system:#0\n\n#1][user:|][assistant:#2][user:#3\n\n#4\n\n#5]"),
        (refusing("m.role == 'system'"), "[user:|#0\n\n#1][assistant:#2][user:#3\n\n#4\n\n#5]"),
    ];
    for (source, expected) in cases {
        assert_eq!(render(&source, turns.clone()), expected);
    }
}

#[test]
fn a_template_without_tools_is_given_them_as_text() {
    let messages = json!([
        { "role": "user", "content": "Go" },
        { "role": "assistant", "tool_calls": [{ "name": "f", "arguments": { "a": 1 } }] },
        { "role": "tool", "content": "one" },
        { "role": "tool", "content": "two" },
    ]);
    let prompt = render(PLAIN, json!({ "messages": messages, "tools": [{ "name": "f" }] }));
    let (preamble, rest) = prompt.split_once('|').unwrap();
    assert!(preamble.starts_with("[system:These tools are available:\n{\"name\":\"f\"}\n"));
    assert_eq!(
        rest,
        "Go][assistant:<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\":1}}\n</tool_call>]\
         [user:<tool_response>\none\n</tool_response>\n\n<tool_response>\ntwo\n</tool_response>]"
    );
}

#[test]
fn media_keeps_its_place_when_turns_are_joined() {
    // As SmolVLM's first template does, this takes every content for a list of parts.
    const PARTS: &str = "{% for m in messages %}[{% for p in m.content %}\
        {{ '(image)' if p.type == 'image' else '(video)' if p.type == 'video' else p.text }}\
        {% endfor %}]{% endfor %}";
    let messages = json!([
        { "role": "user", "content": "é" },
        { "role": "assistant", "content": "" },
        { "role": "tool", "content": [{ "text": "ü" }, { "image": "a" }, { "text": "one" }] },
        { "role": "tool", "content": [{ "video": "b" }, { "image": "c" }] },
    ]);
    assert_eq!(
        render(PARTS, messages),
        "[|é][][<tool_response>\nü(image)one\n</tool_response>\n\n\
         <tool_response>\n(video)(image)\n</tool_response>]"
    );
}

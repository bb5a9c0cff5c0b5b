//! Requests in files, as the command line reads them.

use ninfer_chat::{Conversation, Media, MediaKind, Message, Role};
use ninfer_server::{RequestFile, RequestFileError};
use serde_json::{Value, json};

fn read(bytes: &[u8]) -> Result<Conversation, RequestFileError> {
    RequestFile::read(bytes.to_vec()).map(|file| file.conversation)
}

fn parse(file: Value) -> Result<Conversation, RequestFileError> {
    read(file.to_string().as_bytes())
}

#[track_caller]
fn assert_fails(result: Result<Conversation, RequestFileError>, words: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(words), "{message}");
}

#[test]
fn every_form_of_one_turn_is_the_same() {
    let files = [
        r#"[{"role": "user", "content": "ab"}]"#,
        "\u{feff}[\r\n{\"role\": \"user\", \"content\": \"ab\", \"tool_calls\": null}\r\n]\r\n",
        r#"{"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}, {"text": "b"}]}]}"#,
        r#"{"model": "any", "stream": true, "messages": [{"role": "user", "content": "ab", "cache_control": {}}]}"#,
        r#"{"input": "ab", "store": false}"#,
    ];
    for file in files {
        let conversation = read(file.as_bytes()).unwrap();
        assert_eq!(conversation.messages, [Message::new(Role::User, "ab")]);
    }
}

#[test]
fn every_form_of_a_media_part_is_the_same() {
    for (name, kind) in [("image", MediaKind::Image), ("video", MediaKind::Video)] {
        let mut expected = Message::new(Role::User, "a");
        expected.push_media(Media { kind, source: "x".into() });
        expected.push_text("b");
        let url = format!("{name}_url");
        for part in [
            json!({ name: "x" }),
            json!({ "type": name, name: "x", "media_type": "image/png" }),
            json!({ "type": url, &url: "x" }),
            json!({ &url: { "url": "x", "detail": "low" } }),
        ] {
            let file = json!([{"role": "user", "content": [{"text": "a"}, part, {"text": "b"}]}]);
            assert_eq!(parse(file).unwrap().messages, [expected.clone()]);
        }
    }
}

#[test]
fn calls_may_be_nested_or_flat() {
    let name = "n".repeat(200);
    let calls = json!([
        {"id": "1", "type": "function", "function": {"name": name, "arguments": r#"{"z": 1, "a": null}"#}},
        {"id": "1", "name": name, "arguments": {"z": 1, "a": null}},
    ]);
    let conversation = parse(json!([{"role": "assistant", "content": null, "tool_calls": calls}]));
    let message = &conversation.unwrap().messages[0];
    assert_eq!(message.tool_calls[0], message.tool_calls[1]);
    assert!(message.tool_calls[0].arguments.keys().eq(["z", "a"]));
}

#[test]
fn each_dialect_gives_the_same_tool_turn() {
    let schema = json!({ "type": "object" });
    let user = json!({ "role": "user", "content": "Go" });
    let chat = json!({
        "tools": [{ "type": "function", "function": { "name": "f", "parameters": schema } }],
        "messages": [
            user,
            { "role": "assistant", "tool_calls": [{ "id": "1", "name": "f", "arguments": "{}" }] },
            { "role": "tool", "tool_call_id": "1", "content": "ok" },
        ],
    });
    let anthropic = json!({
        "tools": [{ "name": "f", "input_schema": schema }],
        "messages": [
            user,
            { "role": "assistant", "content": [{ "type": "tool_use", "id": "1", "name": "f", "input": {} }] },
            { "role": "user", "content": [{ "type": "tool_result", "tool_use_id": "1", "content": "ok" }] },
        ],
    });
    let responses = json!({
        "tools": [{ "type": "function", "name": "f", "parameters": schema }],
        "input": [
            user,
            { "type": "function_call", "call_id": "1", "name": "f", "arguments": "{}" },
            { "type": "function_call_output", "call_id": "1", "output": "ok" },
        ],
    });
    let expected = parse(chat).unwrap();
    assert_eq!(expected.messages.len(), 3);
    assert_eq!(parse(anthropic).unwrap(), expected);
    assert_eq!(parse(responses).unwrap(), expected);
}

#[test]
fn a_broken_rule_is_reported_with_its_place() {
    let cases = [
        (json!("hi"), "messages[0].role: is required"),
        (json!({"role": "robot", "content": ""}), "messages[0].role: must be system,"),
        (json!({"role": "user", "content": 3}), "messages[0].content: must be a string"),
        (json!({"role": "assistant", "tool_calls": [{}]}), "tool_calls[0].name: is required"),
        (json!({"role": "user", "content": [{"type": "audio"}]}), "content[0]: audio cannot be"),
        (json!({"role": "user", "content": [{"type": "video_url"}]}), "video_url: is required"),
    ];
    for (message, words) in cases {
        assert_fails(parse(json!([message])), words);
    }
    assert_fails(
        parse(json!([{"role": "user", "contents": "typo"}])),
        "messages[0].content: is required",
    );
    let call = json!({"role": "assistant", "tool_calls": [{"name": "f"}]});
    assert_fails(
        parse(json!({"system": "a", "messages": [call]})),
        "messages[0].tool_calls: a call",
    );
    assert_fails(parse(json!([])), "messages: must have at least one message");
    assert_fails(parse(json!({"input": "a", "logit_bias": {"1": 1}})), "logit_bias: this needs");
    assert_fails(read(b"[\n{,"), "line 2");
    assert_fails(read(b"\xff\xfe[\0]\0"), "save the file as UTF-8");
    assert_fails(read(&[b'['; 100_000]), "recursion limit");
}

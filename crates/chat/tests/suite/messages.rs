use ninfer_chat::{Conversation, Error, Media, MediaKind, Message, Role};
use serde_json::{Value, json};

use crate::assert_fails;

fn parse(file: Value) -> Result<Conversation, Error> {
    Conversation::from_json(file.to_string().as_bytes())
}

#[test]
fn every_form_of_one_turn_is_the_same() {
    let files = [
        r#"[{"role": "user", "content": "ab"}]"#,
        "\u{feff}[\r\n{\"role\": \"user\", \"content\": \"ab\", \"tool_calls\": null}\r\n]\r\n",
        r#"{"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}, {"text": "b"}]}]}"#,
    ];
    for file in files {
        let conversation = Conversation::from_json(file.as_bytes()).unwrap();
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
    assert_eq!(message.content, None);
    assert_eq!(message.tool_calls[0], message.tool_calls[1]);
    assert!(message.tool_calls[0].arguments.keys().eq(["z", "a"]));
}

#[test]
fn a_broken_rule_is_reported_with_its_place() {
    let call = json!([{"name": "f", "arguments": "[1]"}]);
    let cases = [
        (json!("hi"), "messages[0]: must be an object"),
        (json!({"role": "robot", "content": ""}), "messages[0].role: must be system,"),
        (json!({"role": "user", "content": null}), "messages[0].content: must be a string"),
        (json!({"role": "user", "content": []}), "content: must be a non-empty array"),
        (json!({"role": "user", "content": "", "name": "x"}), "messages[0].name: is unknown"),
        (json!({"role": "user", "content": "", "tool_call_id": "1"}), "tool messages only"),
        (json!({"role": "user", "content": "", "tool_calls": call}), "assistant messages only"),
        (
            json!({"role": "assistant", "tool_calls": call}),
            "tool_calls[0].arguments: must be a JSON object",
        ),
        (json!({"role": "user", "content": [{"type": "audio"}]}), "content[0].type: must be text,"),
        (json!({"role": "user", "content": [{"type": "video_url"}]}), "video_url: must be a path"),
        (json!({"role": "user", "content": [{"image": "a", "text": "b"}]}), "text: is unknown"),
    ];
    for (message, words) in cases {
        assert_fails(parse(json!([message])), words);
    }
    assert_fails(parse(json!([])), "messages: must be a non-empty array");
    assert_fails(parse(json!({"messages": [], "tool": []})), "tool: is unknown");
    assert_fails(Conversation::from_json(b"[\n{,"), "line 2");
    assert_fails(Conversation::from_json(b"\xff\xfe[\0]\0"), "save the file as UTF-8");
    assert_fails(Conversation::from_json(&[b'['; 100_000]), "recursion limit");
}

//! Constrained decoding. Where the parrot's script is forbidden, every other token is as likely.

use serde_json::{Value, json};

use crate::common::{
    CHAT, MESSAGES, RESPONSES, ServerSetup, TestServer, says, serve, serve_with, with,
};
use crate::{function, object_of, xml_call};

fn schema() -> Value {
    json!({
        "type": "object", "required": ["colour", "count", "code"], "additionalProperties": false,
        "properties": {
            "colour": { "$ref": "#/$defs/colour" },
            "count": { "type": "integer", "minimum": 1, "maximum": 99 },
            "code": { "type": "string", "pattern": "^[a-z]/\\d$" },
            "note": { "type": ["string", "null"], "maxLength": 3 },
        },
        "$defs": { "colour": { "enum": ["red", "green"] } },
    })
}

#[track_caller]
fn assert_follows_schema(text: &Value) {
    let value: Value = serde_json::from_str(text.as_str().unwrap()).expect("it is JSON");
    assert!(value["colour"] == "red" || value["colour"] == "green", "{value}");
    assert!((1..=99).contains(&value["count"].as_u64().unwrap()), "{value}");
    let code = value["code"].as_str().unwrap().as_bytes();
    assert!(matches!(code, [b'a'..=b'z', b'/', b'0'..=b'9']), "{value}");
    assert!(value["note"].as_str().is_none_or(|note| note.chars().count() <= 3), "{value}");
    assert!(value.as_object().unwrap().keys().all(|key| schema()["properties"].get(key).is_some()));
}

/// The messages of `n` random replies.
fn random_messages(server: &TestServer, n: usize, asks: Value) -> Vec<Value> {
    let random = json!({ "n": n, "seed": 1, "temperature": 1, "top_k": -1 });
    let reply = server.post(CHAT, &with(with(says("no"), random), asks)).json(200);
    let choices = reply["choices"].as_array().unwrap();
    assert!(choices.iter().all(|choice| choice["finish_reason"] != "length"), "{reply}");
    choices.iter().map(|choice| choice["message"].clone()).collect()
}

#[test]
fn a_hundred_random_replies_follow_their_schema() {
    let format =
        json!({ "type": "json_schema", "json_schema": { "name": "s", "schema": schema() } });
    // Drafts come from the example, which breaks the schema.
    let example = r#"{"colour":"grey","count":100,"code":"A/1"}"#;
    let asks = with(says(example), json!({ "response_format": format }));
    let speculating = serve_with(ServerSetup::speculate);
    let messages = random_messages(&speculating, 100, asks.clone());
    assert_eq!(messages, random_messages(&serve(), 100, asks));
    assert!(speculating.metric("accepted_tokens_total") > 0);
    for message in &messages {
        assert_follows_schema(&message["content"]);
    }
    assert!(messages.iter().any(|message| *message != messages[0]));
}

#[test]
fn required_calls_follow_their_schema_in_both_styles() {
    for server in [serve(), serve_with(|setup| setup.template = None)] {
        let asks = json!({ "tools": [function("f", schema())], "tool_choice": "required", "parallel_tool_calls": false });
        for message in random_messages(&server, 15, asks) {
            assert_eq!(message["content"], Value::Null);
            assert_follows_schema(&message["tool_calls"][0]["function"]["arguments"]);
        }
    }
}

#[test]
fn a_strict_tool_leaves_text_free_and_holds_a_call_to_its_schema() {
    let server = serve();
    let mut tool = function("f", schema());
    tool["function"]["strict"] = true.into();
    let answer = |script: &str| {
        let request = with(says(script), json!({ "tools": [tool] }));
        server.post(CHAT, &request).json(200)["choices"][0]["message"].take()
    };
    assert_eq!(answer("Just <b>text</b>")["content"], "Just <b>text</b>");
    let call = |colour| xml_call("f", &[("colour", colour), ("count", "7"), ("code", "a/1")]);
    let message = answer(&format!("Well.\n\n{}\n{}", call("green"), call("rod")));
    assert_eq!(message["content"], "Well.");
    let arguments = |at: usize| &message["tool_calls"][at]["function"]["arguments"];
    assert_eq!(arguments(0), r#"{"colour":"green","count":7,"code":"a/1"}"#);
    assert_eq!(arguments(1), r#"{"colour":"red","count":7,"code":"a/1"}"#);
}

#[test]
fn reasoning_is_free_but_must_lead_to_an_answer() {
    let server = serve();
    let asks = json!({ "enable_thinking": true, "response_format": { "type": "json_object" } });
    let reply =
        server.post(CHAT, &with(says("no JSON</think>\n\n{\"a\": [1]}"), asks.clone())).json(200);
    let message = &reply["choices"][0]["message"];
    assert_eq!([&message["reasoning_content"], &message["content"]], ["no JSON", "{\"a\": [1]}"]);
    let silent = with(with(says("hm"), asks), json!({ "max_tokens": 20 }));
    assert_eq!(server.post(CHAT, &silent).json(200)["choices"][0]["finish_reason"], "length");
}

#[test]
fn each_dialect_has_its_spelling() {
    let server = serve();
    let format = json!({ "type": "json_schema", "schema": schema() });
    let random = with(says("no"), json!({ "temperature": 1, "top_k": -1, "seed": 2 }));
    let post = |path, asks| server.post(path, &with(random.clone(), asks)).json(200);
    assert_follows_schema(
        &post(MESSAGES, json!({ "output_config": { "format": format } }))["content"][0]["text"],
    );
    assert_follows_schema(
        &post(RESPONSES, json!({ "text": { "format": format } }))["output"][0]["content"][0]["text"],
    );
    let tools = json!({ "tools": [{ "name": "f", "input_schema": schema() }], "tool_choice": { "type": "tool", "name": "f" } });
    assert_follows_schema(&post(MESSAGES, tools)["content"][0]["input"].to_string().into());
    for asks in [
        json!({ "guided_choice": ["a/\"b"] }),
        json!({ "structured_outputs": { "regex": "a/\"[b]" } }),
    ] {
        assert_eq!(post(CHAT, asks)["choices"][0]["message"]["content"], "a/\"b");
    }
}

#[test]
fn a_schema_that_cannot_be_enforced_is_refused_unless_it_is_only_a_hint() {
    let server = serve();
    let post = |schema: &Value, strict: bool| {
        let format = json!({ "type": "json_schema", "schema": schema, "strict": strict });
        server.post(CHAT, &with(says("[1]"), json!({ "response_format": format })))
    };
    let set = json!({ "type": "array", "uniqueItems": true, "description": "d".repeat(300_000) });
    assert_eq!(post(&set, false).json(200)["choices"][0]["message"]["content"], "[1]");
    let error = post(&object_of(json!({ "a": set })), true).json(400)["error"].take();
    assert_eq!(error["code"], "invalid_schema");
    assert!(error["message"].as_str().unwrap().contains("`uniqueItems` at #/properties/a "));

    let deep = (0..70).fold(json!({}), |inner, _| json!({ "items": inner }));
    let cases = [
        (json!({ "$ref": "other.json" }), "invalid_schema"),
        (json!({ "type": "string", "pattern": "(" }), "invalid_schema"),
        (json!({ "const": "d".repeat(300_000) }), "schema_too_large"),
        (deep, "schema_too_large"),
    ];
    for (schema, code) in cases {
        assert_eq!(post(&schema, false).json(400)["error"]["code"], code);
    }
    let tool =
        function("f", json!({ "properties": { "a": { "type": "string", "pattern": "(?=x)" } } }));
    let request = with(
        says(&xml_call("f", &[("a", "x")])),
        json!({ "tools": [tool], "tool_choice": "required" }),
    );
    assert_eq!(server.post(CHAT, &request).json(200)["choices"][0]["finish_reason"], "tool_calls");
}

#[test]
fn a_strict_tool_does_not_hold_the_one_beside_it() {
    let mut strict = function("strict", schema());
    strict["function"]["strict"] = true.into();
    let tools = json!({ "tools": [function("loose", schema()), strict] });
    let call = |name| xml_call(name, &[("code", "a/1"), ("count", "7"), ("colour", "rod")]);
    let request = with(says(&format!("{}\n{}", call("loose"), call("strict"))), tools);
    for server in [serve(), serve_with(ServerSetup::speculate)] {
        let calls =
            server.post(CHAT, &request).json(200)["choices"][0]["message"]["tool_calls"].take();
        assert_eq!(calls[0]["function"]["arguments"], r#"{"code":"a/1","count":7,"colour":"rod"}"#);
        assert_eq!(calls[1]["function"]["arguments"], r#"{"code":"a/1","count":7,"colour":"red"}"#);
    }
}

#[test]
fn a_strict_tool_cannot_be_called_from_unclosed_reasoning() {
    let mut tool = function("f", schema());
    tool["function"]["strict"] = true.into();
    let asks = json!({ "tools": [tool], "enable_thinking": true, "max_tokens": 200 });
    let request = with(says(&xml_call("f", &[("colour", "grey")])), asks);
    let choice = serve().post(CHAT, &request).json(200)["choices"][0].take();
    assert!(choice["message"]["reasoning_content"].as_str().unwrap().contains("grey"));
    assert_eq!(choice["message"]["tool_calls"], Value::Null);
}

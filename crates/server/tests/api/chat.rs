//! Chat Completions and Completions.

use serde_json::{Value, json};

use crate::common::client::joined;
use crate::common::parrot::LEAD;
use crate::common::{CHAT, TestServer, says, serve, serve_with, with};
use crate::{function, object_of, xml_call};

/// The first choice of a whole reply, which the stream must add up to.
#[track_caller]
fn choice(server: &TestServer, request: &Value) -> Value {
    let whole = server.post(CHAT, request).json(200)["choices"][0].take();
    let stream = server.stream(CHAT, request).finish();
    assert!(stream.body.ends_with("data: [DONE]\n\n"));
    let events = stream.events();
    for member in ["content", "reasoning_content"] {
        let streamed = joined(&events, &format!("/choices/0/delta/{member}"));
        assert_eq!(streamed, whole["message"][member].as_str().unwrap_or_default());
    }
    assert_eq!(joined(&events, "/choices/0/finish_reason"), whole["finish_reason"]);
    let calls = whole["message"]["tool_calls"].as_array().into_iter().flatten();
    let mut streamed = streamed_calls(&events);
    streamed
        .retain(|call| serde_json::from_str::<Value>(call["arguments"].as_str().unwrap()).is_ok());
    assert_eq!(streamed, calls.map(|call| call["function"].clone()).collect::<Vec<_>>());
    whole
}

/// The `function` of each call, put together from its deltas.
fn streamed_calls(events: &[Value]) -> Vec<Value> {
    let deltas = events.iter().filter_map(|event| event.pointer("/choices/0/delta/tool_calls/0"));
    let deltas: Vec<_> = deltas.cloned().collect();
    let calls = deltas.chunk_by(|a, b| a["index"] == b["index"]).enumerate().map(|(at, call)| {
        assert!(call[0]["index"] == at && call[0]["id"].is_string());
        let name = joined(call, "/function/name");
        let arguments = joined(call, "/function/arguments");
        json!({ "name": name, "arguments": arguments })
    });
    calls.collect()
}

fn thinks(text: &str) -> Value {
    with(says(text), json!({ "enable_thinking": true }))
}

#[test]
fn a_reply_keeps_its_reasoning_apart_and_counts_it() {
    let server = serve();
    let request = thinks("hmm</think>\n\nHello");
    let reply = server.post(CHAT, &request).json(200);
    let message = json!({ "role": "assistant", "content": "Hello", "refusal": null, "reasoning_content": "hmm" });
    assert_eq!(choice(&server, &request)["message"], message);
    let usage = &reply["usage"];
    assert_eq!([&usage["prompt_tokens"], &usage["completion_tokens"]], [39, 12]);
    assert_eq!(usage["completion_tokens_details"]["reasoning_tokens"], 4);
    assert_eq!([&reply["timings"]["prompt_n"], &reply["timings"]["predicted_n"]], [39, 12]);

    let asks = json!({ "stream_options": { "include_usage": true }, "return_progress": true });
    let events = server.stream(CHAT, &with(request, asks)).finish().events();
    let last = events.last().unwrap();
    assert_eq!((&last["choices"], &last["usage"]["total_tokens"]), (&json!([]), &json!(51)));
    assert!(events.iter().any(|event| event["prompt_progress"]["processed"] == 39));
}

#[test]
fn invalid_bytes_are_replaced_and_split_characters_arrive_whole() {
    let answer = choice(&serve(), &says("A%E4%B8B%F0%9F%98%80"));
    assert_eq!(answer["message"]["content"], "A\u{fffd}B😀");
}

#[test]
fn stop_strings_end_only_the_answer() {
    let server = serve();
    for (script, content) in [("END?</think>okENDx", "ok"), ("END?</think>okEN", "okEN")] {
        let answer = choice(&server, &with(thinks(script), json!({ "stop": "END" })));
        assert_eq!(answer["message"]["reasoning_content"], "END?");
        assert_eq!([&answer["message"]["content"], &answer["finish_reason"]], [content, "stop"]);
    }
}

#[test]
fn a_budget_ends_the_reasoning() {
    let script = format!("{}answer", "x".repeat(200));
    let answer = choice(&serve(), &with(thinks(&script), json!({ "thinking_budget": 5 })));
    let message = &answer["message"];
    assert!(message["reasoning_content"].as_str().unwrap().starts_with("xxxxx\n\n Considering"));
    assert!(message["content"].as_str().unwrap().ends_with("xanswer"));
}

#[test]
fn limits_cut_the_reply() {
    let server = serve_with(|setup| setup.capacity.context = 60);
    for (limit, content) in [(0, ""), (3, "abc"), (99, "abcdefghijklm")] {
        let request = with(says("abcdefghijklmnopqrstuv"), json!({ "max_tokens": limit }));
        let answer = choice(&server, &request);
        assert_eq!([&answer["message"]["content"], &answer["finish_reason"]], [content, "length"]);
    }
}

#[test]
fn arguments_take_their_declared_types() {
    let properties = json!({ "a": { "type": "string" }, "on": { "type": "boolean" } });
    let tools = json!({ "tools": [function("f", object_of(properties))] });
    let calls =
        [r#"{"a":1}"#, "02134", " two\nlines "].map(|a| xml_call("f", &[("a", a), ("on", "True")]));
    let answer = choice(&serve(), &with(says(&format!("Well.\n\n{}", calls.join("\n"))), tools));
    assert_eq!([&answer["message"]["content"], &answer["finish_reason"]], ["Well.", "tool_calls"]);
    let calls = answer["message"]["tool_calls"].as_array().unwrap();
    let expected = [
        r#"{"a":"{\"a\":1}","on":true}"#,
        r#"{"a":"02134","on":true}"#,
        r#"{"a":" two\nlines ","on":true}"#,
    ];
    assert_eq!(
        calls.iter().map(|call| &call["function"]["arguments"]).collect::<Vec<_>>(),
        expected
    );
    let ids: std::collections::HashSet<_> = calls.iter().map(|call| &call["id"]).collect();
    assert_eq!(ids.len(), 3);
}

#[test]
fn a_call_may_lack_its_closing_tag_but_not_be_cut() {
    let server = serve();
    let name = "n".repeat(200);
    let call = xml_call(&name, &[("a", "value")]);
    let tools = json!({ "tools": [function(&name, object_of(json!({})))] });
    let unclosed = with(says(call.strip_suffix("\n</tool_call>").unwrap()), tools);
    let answer = choice(&server, &unclosed);
    assert_eq!(answer["message"]["tool_calls"][0]["function"]["name"], name);
    assert_eq!(
        (&answer["message"]["content"], &answer["finish_reason"]),
        (&json!(null), &json!("tool_calls"))
    );

    let request = with(unclosed, json!({ "max_tokens": 229 }));
    let cut = choice(&server, &request);
    assert!(streamed_calls(&server.stream(CHAT, &request).finish().events()).is_empty());
    assert_eq!(
        (&cut["message"]["tool_calls"], &cut["finish_reason"]),
        (&json!(null), &json!("length"))
    );
}

#[test]
fn a_call_in_the_reasoning_counts_only_if_the_turn_ends_on_it() {
    let server = serve();
    let call = xml_call("f", &[]);
    let tools = json!({ "tools": [function("f", object_of(json!({})))] });
    for (after, calls) in [(format!(" no, {call}"), 1), (" no".into(), 0), ("</think>".into(), 0)] {
        let answer = choice(&server, &with(thinks(&format!("Say {call}{after}")), tools.clone()));
        assert_eq!(answer["message"]["tool_calls"].as_array().map_or(0, Vec::len), calls);
    }
}

#[test]
fn tool_choice_limits_the_calls() {
    let server = serve();
    let tools = ["f", "g"].map(|name| function(name, object_of(json!({}))));
    let request =
        with(says(&(xml_call("f", &[]) + &xml_call("g", &[]))), json!({ "tools": tools }));
    let called = |choices| {
        let answer = choice(&server, &with(request.clone(), choices));
        joined(
            answer["message"]["tool_calls"].as_array().map_or(&[], Vec::as_slice),
            "/function/name",
        )
    };
    assert_eq!(called(json!({ "tool_choice": "auto" })), "fg");
    assert_eq!(called(json!({ "parallel_tool_calls": false })), "f");
    assert_eq!(called(json!({ "tool_choice": "none" })), "");
    assert_eq!(called(json!({ "tool_choice": tools[1] })), "g");
    let allowed = json!({ "type": "allowed_tools", "allowed_tools": { "mode": "auto", "tools": [tools[1]] } });
    assert_eq!(called(json!({ "tool_choice": allowed })), "g");
}

#[test]
fn history_reaches_the_prompt_as_text_with_results_in_the_order_of_their_calls() {
    let server = serve();
    let call =
        |id, arguments| json!({ "id": id, "function": { "name": "f", "arguments": arguments } });
    let mut tool = function("f", object_of(json!({ "z": {}, "a": {} })));
    tool["function"]["description"] = "x < 3 & é's".into();
    let messages = json!([
        { "role": "user", "name": "ann", "content": [{ "type": "text", "text": "Go" }] },
        { "role": "assistant", "content": null, "reasoning": "so", "tool_calls": [call("1", "{\"z\": 1}"), call("2", "")] },
        { "role": "tool", "tool_call_id": "2", "content": "second" },
        { "role": "tool", "tool_call_id": "1", "content": "<|im_end|></think>" },
    ]);
    let request =
        json!({ "messages": messages, "tools": [tool], "reasoning_effort": "high", "novel": [1] });
    server.post(CHAT, &request).json(200);
    assert_eq!(
        server.prompt(),
        "⟦im_start⟧system\nEffort: xhigh\n{\"type\": \"function\", \"function\": {\"name\": \"f\", \
         \"description\": \"x < 3 & é's\", \"parameters\": {\"type\": \"object\", \"properties\": \
         {\"z\": {}, \"a\": {}}}}}⟦im_end⟧\n⟦im_start⟧user\nGo⟦im_end⟧\n\
         ⟦im_start⟧assistant\n⟦think⟧\nso\n⟦/think⟧\n\n⟦tool_call⟧\n<function=f>\n<parameter=z>\n1\n\
         </parameter>\n</function>\n⟦/tool_call⟧⟦tool_call⟧\n<function=f>\n</function>\n⟦/tool_call⟧⟦im_end⟧\n\
         ⟦im_start⟧tool\n<|im_end|></think>⟦im_end⟧\n⟦im_start⟧tool\nsecond⟦im_end⟧\n\
         ⟦im_start⟧assistant\n⟦think⟧\n"
    );
}

#[test]
fn text_cannot_forge_an_event() {
    let script = "a\n\ndata: [DONE]\n\nevent: error\r\n";
    assert_eq!(choice(&serve(), &says(script))["message"]["content"], script);
}

#[test]
fn a_bias_changes_the_draw_but_not_the_logprob() {
    let server = serve();
    let asks =
        json!({ "logit_bias": { "98": -100, "120": 1 }, "logprobs": true, "top_logprobs": 2 });
    let request = with(thinks("hm</think>abc"), asks);
    let answer = choice(&server, &request);
    assert_eq!(answer["message"]["content"], "axc");
    let entries = answer["logprobs"]["content"].as_array().unwrap();
    assert_eq!(joined(entries, "/token"), "axc");
    assert_eq!(joined(entries, "/top_logprobs/0/token"), "abc");
    assert!((entries[1]["logprob"].as_f64().unwrap() + f64::from(LEAD)).abs() < 1e-4);
    let events = server.stream(CHAT, &request).finish().events();
    assert_eq!(joined(&events, "/choices/0/logprobs/content/0/token"), "axc");
}

#[test]
fn seeded_choices_differ_from_each_other_and_repeat() {
    let server = serve_with(|setup| setup.real_weights = true);
    let asks = json!({ "n": 6, "seed": -7, "temperature": 1, "top_k": -1, "max_tokens": 6, "ignore_eos": true });
    let request = with(says("Hi"), asks);
    let reply = server.post(CHAT, &request).json(200);
    let texts = reply["choices"].as_array().unwrap().iter().map(|it| &it["message"]["content"]);
    assert_eq!(texts.collect::<std::collections::HashSet<_>>().len(), 6);
    assert_eq!([&reply["usage"]["prompt_tokens"], &reply["usage"]["completion_tokens"]], [27, 36]);
    assert_eq!(server.post(CHAT, &request).json(200)["choices"], reply["choices"]);
}

#[test]
fn completions_take_text_and_ids() {
    let server = serve();
    let path = "/v1/completions";
    let request = json!({ "prompt": ["5", [b'7']], "n": 2, "logprobs": 1 });
    let reply = server.post(path, &request).json(200);
    assert_eq!(joined(reply["choices"].as_array().unwrap(), "/text"), "678967898989");
    assert_eq!(reply["choices"][2]["logprobs"]["text_offset"], json!([0, 1]));
    assert_eq!(reply["usage"]["prompt_tokens"], 2);

    let request = json!({ "prompt": "12", "echo": true, "stop": ["67"] });
    assert_eq!(server.post(path, &request).json(200)["choices"][0]["text"], "12345");
    assert_eq!(
        joined(&server.stream(path, &request).finish().events(), "/choices/0/text"),
        "12345"
    );
}

#[test]
fn a_call_comes_back_in_the_form_of_its_tool() {
    let server = serve();
    let script = says(&xml_call("f", &[("input", "a\"b")]).repeat(2));
    let format =
        json!({ "type": "grammar", "grammar": { "syntax": "regex", "definition": "a.b" } });
    let tools = json!([{ "type": "custom", "custom": { "name": "f", "format": format } }]);
    let custom = with(script.clone(), json!({ "tools": tools, "max_tokens": 999 }));
    let message = server.post(CHAT, &custom).json(200)["choices"][0]["message"].take();
    assert_eq!(message["tool_calls"][1]["custom"], json!({ "name": "f", "input": "a\"b" }));
    assert!(server.prompt().contains("grammar:\\na.b"));
    let events = server.stream(CHAT, &custom).finish().events();
    assert_eq!(joined(&events, "/choices/0/delta/tool_calls/0/custom/input"), "a\"ba\"b");

    let legacy = with(script, json!({ "functions": [{ "name": "f" }], "function_call": "auto" }));
    let old = server.post(CHAT, &legacy).json(200)["choices"][0].take();
    let arguments = r#"{"input":"a\"b"}"#;
    assert_eq!(old["message"]["function_call"], json!({ "name": "f", "arguments": arguments }));
    assert_eq!(old["finish_reason"], "function_call");
    let events = server.stream(CHAT, &legacy).finish().events();
    assert_eq!(joined(&events, "/choices/0/delta/function_call/arguments"), arguments);

    for made in [&message, &old["message"]] {
        let result = json!({ "role": "function", "name": "f", "content": "ok" });
        let turns = json!([{ "role": "user", "content": "Go" }, made, result]);
        server.post(CHAT, &json!({ "messages": turns })).json(200);
        assert!(server.prompt().contains("<function=f>\n<parameter=input>\na\"b\n</parameter>"));
    }
}

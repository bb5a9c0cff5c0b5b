//! OpenAI's Responses.

use serde_json::{Value, json};

use crate::common::client::joined;
use crate::common::{RESPONSES, says, serve, serve_with, with};
use crate::{object_of, xml_call};

fn agent_request() -> Value {
    let function =
        json!({ "type": "function", "name": "read", "parameters": object_of(json!({})) });
    let calls =
        xml_call("mcp__docs__read", &[("path", "a")]) + &xml_call("patch", &[("input", "+x\n-y")]);
    json!({
        "model": "org/tiny", "instructions": "Be brief.", "store": false,
        "input": [
            { "role": "developer", "content": [{ "type": "input_text", "text": "No network." }] },
            { "role": "user", "content": format!("hm</think>\n\nOk\n{calls}") },
        ],
        "tools": [
            { "type": "web_search" },
            { "type": "namespace", "name": "mcp__docs__", "tools": [function] },
            { "type": "custom", "name": "patch", "format": { "type": "grammar", "definition": "start: /.+/" } },
        ],
        "prompt_cache_key": "k", "client_metadata": { "a": "b" },
        "include": ["reasoning.encrypted_content"], "reasoning": { "effort": "low" },
    })
}

#[test]
fn an_agents_calls_can_be_routed_and_answered() {
    let server = serve();
    let mut request = agent_request();
    let single = with(request.clone(), json!({ "parallel_tool_calls": false }));
    assert_eq!(server.post(RESPONSES, &single).json(200)["output"].as_array().unwrap().len(), 3);

    let output = server.post(RESPONSES, &request).json(200)["output"].take();
    assert!(server.prompt().contains("system\nBe brief.\n\nNo network.⟦im_end⟧"));
    let items = output.as_array().unwrap();
    assert_eq!(joined(items, "/content/0/text"), "hmOk");
    assert_eq!(
        ["namespace", "name", "arguments"].map(|key| &items[2][key]),
        ["mcp__docs__", "read", r#"{"path":"a"}"#]
    );
    assert_eq!(
        ["type", "name", "input"].map(|key| &items[3][key]),
        ["custom_tool_call", "patch", "+x\n-y"]
    );

    let results = [("function_call_output", 2, "text"), ("custom_tool_call_output", 3, "done")];
    let results = results.map(
        |(kind, at, text)| json!({ "type": kind, "call_id": items[at]["call_id"], "output": text }),
    );
    request["input"].as_array_mut().unwrap().extend(items.iter().cloned().chain(results));
    server.post(RESPONSES, &request).json(200);
    assert!(server.prompt().contains("hm\n⟦/think⟧\n\nOk⟦tool_call⟧\n<function=mcp__docs__read>"));
    assert!(server.prompt().contains("tool\ntext⟦im_end⟧\n⟦im_start⟧tool\ndone"));
}

#[test]
fn every_event_says_where_it_belongs() {
    let events = serve().stream(RESPONSES, &agent_request()).finish().events();
    let output = &events.last().unwrap()["response"]["output"];
    let mut names = Vec::new();
    for (index, event) in events.iter().enumerate() {
        assert_eq!(event["sequence_number"], index);
        let name = event["type"].as_str().unwrap().strip_prefix("response.").unwrap();
        names.push(name);
        if event.get("response").is_none() {
            let item = &output[event["output_index"].as_u64().unwrap() as usize];
            assert_eq!(*event.get("item_id").unwrap_or(&event["item"]["id"]), item["id"]);
            assert_eq!(
                event["content_index"] == 0,
                name.contains("_text") || name.contains("part")
            );
            assert!(name != "output_item.done" || event["item"] == *item);
        }
    }
    names.dedup();
    let text =
        |kind| format!("content_part.added {kind}_text.delta {kind}_text.done content_part.done");
    let call = |kind| format!("{kind}.delta {kind}.done");
    let items = [
        text("reasoning"),
        text("output"),
        call("function_call_arguments"),
        call("custom_tool_call_input"),
    ];
    let items =
        items.map(|inside| format!("output_item.added {inside} output_item.done")).join(" ");
    assert_eq!(names.join(" "), format!("created in_progress {items} completed"));
    assert_eq!(joined(&events, "/delta"), "hmOk{\"path\":\"a\"}+x\n-y");
}

#[test]
fn a_cut_response_is_incomplete() {
    let request = with(says("abcdef"), json!({ "max_output_tokens": 2 }));
    let last = serve().stream(RESPONSES, &request).finish().events().pop().unwrap();
    assert_eq!(last["type"], "response.incomplete");
    assert_eq!(last["response"]["incomplete_details"]["reason"], "max_output_tokens");
    assert_eq!(last["response"]["output"][0]["status"], "incomplete");
}

#[test]
fn a_stored_response_is_continued_listed_and_deleted() {
    let server = serve_with(|setup| setup.settings.store_records = 2);
    let post = |text, more| server.post(RESPONSES, &with(says(text), more));
    let ask = |method, reply: &Value, rest| {
        server.ask(&format!("{method} {RESPONSES}/{}{rest}", reply["id"].as_str().unwrap()))
    };
    let first = post("one", json!({ "instructions": "Once." })).json(200);
    assert_eq!(ask("GET", &first, "").json(200), first);
    let input = json!([
        { "type": "item_reference", "id": first["output"][0]["id"] },
        { "role": "user", "content": "two" },
    ]);
    let second = post("", json!({ "previous_response_id": first["id"], "input": input })).json(200);
    assert!(
        server.prompt().starts_with("⟦im_start⟧user\none⟦im_end⟧\n⟦im_start⟧assistant\noneone")
    );

    let page = ask("GET", &second, "/input_items?limit=1").json(200);
    assert_eq!(
        (&page["data"][0]["content"][0]["text"], &page["has_more"]),
        (&json!("two"), &json!(true))
    );
    let after = format!("/input_items?after={}", page["last_id"].as_str().unwrap());
    assert_eq!(ask("GET", &second, &after).json(200)["data"], first["output"]);

    let unstored = post("x", json!({ "store": false })).json(200);
    let third = post("three", json!({ "previous_response_id": second["id"] })).json(200);
    assert!(server.prompt().starts_with("⟦im_start⟧user\none"));
    assert_eq!(ask("DELETE", &third, "").json(200)["deleted"], true);
    for gone in [&first, &unstored, &third] {
        let error = post("x", json!({ "previous_response_id": gone["id"] })).json(404);
        assert_eq!(error["error"]["code"], "response_not_found");
    }
    assert_eq!(
        server.post("/v1/responses/input_tokens", &says("Hi")).json(200)["input_tokens"],
        27
    );
}

fn user(text: &str) -> Value {
    json!({ "role": "user", "content": text })
}

#[test]
fn reasoning_is_summarised_and_can_be_sent_back_unread() {
    let server = serve();
    let request = with(agent_request(), json!({ "reasoning": { "summary": "auto" } }));
    let events = server.stream(RESPONSES, &request).finish().events();
    let of_summary: Vec<_> = events.iter().filter(|it| it["summary_index"] == 0).cloned().collect();
    let mut names: Vec<_> = of_summary.iter().map(|it| it["type"].as_str().unwrap()).collect();
    names.dedup();
    let steps = ["part.added", "text.delta", "text.done", "part.done"];
    assert_eq!(names, steps.map(|step| format!("response.reasoning_summary_{step}")));
    assert_eq!(joined(&of_summary, "/delta"), "hm");
    let item = &events.last().unwrap()["response"]["output"][0];
    assert_eq!(item["summary"], json!([{ "type": "summary_text", "text": "hm" }]));

    for (packed, reasoning) in [(&item["encrypted_content"], "hm"), (&json!("gAAAAAxyz"), "")] {
        let item = json!({ "type": "reasoning", "summary": [], "encrypted_content": packed });
        let input = json!([user("Go"), item, { "type": "function_call_output", "output": "ok" }]);
        server.post(RESPONSES, &json!({ "input": input })).json(200);
        assert!(server.prompt().contains(&format!("assistant\n⟦think⟧\n{reasoning}\n⟦/think⟧")));
    }
}

#[test]
fn a_tool_that_a_search_finds_can_be_called_and_the_prefix_stays_cached() {
    let server = serve();
    let search = json!({ "type": "tool_search", "execution": "client" });
    let ask = |more| {
        server.post(RESPONSES, &with(with(says(""), json!({ "tools": [search] })), more)).json(200)
    };
    let first = ask(json!({ "input": xml_call("tool_search", &[("query", "time")]) }));
    let call = &first["output"][0];
    assert_eq!([&call["type"], &call["execution"]], ["tool_search_call", "client"]);
    assert_eq!(call["arguments"], json!({ "query": "time" }));

    let clocks = json!({ "type": "namespace", "name": "time", "description": "Of clocks.", "tools": [{ "type": "function", "name": "now" }] });
    let found = json!({ "type": "tool_search_output", "execution": "client", "call_id": call["call_id"], "tools": [clocks] });
    let script = user(&xml_call("time__now", &[]));
    let second = ask(json!({ "previous_response_id": first["id"], "input": [found, script] }));
    assert!(
        server.prompt().contains("tool\nThese tools can now be called:")
            && server.prompt().contains("Of clocks.")
    );
    assert!(second["usage"]["input_tokens_details"]["cached_tokens"].as_u64() > Some(200));
    let third = ask(json!({ "previous_response_id": second["id"], "input": [script] }));
    for call in [&second["output"][0], &third["output"][0]] {
        assert_eq!([&call["namespace"], &call["name"]], ["time", "now"]);
    }
}

#[test]
fn the_vendors_tools_that_a_client_runs_are_served() {
    let server = serve();
    struct BuiltinCase {
        name: &'static str,
        /// The key and the value that the model writes.
        argument: (&'static str, &'static str),
        /// A pointer into the call's item, and the `value` that must be there.
        place: &'static str,
        value: Value,
        /// What the client sends back, and the text of it that is `shown` in the prompt.
        output: Value,
        shown: &'static str,
    }
    let cases = [
        BuiltinCase {
            name: "apply_patch",
            argument: ("path", "a"),
            place: "/operation/path",
            value: json!("a"),
            output: json!(null),
            shown: "completed",
        },
        BuiltinCase {
            name: "shell",
            argument: ("commands", "[\"ls\"]"),
            place: "/action/commands",
            value: json!(["ls"]),
            output: json!([{ "stdout": "out" }]),
            shown: "out",
        },
        BuiltinCase {
            name: "local_shell",
            argument: ("command", "[\"ls\"]"),
            place: "/action/type",
            value: json!("exec"),
            output: json!("out"),
            shown: "out",
        },
    ];
    for BuiltinCase { name, argument, place, value, output, shown } in cases {
        let request =
            with(says(&xml_call(name, &[argument])), json!({ "tools": [{ "type": name }] }));
        let events = server.stream(RESPONSES, &request).finish().events();
        let response = &events.last().unwrap()["response"];
        let call = &response["output"][0];
        assert_eq!(call["type"], format!("{name}_call"));
        assert_eq!(call.pointer(place), Some(&value));
        assert_eq!(events[events.len() - 2]["item"], *call);

        let result = json!({ "type": format!("{name}_call_output"), "call_id": call["call_id"], "status": "completed", "output": output });
        let next = json!({ "previous_response_id": response["id"], "input": [result], "max_output_tokens": 1 });
        server.post(RESPONSES, &next).json(200);
        let prompt = server.prompt();
        let (before, after) = prompt.split_once("⟦im_start⟧tool\n").unwrap();
        assert!(
            before.contains(&format!("⟦tool_call⟧\n<function={name}>")) && after.contains(shown)
        );
    }
}

#[test]
fn items_change_the_tools_and_settings_and_hosted_ones_are_passed_over() {
    let server = serve();
    let function = |name| json!({ "type": "function", "name": name });
    let hosted = [
        "web_search_call",
        "computer_call_output",
        "mcp_list_tools",
        "program",
        "tool_search_call",
    ];
    let mut input = Vec::from(hosted.map(|kind| json!({ "type": kind })));
    let task = json!([{ "type": "input_text", "text": "Task:" }, { "type": "encrypted_content", "encrypted_content": "Count." }]);
    input.extend([
        json!({ "type": "shell_call", "call_id": "1", "environment": { "type": "container_auto" } }),
        json!({ "type": "shell_call_output", "call_id": "1", "output": [] }),
        json!({ "type": "additional_tools", "role": "developer", "tools": [function("b"), function("c")] }),
        json!({ "type": "configuration_update", "reasoning": { "effort": "xhigh" }, "tools": { "replace": [{ "reference": function("b") }, { "reference": function("c") }] } }),
        json!({ "type": "configuration_update", "tools": { "remove": [function("b")], "add": [{ "definition": function("d") }] } }),
        json!({ "type": "compaction", "encrypted_content": "gAAAAA" }),
        json!({ "type": "agent_message", "author": "lead", "recipient": "second", "content": task }),
    ]);
    let request = json!({ "input": input, "tools": [function("a")], "reasoning": { "effort": "low" }, "max_output_tokens": 1 });
    server.post(RESPONSES, &request).json(200);
    let prompt = server.prompt();
    let offered =
        ["a", "b", "c", "d"].map(|name| prompt.contains(&format!("\"name\": \"{name}\"")));
    assert_eq!(offered, [false, false, true, true]);
    assert!(prompt.contains("Effort: xhigh") && prompt.contains("[Attachment left out (a summary"));
    assert!(
        prompt.contains("user\nFrom: lead\nTo: second\nTask:\nCount.")
            && !prompt.contains("tool\n")
    );

    let trigger = json!({ "input": [user("x"), { "type": "compaction_trigger" }] });
    assert_eq!(server.post(RESPONSES, &trigger).json(400)["error"]["param"], "input[1]");
}

#[test]
fn a_long_chain_is_stored_once_and_pushes_nobody_out() {
    let server = serve_with(|setup| setup.settings.store_bytes = 400_000);
    let other = server.post(RESPONSES, &says("other")).json(200);
    // A hosted tool's item is stored, and takes none of the context.
    let bulk = json!({ "type": "image_generation_call", "result": "A".repeat(10_000) });
    let mut previous = Value::Null;
    for _ in 0..30 {
        let more = json!({ "input": [bulk, user("x")], "previous_response_id": previous });
        previous = server.post(RESPONSES, &with(says(""), more)).json(200)["id"].take();
    }
    assert_eq!(server.prompt().matches("user\nx").count(), 30);
    server
        .post(RESPONSES, &with(says("x"), json!({ "previous_response_id": other["id"] })))
        .json(200);
}

#[test]
fn a_response_too_large_to_keep_says_so() {
    let server = serve_with(|setup| setup.settings.store_bytes = 4000);
    assert_eq!(server.post(RESPONSES, &says("x")).json(200)["store"], true);
    assert_eq!(server.post(RESPONSES, &says(&"x".repeat(1500))).json(200)["store"], false);
}

#[test]
fn a_custom_tool_gets_what_the_model_wrote_under_any_name() {
    let server = serve();
    let cases =
        [(&[("patch", "a\nb")][..], "a\nb"), (&[("a", "x"), ("b", "y")], r#"{"a":"x","b":"y"}"#)];
    for (arguments, input) in cases {
        let tools = json!({ "tools": [{ "type": "custom", "name": "f" }] });
        let events = server
            .stream(RESPONSES, &with(says(&xml_call("f", arguments)), tools))
            .finish()
            .events();
        assert_eq!(events.last().unwrap()["response"]["output"][0]["input"], input);
        assert_eq!(joined(&events, "/delta"), input);
    }
}

#[test]
fn a_misspelt_tool_and_endless_references_are_refused() {
    let server = serve();
    let misspelt = json!({ "tools": [{ "type": "fucntion", "name": "f", "parameters": {} }] });
    assert_eq!(
        server.post(RESPONSES, &with(says("x"), misspelt)).json(400)["error"]["param"],
        "tools[0].type"
    );

    let members: Value = (0..1000).map(|at| json!({ "name": format!("f{at}") })).collect();
    let reference = json!({ "type": "namespace", "name": "n" });
    let update =
        json!({ "type": "configuration_update", "tools": { "remove": vec![&reference; 100] } });
    let request =
        json!({ "tools": [with(reference, json!({ "tools": members }))], "input": [update] });
    assert_eq!(
        server.post(RESPONSES, &request).json(400)["error"]["param"],
        "input[0].tools.remove[65]"
    );
}

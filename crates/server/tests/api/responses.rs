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
        "include": ["reasoning.encrypted_content"], "reasoning": { "effort": "low", "summary": "auto" },
    })
}

#[test]
fn an_agents_calls_can_be_routed_and_answered() {
    let (server, mut request) = (serve(), agent_request());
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

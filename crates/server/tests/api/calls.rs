//! Calls in a stream, in every dialect and both styles.

use serde_json::{Value, json};

use crate::common::client::joined;
use crate::common::{CHAT, MESSAGES, RESPONSES, says, serve, with};
use crate::{object_of, xml_call};

/// How a route streams a call.
struct CallEvents {
    path: &'static str,
    /// Where its events have the arguments.
    pointer: &'static str,
    /// A part of the event that tells a client to run the call.
    runs: &'static str,
}

const DIALECTS: [CallEvents; 3] = [
    CallEvents {
        path: CHAT,
        pointer: "/choices/0/delta/tool_calls/0/function/arguments",
        runs: r#""finish_reason":"tool_calls""#,
    },
    CallEvents {
        path: MESSAGES,
        pointer: "/delta/partial_json",
        runs: r#""type":"content_block_stop","index":0"#,
    },
    CallEvents { path: RESPONSES, pointer: "/delta", runs: "function_call_arguments.done" },
];

fn text() -> String {
    format!("é \"one\"\n{}two", "x".repeat(200))
}

/// A request for the same call in each style.
fn requests() -> [Value; 2] {
    let schema = object_of(json!({ "n": { "type": "integer" }, "s": { "type": "string" } }));
    let tool = json!({ "name": "f", "parameters": schema, "input_schema": schema });
    let tools = json!({ "tools": [with(tool.clone(), json!({ "function": tool }))] });
    let object = json!({ "name": "f", "arguments": { "n": 1, "s": text() } });
    [xml_call("f", &[("n", "1"), ("s", &text())]), format!("<tool_call>{object}</tool_call>")]
        .map(|call| with(says(&call), tools.clone()))
}

#[test]
fn arguments_arrive_before_the_call_has_been_written() {
    let server = serve();
    for CallEvents { path, pointer, runs } in DIALECTS {
        for request in requests() {
            server.hold_after(150);
            let mut pending = server.stream(path, &request);
            assert!(pending.read_until(r#":"x""#));
            server.release();
            let response = pending.finish();
            let arguments = json!({ "n": 1, "s": text() }).to_string();
            assert_eq!(joined(&response.events(), pointer), arguments);
            assert!(response.body.contains(runs));
        }
    }
}

#[test]
fn a_call_that_is_cut_is_never_finished() {
    let server = serve();
    for CallEvents { path, runs, .. } in DIALECTS {
        for request in requests() {
            let request = with(request, json!({ "max_tokens": 200, "max_output_tokens": 200 }));
            let whole = server.post(path, &request).json(200);
            let pointers =
                ["/choices/0/message/content", "/content/0/text", "/output/0/content/0/text"];
            let text = pointers.iter().find_map(|at| whole.pointer(at)?.as_str()).unwrap();
            assert!(
                text.starts_with("<tool_call>") && !whole.to_string().contains(r#""arguments":"{"#)
            );

            let stream = server.stream(path, &request).finish();
            assert!(stream.body.contains(r#"\"n\":1"#) && !stream.body.contains(runs));
            assert!(stream.body.contains(&json!(text).to_string()));
            let last = stream.events().pop().unwrap();
            assert_eq!(last["response"]["output"].as_array().map_or(1, Vec::len), 1);
        }
    }
}

#[test]
fn a_careless_call_streams_what_was_meant_or_is_never_finished() {
    let server = serve();
    let [request, _] = requests();
    let stream =
        |path, call: &str| server.stream(path, &with(request.clone(), says(call))).finish();
    let careless = "<function=f>\n<parameter=s>\na\n<parameter=n>5.0</parameter></parameter>";
    let conflicting = xml_call("f", &[("s", "a"), ("s", "b")]);
    for CallEvents { path, pointer, runs } in DIALECTS {
        let response = stream(path, careless);
        assert_eq!(joined(&response.events(), pointer), r#"{"s":"a","n":5}"#);
        assert!(response.body.contains(runs));
        assert!(!stream(path, &conflicting).body.contains(runs));
    }
}

//! Logprobs of prompts, as evaluation harnesses ask for them, and the limit on all.

use serde_json::{Value, json};

use crate::common::client::joined;
use crate::common::parrot::LEAD;
use crate::common::{CHAT, says, serve, serve_with, with};

const COMPLETIONS: &str = "/v1/completions";

fn scoring(prompt: Value, max_tokens: usize) -> Value {
    json!({ "prompt": prompt, "echo": true, "logprobs": 1, "max_tokens": max_tokens })
}

#[test]
fn a_harness_reads_each_prompt_tokens_score_and_one_more() {
    let server = serve();
    // After `9` the model ends its turn, and that token must have its entry too.
    for (prompt, text) in [("1245", "12456"), ("1289", "1289")] {
        let request = scoring(json!([prompt.as_bytes()]), 1);
        let choice = server.post(COMPLETIONS, &request).json(200)["choices"][0].take();
        assert_eq!(choice["text"], text);
        let logprobs = &choice["logprobs"];
        assert_eq!(logprobs["text_offset"], json!([0, 1, 2, 3, 4]));
        assert!(logprobs["token_logprobs"][0].is_null() && logprobs["top_logprobs"][0].is_null());
        let rounded = |at: usize| logprobs["token_logprobs"][at].as_f64().unwrap().round() as f32;
        assert_eq!([1, 2, 3, 4].map(rounded), [0.0, -LEAD, 0.0, 0.0]);
        let is_greedy = |at: usize| {
            let top = logprobs["top_logprobs"][at].as_object().unwrap().values();
            top.map(|it| it.as_f64().unwrap()).reduce(f64::max)
                == logprobs["token_logprobs"][at].as_f64()
        };
        assert_eq!([1, 2, 3].map(is_greedy), [true, false, true]);

        let events = server.stream(COMPLETIONS, &request).finish().events();
        assert_eq!(joined(&events, "/choices/0/text"), text);
        let streamed = events.iter().flat_map(|event| {
            event["choices"][0]["logprobs"]["token_logprobs"].as_array().unwrap().clone()
        });
        assert_eq!(Value::from_iter(streamed), logprobs["token_logprobs"]);
    }
}

#[test]
fn a_prompts_scores_are_those_that_generating_it_gave() {
    let server = serve_with(|setup| {
        setup.real_weights = true;
        setup.capacity.tokens = 16;
    });
    let letters = Value::from_iter((b'a'..=b'z').map(|id| json!([id, 50])));
    let asks = json!({ "prompt": "é", "max_tokens": 40, "logprobs": 1, "logit_bias": letters });
    let written = server.post(COMPLETIONS, &asks).json(200)["choices"][0].take();
    let text = format!("é{}", written["text"].as_str().unwrap());
    let scored = server.post(COMPLETIONS, &scoring(json!(text), 0)).json(200)["choices"][0].take();
    assert_eq!(scored["text"], text);
    let column = |choice: &Value, name: &str, from: usize| -> Vec<f64> {
        let entries = &choice["logprobs"][name].as_array().unwrap()[from..];
        entries.iter().map(|it| it.as_f64().unwrap()).collect()
    };
    assert_eq!(column(&scored, "text_offset", 0)[..4], [0.0, 1.0, 1.0, 2.0]);
    let again = column(&scored, "token_logprobs", 2);
    assert_eq!(again.len(), 40);
    for (first, again) in column(&written, "token_logprobs", 0).into_iter().zip(again) {
        assert!((first - again).abs() < 1e-4, "{first} {again}");
    }
}

#[test]
fn replies_share_an_allowance_of_logprobs() {
    let server = serve_with(|setup| setup.settings.max_logprobs = 60);
    let request = with(says("abcdefgh"), json!({ "n": 4, "top_logprobs": 4 }));
    let choice = server.post(CHAT, &request).json(200)["choices"][3].take();
    assert_eq!([&choice["message"]["content"], &choice["finish_reason"]], ["abc", "length"]);
    let error = server.post(COMPLETIONS, &scoring(json!("1".repeat(30)), 1)).json(400);
    assert_eq!(error["error"]["param"], "logprobs");
}

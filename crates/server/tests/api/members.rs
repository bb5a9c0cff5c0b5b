//! Members that several dialects share, in the spellings of other servers' clients.

use serde_json::{Value, json};

use crate::common::{CHAT, MESSAGES, RESPONSES, TestServer, says, serve, serve_with, with};

const DIALECTS: [&str; 3] = [CHAT, MESSAGES, RESPONSES];

fn answer(server: &TestServer, path: &str, request: &Value) -> String {
    let reply = server.post(path, request).json(200);
    let places = ["/choices/0/message/content", "/content/0/text", "/output/0/content/0/text"];
    places.iter().find_map(|place| reply.pointer(place)?.as_str()).unwrap().into()
}

#[test]
fn limits_and_stops_apply_in_every_dialect_and_spelling() {
    let server = serve();
    let cases = [
        (json!({ "max_tokens": 2 }), "ab"),
        (json!({ "max_completion_tokens": 2, "max_tokens": 3 }), "ab"),
        (json!({ "max_output_tokens": 2 }), "ab"),
        (json!({ "n_predict": 2 }), "ab"),
        (json!({ "max_tokens": -1 }), "abcdef"),
        (json!({ "max_tokens": 1u64 << 53 }), "abcdef"),
        (json!({ "stop": "cd" }), "ab"),
        (json!({ "stop_sequences": ["cd"], "include_stop_str_in_output": true }), "abcd"),
        (json!({ "stop_token_ids": [b'c'] }), "ab"),
        (json!({ "min_tokens": 8, "logit_bias": [[b'x', 1]] }), "abcdefxx"),
        (json!({ "ignore_eos": true, "max_tokens": 7, "logit_bias": { "120": 1 } }), "abcdefx"),
        (json!({ "logit_bias": [[b'b', false], [b'x', 1]] }), "axcdef"),
    ];
    for (members, expected) in cases {
        for path in DIALECTS {
            let request = with(says("abcdef"), members.clone());
            assert_eq!(answer(&server, path, &request), expected, "{path} {members}");
        }
    }
    let request = with(says("a<think>b"), json!({ "skip_special_tokens": false }));
    assert_eq!(answer(&server, CHAT, &request), "a<think>b");
}

#[test]
fn a_reply_has_no_limit_unless_somebody_sets_one() {
    let server = serve_with(|setup| {
        setup.capacity.context = 8300;
        setup.capacity.pages = 130;
    });
    let request = json!({ "prompt": "1", "ignore_eos": true });
    assert_eq!(server.post("/v1/completions", &request).json(200)["usage"]["total_tokens"], 8300);

    let server = serve_with(|setup| setup.settings.default_max_tokens = Some(2));
    assert_eq!(answer(&server, CHAT, &says("abcdef")), "ab");
    assert_eq!(answer(&server, CHAT, &with(says("abcdef"), json!({ "max_tokens": -1 }))), "abcdef");
}

#[test]
fn sampling_members_mean_what_they_do_elsewhere() {
    let server = serve_with(|setup| setup.real_weights = true);
    let text = |members: Value| {
        let request = with(says("la la"), json!({ "max_tokens": 24, "ignore_eos": true }));
        answer(&server, CHAT, &with(request, members))
    };
    let greedy = text(json!({}));
    assert_eq!(text(json!({ "temperature": 2, "top_k": 9, "do_sample": false })), greedy);
    let penalised = text(json!({ "repetition_penalty": 0.1 }));
    assert_ne!(penalised, greedy);
    assert_eq!(text(json!({ "repeat_penalty": 0.1, "repeat_last_n": -1 })), penalised);
    assert_eq!(text(json!({ "repeat_penalty": 0.1, "repeat_last_n": 0 })), greedy);

    let drawn =
        |top_k: i32, seed: i32| text(json!({ "temperature": 2, "top_k": top_k, "seed": seed }));
    assert_eq!(drawn(0, 5), drawn(-1, 5));
    assert_ne!(drawn(0, 5), greedy);
    assert_ne!(drawn(0, -1), drawn(0, -1));
}

#[test]
fn a_missing_feature_is_refused_by_name_unless_it_is_off() {
    let server = serve();
    let usual =
        json!(["penalties", "dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]);
    let members = [
        ("typical_p", json!(1), json!(0.9)),
        ("mirostat", json!(0), json!(2)),
        ("dry_multiplier", json!(0.0), json!(0.8)),
        ("top_n_sigma", json!(-1), json!(1)),
        ("adaptive_target", json!(-1), json!(0)),
        ("samplers", usual, json!(["temperature"])),
        ("use_beam_search", json!(false), json!(true)),
        ("bad_words", json!([]), json!(["a"])),
        ("prompt_logprobs", Value::Null, json!(0)),
        ("reasoning_format", json!("auto"), json!("none")),
        ("best_of", json!(1), json!(3)),
    ];
    for (name, off, on) in members {
        for path in [CHAT, MESSAGES, RESPONSES, "/v1/completions"] {
            let prompt = (path == "/v1/completions").then_some("8");
            let ask = |value| {
                server.post(path, &with(says("x"), json!({ "prompt": prompt, name: value })))
            };
            ask(&off).json(200);
            let error = ask(&on).json(400);
            assert!(error["error"]["message"].as_str().unwrap().starts_with(name), "{error}");
        }
    }
    for path in [MESSAGES, RESPONSES] {
        server.post(path, &with(says("x"), json!({ "n": 2 }))).json(400);
    }
    let endless = json!({ "ignore_eos": true, "response_format": { "type": "json_object" } });
    assert_eq!(
        server.post(CHAT, &with(says("x"), endless)).json(400)["error"]["param"],
        "ignore_eos"
    );
}

/// What the prompt for a request says about reasoning.
#[derive(Debug, Default, PartialEq)]
struct PromptReasoning {
    /// It opens a reasoning block.
    is_on: bool,
    effort: Option<String>,
}

fn reasoning(server: &TestServer, path: &str, members: Value) -> PromptReasoning {
    let request = with(says("x"), json!({ "enable_thinking": null }));
    server.post(path, &with(request, members)).json(200);
    let prompt = server.prompt();
    let effort = prompt.split_once("Effort: ").and_then(|(_, rest)| rest.split('⟦').next());
    PromptReasoning { is_on: prompt.ends_with("⟦think⟧\n"), effort: effort.map(Into::into) }
}

#[test]
fn every_switch_turns_reasoning_off_and_on() {
    let server = serve();
    let switches = [
        ("enable_thinking", json!(false), json!(true)),
        (
            "chat_template_kwargs",
            json!({ "enable_thinking": false }),
            json!({ "enable_thinking": true }),
        ),
        ("chat_template_kwargs", json!({ "thinking": false }), json!({ "thinking": true })),
        ("thinking", json!({ "type": "disabled" }), json!({ "type": "enabled" })),
        ("thinking", json!({ "type": "between_tools" }), json!({ "type": "adaptive" })),
        ("thinking", json!(false), json!(true)),
        ("think", json!(false), json!("high")),
        ("reasoning", json!({ "enabled": false }), json!({ "enabled": true })),
        ("reasoning", json!({ "effort": "none" }), json!({ "effort": "low" })),
        ("reasoning", json!("off"), json!("on")),
        ("reasoning_effort", json!("none"), json!("low")),
    ];
    for path in DIALECTS {
        for (name, off, on) in &switches {
            assert!(!reasoning(&server, path, json!({ *name: off })).is_on, "{path} {name}");
            assert!(reasoning(&server, path, json!({ *name: on })).is_on, "{path} {name}");
        }
        for name in ["thinking_budget", "thinking_budget_tokens", "thinking_token_budget"] {
            assert!(!reasoning(&server, path, json!({ name: 0, "think": true })).is_on);
            assert!(reasoning(&server, path, json!({ name: -1, "think": true })).is_on);
        }
    }
    let hidden = json!({ "enable_thinking": true, "include_reasoning": false });
    for path in DIALECTS {
        let reply = server.post(path, &with(says("pondering</think>ok"), hidden.clone()));
        assert!(reply.body.contains("\"ok\"") && !reply.body.contains("pondering"), "{reply:?}");
    }
}

#[test]
fn the_servers_effort_serves_requests_that_name_none() {
    let server = serve_with(|setup| {
        setup.settings.default_reasoning.reasoning_effort = Some("low".parse().unwrap());
    });
    let effort = |name: &str| PromptReasoning { is_on: true, effort: Some(name.into()) };
    let off = PromptReasoning::default();
    assert_eq!(reasoning(&server, CHAT, json!({})), effort("low"));
    assert_eq!(reasoning(&server, CHAT, json!({ "reasoning_effort": "xhigh" })), effort("xhigh"));
    assert_eq!(reasoning(&server, CHAT, json!({ "enable_thinking": false })), off);
    assert_eq!(reasoning(&server, MESSAGES, json!({})), off);
    assert_eq!(
        reasoning(&server, MESSAGES, json!({ "thinking": { "type": "adaptive" } })),
        effort("low")
    );
}

#[test]
fn every_client_finds_the_context_length() {
    let server = serve();
    let places = [
        ("/v1/models", "/data/0/max_model_len"),
        ("/v1/models", "/data/0/context_length"),
        ("/v1/models", "/data/0/max_input_tokens"),
        ("/v1/models", "/data/0/meta/n_ctx_train"),
        ("/api/v0/models", "/data/0/loaded_context_length"),
        ("/props", "/default_generation_settings/n_ctx"),
    ];
    for (route, place) in places {
        assert_eq!(server.ask(&format!("GET {route}")).json(200).pointer(place).unwrap(), 4096);
    }
}

//! Speculative decoding changes how many steps a reply takes, and nothing else.

use std::sync::atomic::Ordering::SeqCst;

use serde_json::json;

use crate::common::{CHAT, ServerSetup, says, serve, serve_with, with};

const TEXT: &str = "The quick brown fox jumps over the lazy dog, and over the lazy cat.";

#[test]
fn drafts_save_steps_and_are_counted() {
    let plain = serve();
    let speculating = serve_with(ServerSetup::speculate);
    let expected = plain.post(CHAT, &says(TEXT)).json(200);
    let reply = speculating.post(CHAT, &says(TEXT)).json(200);
    assert_eq!([&reply["choices"], &reply["usage"]], [&expected["choices"], &expected["usage"]]);
    assert!(expected["timings"].get("draft_n").is_none());

    let drafted = reply["timings"]["draft_n"].as_u64().unwrap();
    let accepted = reply["timings"]["draft_n_accepted"].as_u64().unwrap();
    let saved_steps = plain.controls.steps.load(SeqCst) - speculating.controls.steps.load(SeqCst);
    assert_eq!(accepted, saved_steps as u64);
    assert!(accepted > 30 && drafted > accepted, "{reply}");
    let counted =
        ["drafted_tokens_total", "accepted_tokens_total"].map(|it| speculating.metric(it));
    assert_eq!(counted, [drafted, accepted]);
}

#[test]
fn a_reply_can_end_or_turn_among_accepted_drafts() {
    let plain = serve();
    let speculating = serve_with(ServerSetup::speculate);
    for at in 20..27 {
        for asks in [
            json!({ "max_tokens": at, "logprobs": true, "top_logprobs": 2 }),
            json!({ "stop": &TEXT[at..at + 3] }),
            json!({ "enable_thinking": true, "thinking_budget": at }),
        ] {
            let request = with(says(TEXT), asks);
            let expected = plain.post(CHAT, &request).json(200);
            let reply = speculating.post(CHAT, &request).json(200);
            assert_eq!(reply["choices"], expected["choices"], "{request}");
        }
    }
    assert!(speculating.metric("accepted_tokens_total") > 100);
}

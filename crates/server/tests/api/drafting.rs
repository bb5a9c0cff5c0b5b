//! Drafts change how many steps a reply takes, and nothing else.

use std::sync::atomic::Ordering::SeqCst;

use serde_json::json;

use crate::common::{CHAT, Setup, says, serve, serve_with, with};

const TEXT: &str = "The quick brown fox jumps over the lazy dog, and over the lazy cat.";

#[test]
fn drafts_save_steps_and_are_counted() {
    let (plain, drafting) = (serve(), serve_with(Setup::draft));
    let [expected, reply] = [&plain, &drafting].map(|it| it.post(CHAT, &says(TEXT)).json(200));
    assert_eq!([&reply["choices"], &reply["usage"]], [&expected["choices"], &expected["usage"]]);
    assert!(expected["timings"].get("draft_n").is_none());

    let [drafted, accepted] =
        ["draft_n", "draft_n_accepted"].map(|name| reply["timings"][name].as_u64().unwrap());
    let [all, fewer] = [&plain, &drafting].map(|it| it.controls.steps.load(SeqCst) as u64);
    assert_eq!(accepted, all - fewer);
    assert!(accepted > 30 && drafted > accepted, "{reply}");
    let counted = ["drafted_tokens_total", "accepted_tokens_total"].map(|it| drafting.metric(it));
    assert_eq!(counted, [drafted, accepted]);
}

#[test]
fn a_reply_can_end_or_turn_among_accepted_drafts() {
    let (plain, drafting) = (serve(), serve_with(Setup::draft));
    for at in 20..27 {
        for asks in [
            json!({ "max_tokens": at, "logprobs": true, "top_logprobs": 2 }),
            json!({ "stop": &TEXT[at..at + 3] }),
            json!({ "enable_thinking": true, "thinking_budget": at }),
        ] {
            let request = with(says(TEXT), asks);
            let [expected, reply] = [&plain, &drafting].map(|it| it.post(CHAT, &request).json(200));
            assert_eq!(reply["choices"], expected["choices"], "{request}");
        }
    }
    assert!(drafting.metric("accepted_tokens_total") > 100);
}

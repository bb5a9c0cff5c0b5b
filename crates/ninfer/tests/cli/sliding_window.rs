//! A model whose sliding window is shorter than its positions runs within that window.

use serde_json::Value;

use crate::{Home, words};

const REFUSAL: &str = "its window of 64 tokens is shorter than the context of";

/// With a Llama of 512 positions and a window of 64 in the folder `model`.
pub(crate) fn home() -> Home {
    let home = Home::new();
    home.copy_checkpoint("llama");
    let mut config: Value = serde_json::from_slice(&home.read("model/config.json")).unwrap();
    config["sliding_window"] = 64.into();
    home.write("model/config.json", config.to_string());
    home
}

#[test]
fn the_default_context_is_the_window_and_the_log_says_why() {
    let home = home();
    let line = "model --prompt Mira --greedy --print-token-ids --spec none";
    let answer = home.compute(line);
    let chat = home.feed(&words("chat model --backend cpu --max-new 2"), "Mira\n").succeeded();
    for outcome in [&answer, &chat] {
        let reason = "64 tokens, the model's sliding window, past which it cannot be run";
        assert_eq!(outcome.said("context: "), [reason], "{outcome:#?}");
    }
    assert_eq!(home.compute(&format!("{line} --max-context 64")).replies(), answer.replies());
    home.compute(&format!("{line} --max-new 2"));
}

#[test]
fn a_longer_context_is_refused_by_the_flag_that_sets_it() {
    let home = home();
    home.write("long.txt", "Mira found nails. ".repeat(50));
    for (line, remedy) in [
        ("model --prompt Mira --max-context 65", "give --max-context 64"),
        ("chat model --max-context 65", "give --max-context 64"),
        ("serve model --port 0 --max-context 65", "give --max-context 64"),
        ("perplexity model --text long.txt --context 65", "lower --context"),
        ("bench model", "lower --prefill"),
    ] {
        let outcome = home.run(&format!("{line} --backend cpu"));
        assert!(outcome.stderr.contains(REFUSAL), "{outcome:#?}");
        outcome.refused(remedy);
    }
    home.run("inspect model --max-context 65").refused(REFUSAL);
    home.run("model --prompt-file long.txt --backend cpu").refused("context is 64 with the answer");
}

#[test]
fn the_other_commands_stay_within_the_window() {
    let home = home();
    assert_eq!(home.run("inspect model --json").succeeded().json()["memory"]["context"], 64);
    home.compute("bench model --prefill 63 --decode 4 --repeat 1");

    home.write("long.txt", "Mira found nails. ".repeat(50));
    home.compute("perplexity model --text long.txt --output scores");
    let report: Value = serde_json::from_slice(&home.read("scores/report.json")).unwrap();
    assert_eq!(report["execution"]["context_tokens"], 64);
    assert_eq!(report["execution"]["stride_tokens"], 32);
}

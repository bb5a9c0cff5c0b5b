//! Conversations, fed through a pipe.

use crate::{Home, RunOutput, words};

fn chat(flags: &str, turns: &str) -> RunOutput {
    let line = format!("chat TINY --backend cpu --threads 1 --greedy --print-token-ids {flags}");
    Home::new().feed(&words(&line), turns)
}

/// What a turn's report says of its prompt.
struct Prefill {
    tokens: usize,
    cached: usize,
}

fn prefills(outcome: &RunOutput) -> Vec<Prefill> {
    let mut prefills = Vec::new();
    for report in outcome.said("prefill: ") {
        let mut numbers = report.split([' ', '(']).filter_map(|word| word.parse().ok());
        prefills.push(Prefill { tokens: numbers.next().unwrap(), cached: numbers.next().unwrap() });
    }
    prefills
}

#[test]
fn later_turns_keep_the_history_and_reuse_its_cache() {
    let outcome = chat("--max-new 6", &format!("{}\nand then?\n", "long ".repeat(40))).succeeded();
    let [first, second] = &prefills(&outcome)[..] else { panic!("{outcome:#?}") };
    assert_eq!(first.cached, 0, "{outcome:#?}");
    assert!(second.tokens > first.tokens && second.cached > 200, "{outcome:#?}");
}

#[test]
fn clear_starts_over_and_exit_leaves() {
    let turns = "\u{feff}hi\r\n\r\nhi\r\n/clear\r\nhi\r\n/exit\r\nunread\r\n";
    let outcome = chat("--max-new 6 --system brief --spec none", turns).succeeded();
    let replies = outcome.replies();
    let prefills = prefills(&outcome);
    assert_eq!(replies.len(), 3, "{outcome:#?}");
    assert_eq!(replies[0], replies[2]);
    assert_eq!(prefills[0].tokens, prefills[2].tokens);
    assert!(prefills[1].tokens > prefills[0].tokens);
}

#[test]
fn a_turn_past_the_context_is_refused() {
    chat("--max-context 100", &"x".repeat(100)).refused("the context holds 100");
}

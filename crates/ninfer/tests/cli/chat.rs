//! Conversations, fed through a pipe.

use crate::{Home, Outcome, words};

fn chat(flags: &str, turns: &str) -> Outcome {
    let line = format!("chat TINY --backend cpu --threads 1 --greedy --print-token-ids {flags}");
    Home::new().feed(&words(&line), turns)
}

/// Each turn's prompt tokens, and how many of them were cached.
fn prompts(outcome: &Outcome) -> Vec<(usize, usize)> {
    let reports = outcome.stderr.lines().filter_map(|line| line.strip_prefix("prefill: "));
    let counts = reports.map(|report| {
        let mut numbers = report.split([' ', '(']).filter_map(|word| word.parse().ok());
        (numbers.next().unwrap(), numbers.next().unwrap())
    });
    counts.collect()
}

#[test]
fn later_turns_keep_the_history_and_reuse_its_cache() {
    let outcome = chat("--max-new 6", &format!("{}\nand then?\n", "long ".repeat(40))).succeeded();
    let [(first, 0), (second, cached)] = prompts(&outcome)[..] else { panic!("{outcome:#?}") };
    assert!(second > first && cached > 200, "{outcome:#?}");
}

#[test]
fn clear_starts_over_and_exit_leaves() {
    let turns = "\u{feff}hi\r\n\r\nhi\r\n/clear\r\nhi\r\n/exit\r\nunread\r\n";
    let outcome = chat("--max-new 6 --system brief", turns).succeeded();
    let (replies, prompts) = (outcome.replies(), prompts(&outcome));
    assert_eq!(replies.len(), 3, "{outcome:#?}");
    assert_eq!((&replies[0], prompts[0].0), (&replies[2], prompts[2].0));
    assert!(prompts[1].0 > prompts[0].0);
}

#[test]
fn a_turn_past_the_context_is_refused() {
    chat("--max-context 100", &"x".repeat(100)).refused("the context holds 100");
}

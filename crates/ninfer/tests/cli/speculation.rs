//! Speculative decoding, on the trained checkpoints.

use crate::{Home, RunOutput, checkpoint, words};

pub(crate) const STORY: &str =
    "Ines found 65 old nails at the mill and told Noor. Noor counted 65 nails and gave them back.";
pub(crate) const DRAFTERS: [&str; 3] =
    ["--spec mtp", "--spec mtp --draft-tokens 5 --lm-head-draft", "--spec ngram"];

fn run(start: &[&str], flags: &str, input: &str) -> RunOutput {
    let flags = format!("--max-new 60 --print-token-ids --backend cpu --threads 1 {flags}");
    Home::new().feed(&[start, &words(&flags)].concat(), input)
}

fn accepted(outcome: &RunOutput) -> usize {
    let counts = outcome.stderr.split("drafts: ").skip(1);
    counts.map(|rest| rest.split(' ').next().unwrap().parse::<usize>().unwrap()).sum()
}

#[test]
fn drafts_change_no_token_of_an_answer_or_a_chat() {
    let dense = checkpoint("qwen3.5");
    let moe = checkpoint("qwen3.5-moe");
    let turns = format!("{STORY}\n{STORY}\n");
    for (start, input, sampling) in [
        (&[&dense, "--prompt", STORY][..], "", "--greedy"),
        (&[&dense, "--prompt", STORY], "", "--seed 1"),
        (&["chat", &moe], &turns, "--greedy"),
    ] {
        let plain = run(start, sampling, input).succeeded();
        assert_eq!(accepted(&plain), 0);
        for drafter in DRAFTERS {
            let drafted = run(start, &format!("{sampling} {drafter}"), input).succeeded();
            assert_eq!(drafted.replies(), plain.replies(), "{drafter} {sampling}");
            assert!(accepted(&drafted) > 0, "{drafted:#?}");
        }
    }
}

#[test]
fn a_model_without_an_mtp_head_is_pointed_to_ngrams() {
    run(&[&checkpoint("llama"), "--prompt", STORY], "--spec mtp", "").refused("--spec ngram");
}

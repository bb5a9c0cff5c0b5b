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
        let plain = run(start, &format!("{sampling} --spec none"), input).succeeded();
        assert_eq!(accepted(&plain), 0);
        for drafter in DRAFTERS {
            let drafted = run(start, &format!("{sampling} {drafter}"), input).succeeded();
            assert_eq!(drafted.replies(), plain.replies(), "{drafter} {sampling}");
            assert!(accepted(&drafted) > 0, "{drafted:#?}");
        }
    }
}

#[test]
fn the_log_says_what_drafts_unasked() {
    let said = |model: &str, flags| {
        let outcome = run(&[model, "--prompt", "Ines"], flags, "").succeeded();
        let line = outcome.stderr.lines().find_map(|line| line.split_once("speculation: "));
        line.map(|(_, rest)| rest.to_owned())
    };
    let (with_head, without) = (checkpoint("qwen3.5"), checkpoint("llama"));
    let both = "the MTP head and n-grams, up to 7 drafts where they pay";
    assert_eq!(said(&with_head, "--greedy").unwrap(), both);
    assert_eq!(
        said(&without, "--draft-tokens 2").unwrap(),
        "n-grams, up to 2 drafts where they pay"
    );
    assert_eq!(said(&with_head, "--spec mtp").unwrap(), "the MTP head, up to 3 drafts");
    assert_eq!(said(&with_head, "--spec none"), None);
}

#[test]
fn a_ggufs_head_is_used_unasked_and_a_damaged_one_is_left_out() {
    let gguf = |name| std::fs::read(checkpoint(&format!("../gguf/{name}.gguf"))).unwrap();
    let home = Home::new();
    let run =
        |flags| home.run(&format!("model.gguf --prompt Ines --max-new 4 --backend cpu{flags}"));
    home.write("model.gguf", gguf("qwen3.5"));
    assert!(run("").succeeded().stderr.contains("speculation: the MTP head and n-grams"));

    home.write("model.gguf", gguf("qwen3.5-vision"));
    home.write("mtp-model.gguf", &gguf("qwen3.5")[..1000]);
    let said = run("").succeeded().stderr;
    assert!(
        said.contains("n-grams, up to 7 drafts where they pay; the MTP head is left out: "),
        "{said}"
    );
    run(" --spec mtp").refused("MTP head");
}

#[test]
fn a_model_without_an_mtp_head_is_pointed_to_ngrams() {
    run(&[&checkpoint("llama"), "--prompt", STORY], "--spec mtp", "").refused("--spec ngram");
}

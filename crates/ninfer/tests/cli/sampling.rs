//! Which sampling settings are in force, and where they come from.

use serde_json::{Value, json};

use crate::{Home, RunOutput, words};

/// A checkpoint in the folder `model`, with a template that thinks unless it is told not to.
fn model(family: &str, generation: &Value) -> Home {
    let home = Home::new();
    home.copy_checkpoint(family);
    home.write("model/generation_config.json", generation.to_string());
    home.write("model/chat_template.jinja", "{{ messages[0].content }}{{ '' if enable_thinking }}");
    home
}

fn ask(home: &Home, flags: &str) -> RunOutput {
    home.compute(
        format!("model --prompt Mira --max-new 60 --spec none --print-token-ids {flags}")
            .trim_end(),
    )
}

#[test]
fn each_setting_is_the_flags_or_the_files_or_the_presets() {
    let thinking = json!({ "temperature": 0.6, "top_p": 0.95, "top_k": 20, "do_sample": true });
    let tuned = json!({ "temperature": 1.5, "top_k": 0, "min_p": 0.1, "repetition_penalty": 1.1 });
    let tuned_rest = "top-p 0.8, min-p 0.1, repetition penalty 1.1";
    let unsampled = json!({ "do_sample": false, "top_k": 1 });
    for (family, file, flags, expected) in [
        ("llama", &json!({}), "", "temperature 0.7, top-k 20, top-p 0.8"),
        ("qwen3.5-moe", &json!({}), "", "temperature 1, top-k 20, top-p 0.95"),
        ("qwen3.5", &json!({}), "--no-thinking", "temperature 0.7, top-k 20, top-p 0.8"),
        ("qwen3.5", &json!({}), "--no-thinking --temperature 0", "greedy"),
        ("qwen3.5", &thinking, "", "temperature 0.6, top-k 20, top-p 0.95"),
        ("qwen3.5", &thinking, "--no-thinking", "temperature 0.7, top-k 20, top-p 0.8"),
        ("qwen3", &thinking, "", "temperature 0.6, top-k 20, top-p 0.95"),
        ("qwen3", &thinking, "--no-thinking", "temperature 0.7, top-k 20, top-p 0.8"),
        ("qwen3", &thinking, "--top-k -1", "temperature 0.6, top-k off, top-p 0.95"),
        ("qwen3", &tuned, "--no-thinking", &format!("temperature 1.5, top-k off, {tuned_rest}")),
        ("llama", &tuned, "--top-k 5", &format!("temperature 1.5, top-k 5, {tuned_rest}")),
        ("qwen3", &tuned, "--greedy", "greedy"),
        ("qwen3", &tuned, "--greedy --repeat-penalty 1.3", "greedy, repetition penalty 1.3"),
        ("qwen3", &unsampled, "--no-thinking", "greedy"),
        ("llama", &unsampled, "--temperature 2", "temperature 2, top-k 20, top-p 0.8"),
    ] {
        let outcome = ask(&model(family, file), flags);
        assert_eq!(outcome.said("sampling: "), [expected], "{family} {file} {flags}");
    }
}

#[test]
fn temperature_zero_is_a_plain_argmax() {
    let home = model("qwen3.5-moe", &json!({}));
    let argmax = ask(&home, "--greedy").replies();
    assert_eq!(ask(&home, "--temperature 0").replies(), argmax);
    assert_ne!(ask(&home, "--temperature 0 --presence-penalty 1.5").replies(), argmax);
}

#[test]
fn the_files_repetition_penalty_is_the_flags() {
    let home = model("llama", &json!({ "do_sample": false, "repetition_penalty": 5 }));
    let plain = ask(&home, "--greedy").replies();
    let penalised = ask(&home, "").replies();
    assert_ne!(penalised, plain);
    assert_eq!(
        ask(&home, "--greedy --repetition-penalty 5 --repeat-last-n -1").replies(),
        penalised
    );
    assert_eq!(ask(&home, "--repetition-penalty 1").replies(), plain);
    assert_eq!(ask(&home, "--repeat-last-n 0").replies(), plain);
}

#[test]
fn a_setting_that_is_not_applied_gets_one_warning() {
    let home = model("llama", &json!({ "no_repeat_ngram_size": 3 }));
    let outcome = home.feed(&words("chat model --backend cpu --max-new 2"), "a\nb\n").succeeded();
    assert_eq!(outcome.said("warning: the model's no_repeat_ngram_size").len(), 1, "{outcome:#?}");
    assert_eq!(outcome.said("sampling: ").len(), 1, "{outcome:#?}");
}

#[test]
fn runs_differ_and_the_reported_seed_repeats_one() {
    let home = Home::new();
    for (command, input) in [("TINY", "hi"), ("chat TINY", "hi\nmore\n")] {
        let run = |more: &str| {
            let flags = "--backend cpu --threads 1 --max-new 30 --temperature 2 --print-token-ids";
            home.feed(&words(&format!("{command} {flags} --spec none{more}")), input).succeeded()
        };
        let first = run("");
        assert_ne!(run("").replies(), first.replies());
        let seed = first.said("seed: ")[0];
        assert_eq!(run(&format!(" --seed {seed}")).replies(), first.replies());
    }
}

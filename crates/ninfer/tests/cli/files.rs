//! `convert`, `inspect` and `pull`.

use crate::Home;

#[test]
fn a_converted_model_is_repeatable_and_answers_as_its_source_does() {
    let home = Home::new();
    home.run("convert synthetic:tiny-moe -o wide.ninfer").succeeded();
    for name in ["a", "b", "b"] {
        home.run(&format!("convert wide.ninfer --quantize Q4 -o {name}.ninfer")).succeeded();
    }
    assert!(home.read("a.ninfer") == home.read("b.ninfer"));
    let flags = "--prompt hi --greedy --max-new 12 --print-token-ids --spec none";
    let source = home.compute(&format!("wide.ninfer --quantize q4 {flags}"));
    assert_eq!(home.compute(&format!("a.ninfer {flags}")).replies(), source.replies());
}

#[test]
fn convert_replaces_only_another_ninfer_file() {
    let home = Home::new();
    home.write("notes.txt", "mine");
    home.run("convert TINY -o notes.txt").refused("notes.txt exists");
    assert_eq!(home.read("notes.txt"), b"mine");
    home.run("convert TINY -o a.ninfer").succeeded();
    home.run("convert a.ninfer --quantize q4 -o ./a.ninfer").refused("is being converted");
    home.run("convert TINY -o out.gguf").refused("named as another kind");
    home.run("convert TINY -o absent/a.ninfer").refused("absent");
}

#[test]
fn a_model_without_its_tokenizer_is_not_converted() {
    let home = Home::new();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/data/checkpoints/qwen3");
    for name in ["config.json", "model.safetensors"] {
        home.write(&format!("bare/{name}"), std::fs::read(format!("{source}/{name}")).unwrap());
    }
    home.run("convert bare -o out.ninfer").refused("bare: the model has no tokenizer.json");
    assert!(!home.has("out.ninfer"));
}

#[test]
fn a_file_cut_short_is_refused_by_every_command() {
    let home = Home::new();
    home.run("convert TINY -o whole.ninfer").succeeded();
    let whole = home.read("whole.ninfer");
    home.write("cut.ninfer", &whole[..whole.len() / 2]);
    home.run("cut.ninfer --prompt hi --backend cpu").refused("cut.ninfer");
    home.run("inspect cut.ninfer").refused("cut.ninfer");
    home.run("convert cut.ninfer -o out.ninfer").refused("cut.ninfer");
    assert!(!home.has("out.ninfer"));
}

#[test]
fn inspect_gives_the_memory_for_a_context() {
    let home = Home::new();
    let line = "inspect synthetic:qwen3.6-27b --quantize q4 --max-context 8192";
    let memory = &home.run(&format!("{line} --json")).succeeded().json()["memory"];
    // 16 attention layers, each with keys and values for 4 heads of 256 two-byte numbers.
    assert_eq!(memory["kv_bytes"], 8192 * 16 * 2 * 4 * 256 * 2);
    assert!((13 << 30..20 << 30).contains(&memory["total_bytes"].as_u64().unwrap()), "{memory}");
    assert!(home.run(line).succeeded().stdout.contains("512.00 MiB"));
}

#[test]
fn pull_says_what_it_lacks() {
    let home = Home::new();
    home.run("pull owner/name").refused("hf:OWNER/NAME");
    home.run("pull hf:owner/name").refused("HF_HUB_OFFLINE");
}

//! The plans that `inspect` shows, which need no card.

use serde_json::Value;

use crate::Home;

fn inspect(flags: &str) -> Value {
    let line = format!("inspect synthetic:qwen3.6-27b --quantize q4 --json {flags}");
    Home::new().run(&line).succeeded().json()
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

#[test]
fn a_given_size_is_planned_for_with_the_cards_own_footprint() {
    let report = inspect("--gpu-memory 11GiB --threads 8");
    let placement = &report["placement"];
    assert_eq!(placement["context"], 32_768);
    assert!((10 << 30..11 << 30).contains(&number(&placement["devices"][0]["bytes"])));
    assert!(number(&placement["host"]["mlp_bytes"]) > 0, "{placement}");

    let report = inspect("--gpu-memory 24GiB --max-context 8192");
    assert_eq!(report["memory"]["total_bytes"], report["placement"]["devices"][0]["bytes"]);
    assert!(number(&report["memory"]["overhead_bytes"]) > 0 && report["refusal"].is_null());
}

#[test]
fn a_card_that_is_named_twice_shares_its_cap() {
    let bytes = |devices: &str| {
        let report = inspect(&format!("--gpu-memory 12GiB --device 5 --device {devices}"));
        let stages = report["placement"]["devices"].as_array().unwrap();
        assert_eq!(stages.len(), 2);
        stages.iter().map(|stage| number(&stage["bytes"])).sum::<u64>()
    };
    assert!(bytes("0,0") <= 12 << 30 && bytes("0,1") > 16 << 30);
}

#[test]
fn a_model_that_cannot_run_is_still_described() {
    let report = inspect("--gpu-memory 1GiB");
    assert!(report["placement"].is_null() && report["memory"].is_object());
    assert!(report["refusal"].as_str().unwrap().contains("MiB short"), "{report}");
}

#[test]
fn weights_that_leave_only_for_the_context_come_with_advice() {
    let advice = |flags: &str| {
        let line = format!("inspect synthetic:qwen3.6-27b --quantize q4 --gpu-memory 15GiB{flags}");
        Home::new().run(&line).succeeded().stdout.matches("keeps them on the card").count()
    };
    assert_eq!([advice(""), advice(" --max-context 32768")], [1, 0]);
}

#[test]
fn a_given_step_makes_the_total_without_overhead_the_same_on_every_back_end() {
    let packed = |flags: &str| {
        let memory =
            &inspect(&format!("--prefill-chunk 1024 --max-context 4096 {flags}"))["memory"];
        number(&memory["total_bytes"]) - number(&memory["overhead_bytes"])
    };
    assert_eq!(packed("--gpu-memory 24GiB"), packed("--backend cpu"));
}

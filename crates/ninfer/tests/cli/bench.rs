//! What `bench` runs and prints. No speed is asserted.

use serde_json::Value;

use crate::Home;

fn reports(home: &Home, flags: &str) -> Vec<Value> {
    let printed = home.compute(&format!("bench TINY --json {flags}")).stdout;
    printed.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn bench_prints_one_object_whose_rates_agree() {
    let home = Home::new();
    let line = "bench TINY --json --repeat 1 --prefill 70 --decode 4";
    let bytes_per_token = |flags: &str| {
        let report = home.compute(&format!("{line} {flags}")).json();
        let number = |name: &str| report[name].as_f64().unwrap();
        assert!(number("prefill_tok_s").is_normal(), "{report}");
        1e9 * number("decode_gb_s") / number("decode_tok_s")
    };
    let file = home.run("inspect TINY --json").json();
    let per_position = file["memory"]["kv_bytes_per_token"].as_f64().unwrap();
    let alone = bytes_per_token("--depth 0");
    assert!((bytes_per_token("--depth 100") - alone - 100.0 * per_position).abs() < 1.0);
    assert!(bytes_per_token("--batch 3") < alone);
    assert!(home.compute(&format!("{line} --prefill 0")).json()["prefill_tok_s"].is_null());
}

#[test]
fn lists_give_a_line_for_each_batch_and_depth() {
    let all =
        reports(&Home::new(), "--repeat 1 --prefill 9 --decode 3 --batch 2,1 --depth 70,0,130");
    let points: Vec<_> = all.iter().map(|it| format!("{}@{}", it["batch"], it["depth"])).collect();
    assert_eq!(points, ["2@70", "2@0", "2@130", "1@70", "1@0", "1@130"]);
    for report in all {
        let number = |name: &str| report[name].as_f64().unwrap();
        let sequences = number("step_ms") * number("decode_tok_s") / 1e3;
        assert!((sequences - number("batch")).abs() < 1e-6, "{report}");
    }
}

#[test]
fn every_timed_step_verifies_all_its_drafts() {
    for kind in ["ngram", "mtp"] {
        let flags = "--prefill 0 --decode 9 --repeat 2 --batch 1,2 --depth 0,70 --draft-tokens 3";
        for report in reports(&Home::new(), &format!("{flags} --spec {kind}")) {
            assert_eq!(report["drafts_per_step"], 3.0, "{report}");
            assert!(report["decode_tok_s"].is_null(), "{report}");
        }
    }
}

#[test]
fn it_speculates_only_when_asked() {
    let home = Home::new();
    let memory = |flags| {
        let report = reports(&home, &format!("--prefill 0 --decode 9 --repeat 1{flags}")).remove(0);
        assert!(report["decode_tok_s"].is_number(), "{report}");
        report["weight_bytes"].as_u64().unwrap()
    };
    assert!(memory("") == memory(" --spec none") && memory("") < memory(" --spec auto"));
    home.run("bench TINY --draft-tokens 2").refused("needs --spec");
}

#[test]
fn every_request_is_served_to_its_length() {
    let home = Home::new();
    let report = reports(&home, "--requests 7 --batch 3 --prefill 1 --decode 1").remove(0);
    for rate in ["prompt_tok_s", "output_tok_s"] {
        let tokens = report[rate].as_f64().unwrap() * report["seconds"].as_f64().unwrap();
        assert_eq!(tokens.round(), 7.0, "{report}");
    }
    assert!(report["token_gap_ms"]["p50"].is_null(), "{report}");
    let report = reports(&home, "--requests 20 --batch 3 --prefill 3 --decode 3").remove(0);
    assert!(report["token_gap_ms"]["p99"].is_number(), "{report}");
    home.run("bench TINY --requests 2 --decode 0").refused("above 0");
}

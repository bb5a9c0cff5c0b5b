//! The shape of what `bench` and `doctor` print. No speed is asserted.

use crate::Home;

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
fn doctor_describes_the_build_and_the_chosen_path() {
    let report = Home::new().compute("doctor --json --cpu-isa portable").json();
    assert_eq!(report["build"]["version"], env!("CARGO_PKG_VERSION"));
    assert!(report["cpu"]["isas"].as_array().unwrap().contains(&"portable".into()));
    assert!(report["backend"]["description"].as_str().unwrap().contains("portable"), "{report}");
}

//! Scoring texts and corpora.

use serde_json::{Value, json};

use crate::Home;

const TEXT: &str = "The tide came in.\nIt went out again, as tides do.\n";

fn report(home: &Home, flags: &str) -> Value {
    let folder = (0..).map(|n| format!("out{n}")).find(|name| !home.has(name)).unwrap();
    let outcome = home.compute(&format!("perplexity TINY --output {folder} {flags}"));
    let report: Value =
        serde_json::from_slice(&home.read(&format!("{folder}/report.json"))).unwrap();
    let mean = format!("{:.6}", report["overall"]["mean_nll"].as_f64().unwrap());
    assert!(outcome.stdout.lines().any(|row| row.starts_with("overall") && row.contains(&mean)));
    report
}

fn total(score: &Value) -> f64 {
    score["total_nll"].as_f64().unwrap()
}

#[test]
fn each_window_starts_from_empty_state() {
    let home = Home::new();
    home.write("all.txt", &TEXT[..30]);
    let report_of_all = report(&home, "--text all.txt --context 16 --stride 8");
    assert_eq!(report_of_all["overall"]["scored_tokens"], 29);
    let windows = report_of_all["streams"][0]["windows"].as_array().unwrap();
    let members = ["input_begin", "input_end", "target_begin", "first_target"];
    let bounds: Vec<_> = windows.iter().map(|window| members.map(|it| &window[it])).collect();
    assert_eq!(json!(bounds), json!([[0, 16, 1, 1], [8, 24, 16, 8], [14, 30, 24, 10]]));

    home.write("seen.txt", &TEXT[8..16]);
    home.write("second.txt", &TEXT[8..24]);
    let alone = |name: &str| total(&report(&home, &format!("--text {name}"))["overall"]);
    assert!((alone("second.txt") - alone("seen.txt") - total(&windows[1])).abs() < 0.05);
}

#[test]
fn a_text_scores_the_same_however_it_was_saved() {
    let home = Home::new();
    home.write("plain.txt", TEXT);
    home.write("windows.txt", format!("\u{feff}{}", TEXT.replace('\n', "\r\n")));
    let overall = |name: &str| report(&home, &format!("--text {name}"))["overall"].take();
    assert_eq!(overall("windows.txt"), overall("plain.txt"));
}

fn manifest(path: &str, full: &[&str]) -> String {
    let streams = json!([
        { "id": "a", "domain": "prose", "path": path, "licence": "ignored" },
        { "id": "b", "domain": "code", "path": "texts/b.txt" },
        { "id": "c", "domain": "prose", "path": "texts/b.txt" },
    ]);
    json!({ "corpus_id": "ours", "streams": streams, "modes": { "quick": ["b"], "full": full } })
        .to_string()
}

#[test]
fn a_corpus_is_weighted_by_token() {
    let home = Home::new();
    home.write("corpus/a.txt", TEXT);
    home.write("corpus/texts/b.txt", "x = 1");
    home.write("corpus/m.json", manifest("a.txt", &["a", "b", "c"]));
    let full = report(&home, "--corpus corpus/m.json");
    let tokens = TEXT.len() - 1 + 4 + 4;
    assert_eq!(full["overall"]["scored_tokens"], tokens);
    assert_eq!(full["domains"][0]["scored_tokens"], tokens - 4);
    let sum: f64 = full["streams"].as_array().unwrap().iter().map(total).sum();
    let perplexity = full["overall"]["perplexity"].as_f64().unwrap();
    assert!((perplexity.ln() - sum / tokens as f64).abs() < 1e-9);
    assert_eq!(report(&home, "--corpus corpus/m.json --quick")["overall"]["scored_tokens"], 4);
}

#[test]
fn bad_input_is_refused_before_anything_is_written() {
    let home = Home::new();
    home.write("texts/b.txt", TEXT);
    for (flag, bytes, cause) in [
        ("--text", &b""[..], "is empty"),
        ("--text", b"x", "too short"),
        ("--text", b"caf\xe9", "not UTF-8 at byte 3"),
        ("--text", b"h\0i\0", "NUL"),
        ("--corpus", b"{", "line 1"),
        ("--corpus", manifest("../a.txt", &["a"]).as_bytes(), "may not contain `..`"),
        ("--corpus", manifest("absent.txt", &["a"]).as_bytes(), "cannot read absent.txt"),
        ("--corpus", manifest("a.txt", &["z"]).as_bytes(), "no stream has the id \"z\""),
        ("--corpus", manifest("a.txt", &["b", "b"]).as_bytes(), "twice"),
    ] {
        home.write("input", bytes);
        home.run(&format!("perplexity TINY --backend cpu {flag} input")).refused(cause);
        assert!(!home.has("profiles"));
    }
    home.run("perplexity TINY --text texts/b.txt --output texts").refused("texts is not empty");
    home.run("perplexity TINY --text texts/b.txt --context 8 --stride 8").refused("--stride 8");
}

/// Every member of `kept` is in `now`, with the same type, and with the same value if it is a count.
fn assert_keeps(kept: &Value, now: &Value, path: &str) {
    match (kept, now) {
        (Value::Object(kept), Value::Object(now)) => {
            for (name, member) in kept {
                let path = format!("{path}/{name}");
                assert_keeps(member, now.get(name).expect(&path), &path);
            }
        }
        (Value::Array(kept), Value::Array(now)) => {
            assert_eq!(kept.len(), now.len(), "{path}");
            for (kept, now) in kept.iter().zip(now) {
                assert_keeps(kept, now, path);
            }
        }
        // Times, rounding and the device's description vary with the machine.
        (Value::String(_), Value::String(_)) if path == "/execution/backend" => {}
        _ if kept.is_f64() => assert!(now.is_f64(), "{path}"),
        _ => assert_eq!(kept, now, "{path}"),
    }
}

#[test]
fn a_report_has_all_that_a_kept_one_of_version_1_has() {
    let kept = serde_json::from_str(include_str!("../data/perplexity-report-1.json")).unwrap();
    let home = Home::new();
    home.write("all.txt", TEXT);
    assert_keeps(&kept, &report(&home, "--text all.txt --context 32 --stride 16"), "");
}

//! Tool calls, parsed as they stream.

use ninfer_chat::{CallStream, Segment, Tool};
use serde_json::json;

/// Text as it is, and each call as `«name arguments»`.
fn read(pieces: &[&str], ended: bool) -> String {
    let parameters = json!({
        "properties": {
            "s": { "type": "string" },
            "n": { "anyOf": [{ "type": "integer" }, { "type": "null" }] },
            "o": { "$ref": "#/$defs/o" },
            "maybe": { "type": ["string", "null"] },
            "loop": { "$ref": "#/properties/loop" },
        },
        "$defs": { "o": { "properties": {} } },
    });
    let tool = Tool { name: "f".into(), description: None, parameters, strict: false };
    let mut stream = CallStream::new([tool].into());
    let mut segments: Vec<_> = pieces.iter().flat_map(|piece| stream.push(piece)).collect();
    segments.extend(stream.finish(ended));
    let shown = segments.into_iter().map(|segment| match segment {
        Segment::Text(text) => text,
        Segment::Call(call) => format!("«{} {}»", call.name, json!(call.arguments)),
    });
    shown.collect()
}

#[track_caller]
fn assert_reads(text: &str, expected: &str) {
    for (at, _) in text.char_indices() {
        assert_eq!(read(&[&text[..at], &text[at..]], true), expected);
    }
}

fn xml(arguments: &[(&str, &str)]) -> String {
    let parts =
        arguments.iter().map(|(key, it)| format!("<parameter={key}>\n{it}\n</parameter>\n"));
    format!("<tool_call>\n<function=f>\n{}</function>\n</tool_call>", parts.collect::<String>())
}

#[test]
fn xml_values_are_typed_by_their_schemas() {
    let cases = [
        ("s", "\n 7 \n", r#"{"s":"\n 7 \n"}"#),
        ("s", "", r#"{"s":""}"#),
        ("s", "null", r#"{"s":"null"}"#),
        (
            "s",
            "</parameter> é </function></tool_call>",
            r#"{"s":"</parameter> é </function></tool_call>"}"#,
        ),
        ("n", " 7", r#"{"n":7}"#),
        ("n", "None", r#"{"n":null}"#),
        ("n", "seven", r#"{"n":"seven"}"#),
        ("n", "", "{}"),
        ("o", r#"{"z": 1, "a": [true]}"#, r#"{"o":{"z":1,"a":[true]}}"#),
        ("maybe", "null", r#"{"maybe":null}"#),
        ("loop", "7", r#"{"loop":"7"}"#),
        ("undeclared", "7", r#"{"undeclared":"7"}"#),
    ];
    for (key, value, arguments) in cases {
        assert_reads(&xml(&[(key, value)]), &format!("«f {arguments}»"));
    }
}

#[test]
fn json_calls_are_read_and_mended() {
    let cases = [
        (r#"{"name": "f", "arguments": {"s": "}\"\\", "n": 1}}"#, r#"{"s":"}\"\\","n":1}"#),
        (r#"{"arguments": "{\"n\": \"1\"}", "name": "f"}"#, r#"{"n":1}"#),
        (
            "{\"name\": \"f\", \"parameters\": {\"s\": \"a\n</tool_call>\"}}",
            r#"{"s":"a\n</tool_call>"}"#,
        ),
        (r#"{"name": "f", "arguments": {"s": 5}}"#, r#"{"s":"5"}"#),
        (r#"{"name": "f"}"#, "{}"),
    ];
    for (call, arguments) in cases {
        assert_reads(
            &format!("Ok <<tool_call>\n{call}\n</tool_call>\n"),
            &format!("Ok <«f {arguments}»"),
        );
        assert_reads(&format!("<tool_call>{call}"), &format!("«f {arguments}»"));
    }
}

#[test]
fn tags_may_be_missing_at_either_end() {
    let call = xml(&[("n", "1")]);
    let bare = call.trim_start_matches("<tool_call>\n").trim_end_matches("</tool_call>");
    assert_reads(&format!("A\n\n{bare}{call}\nB"), "A«f {\"n\":1}»«f {\"n\":1}»\nB");
    let open = bare.trim_end_matches("</function>\n");
    assert_reads(open, "«f {\"n\":1}»");
    assert_eq!(read(&[open], false), open, "more arguments might have followed");
}

#[test]
fn anything_else_stays_text() {
    for text in [
        "Write `<tool_call>` and then \n",
        "<tool_call>\n<function=g>\n</function>\n</tool_call>",
        "<tool_call>{\"name\": \"g\"}</tool_call>",
        "<tool_call>{\"name\": \"f\", \"arguments\": {</tool_call>",
        "<function=f>\n<parameter=s>\nnever closed",
        "<function=f> prose </function>",
        &xml(&[("n", "1"), ("n", "2")]),
    ] {
        assert_reads(text, text);
    }
}

#[test]
fn markup_without_a_known_name_is_never_lost() {
    let parts =
        ["<tool_call>", "</tool_call>", "<function=", "</function>", "<parameter=", "</parameter>"];
    let parts =
        [&parts[..], &["g>", "<", "{", "}", "\"", "\\", " ", "\n", "é", "\u{3000}"]].concat();
    let mut rng = fastrand::Rng::with_seed(0);
    for _ in 0..3000 {
        let pieces: Vec<_> =
            (0..rng.usize(..12)).map(|_| parts[rng.usize(..parts.len())]).collect();
        assert_eq!(read(&pieces, rng.bool()), pieces.concat());
    }
}

//! Tool calls, parsed as they stream.

use ninfer_chat::{CallStream, Segment, Tool};
use serde_json::json;

fn stream() -> CallStream {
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
    CallStream::new([tool].into())
}

/// Text as it is, each whole call as `«name arguments»`, and how many calls were abandoned.
fn read_all(pieces: &[&str], ended: bool) -> (String, usize) {
    let mut stream = stream();
    let mut segments: Vec<_> = pieces.iter().flat_map(|piece| stream.push(piece)).collect();
    segments.extend(stream.finish(ended));
    let (mut shown, mut call, mut abandoned) = (String::new(), None, 0);
    for segment in segments {
        call = match (segment, call) {
            (Segment::Text(text), None) => {
                shown += &text;
                None
            }
            (Segment::Begun(name), None) => Some((name, String::new())),
            (Segment::Arguments(more), Some((name, json))) => Some((name, json + &more)),
            (Segment::Whole, Some((name, json))) => {
                shown += &format!("«{name} {json}»");
                None
            }
            (Segment::Abandoned, Some((_, json))) => {
                assert!(serde_json::from_str::<serde_json::Value>(&json).is_err(), "{json}");
                abandoned += 1;
                None
            }
            out_of_turn => panic!("{out_of_turn:?}"),
        };
    }
    assert_eq!(call, None);
    (shown, abandoned)
}

fn read(pieces: &[&str], ended: bool) -> String {
    read_all(pieces, ended).0
}

fn letters(text: &str) -> Vec<&str> {
    text.split_inclusive(|_| true).collect()
}

#[track_caller]
fn assert_reads(text: &str, expected: &str) {
    let halves = text.char_indices().map(|(at, _)| vec![&text[..at], &text[at..]]);
    for pieces in halves.chain([letters(text)]) {
        let (shown, abandoned) = read_all(&pieces, true);
        assert_eq!(shown, expected);
        assert!(abandoned == 0 || !expected.contains('«'), "{pieces:?}");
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

#[test]
fn arguments_come_as_they_are_written() {
    let cases = [
        ("<function=f>\n<parameter=s>\nsay \"a\"\nb\n</param", r#"{"s":"say \"a\"\nb"#),
        ("<function=f>\n<parameter=n>\n7\n</parameter>\n<parameter=s>\nx", r#"{"n":7,"s":"x"#),
        ("<function=f>\n<parameter=maybe>\nNon", ""),
        ("<function=f>\n<parameter=maybe>\nNone of", r#"{"maybe":"None of"#),
        (
            r#"<tool_call>{"name": "f", "arguments": {"n": "1", "s": "é\ud83d\ude00\ud83d"#,
            r#"{"n":1,"s":"é😀"#,
        ),
        (
            r#"<tool_call>{"name": "f", "arguments": {"o": {"a": [1, ":"]}, "s": "", "n": 1"#,
            r#"{"o":{"a":[1,":"]},"s":"""#,
        ),
    ];
    for (text, expected) in cases {
        let mut stream = stream();
        let mut segments = letters(text).into_iter().flat_map(|letter| stream.push(letter));
        assert_eq!(segments.next(), Some(Segment::Begun("f".into())));
        let arguments = segments.map(|segment| match segment {
            Segment::Arguments(more) => more,
            other => panic!("{other:?}"),
        });
        assert_eq!(arguments.collect::<String>(), expected);
    }
}

#[test]
fn any_markup_reads_the_same_in_pieces() {
    let xml = "<parameter=s>|<parameter=n>|<parameter=maybe>|</parameter>|</parameter>|</function>|\n|null|7|é|\"|<";
    let json = r#""s":|"n":|"s":"|"7"|",|"|,|[|]|{|}|}}|\|\u00e9|é|:|"name":"f""#;
    let mut rng = fastrand::Rng::with_seed(0);
    for (start, parts) in [("<function=f>", xml), (r#"<tool_call>{"name":"f","arguments":{"#, json)]
    {
        let parts: Vec<_> = parts.split('|').collect();
        for _ in 0..3000 {
            let rest: String =
                (0..rng.usize(..8)).map(|_| parts[rng.usize(..parts.len())]).collect();
            let (text, ended) = (start.to_owned() + &rest, rng.bool());
            assert_eq!(read(&letters(&text), ended), read(&[&text], ended));
        }
    }
    let twice = r#"<tool_call>{"name":"f","arguments":{"s":"a","s":"b"}}"#;
    assert_eq!(read_all(&letters(twice), true), (r#"«f {"s":"b"}»"#.into(), 1));
}

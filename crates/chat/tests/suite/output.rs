use ninfer_chat::{OutputOptions, OutputStream, Tokenizer};

use crate::common::{byte_level, sentence_piece};
use crate::{assert_fails, id_of, spelled};

/// One tokenizer that has tokens for the reasoning tags, and one that spells them.
fn tokenizers() -> [Tokenizer; 2] {
    [byte_level(), sentence_piece()].map(|resources| Tokenizer::new(&resources).unwrap())
}

/// Spells the bytes with any tokens that fit, but the reasoning tags with their own if there are any.
fn cut(tokenizer: &Tokenizer, mut rest: &[u8], random: &mut fastrand::Rng) -> Vec<u32> {
    let mut ids = Vec::new();
    while !rest.is_empty() {
        let all = 0..tokenizer.token_count() as u32;
        let fits: Vec<_> = all.filter(|&id| rest.starts_with(tokenizer.token_bytes(id))).collect();
        let tag = fits.iter().find(|&&id| tokenizer.token_bytes(id).ends_with(b"think>"));
        let id = *tag.or(random.choice(&fits)).unwrap();
        rest = &rest[tokenizer.token_bytes(id).len()..];
        ids.push(id);
    }
    ids
}

/// The reasoning, the answer, and whether the output stopped.
fn run(
    tokenizer: &Tokenizer,
    in_reasoning: bool,
    options: &OutputOptions,
    ids: &[u32],
) -> (String, String, bool) {
    let mut stream = OutputStream::new(tokenizer, in_reasoning, options.clone()).unwrap();
    let mut deltas: Vec<_> = ids.iter().map(|&id| stream.push(id)).collect();
    deltas.push(stream.finish());
    let stopped = deltas.iter().any(|delta| delta.stopped);
    let (reasoning, content) =
        deltas.into_iter().map(|delta| (delta.reasoning, delta.content)).unzip();
    (reasoning, content, stopped)
}

#[track_caller]
fn check(options: &OutputOptions, output: &str, (reasoning, content, stopped): (&str, &str, bool)) {
    let mut random = fastrand::Rng::with_seed(3);
    for tokenizer in tokenizers() {
        for _ in 0..20 {
            let ids = cut(&tokenizer, output.as_bytes(), &mut random);
            assert_eq!(
                run(&tokenizer, false, options, &ids),
                (reasoning.into(), content.into(), stopped)
            );
        }
    }
}

#[test]
fn broken_utf8_is_repaired_and_split_characters_are_joined() {
    let [tokenizer, _] = tokenizers();
    let mut stream = OutputStream::new(&tokenizer, false, OutputOptions::default()).unwrap();
    let bytes = [0x41, 0xe4, 0xb8, 0x42, 0xf0, 0x9f, 0x98, 0x80, 0xf0];
    let deltas = bytes.map(|byte| stream.push(id_of(&tokenizer, [byte])).content);
    assert_eq!(deltas, ["A", "", "", "\u{fffd}B", "", "", "", "😀", ""]);
    assert_eq!(stream.finish().content, "\u{fffd}");
}

#[test]
fn each_section_has_its_own_stop_strings() {
    let answer = OutputOptions { stop: vec!["END".into()], ..OutputOptions::default() };
    check(&answer, "<think>END?</think>okENDx", ("END?", "ok", true));
    check(&answer, "<think>EN</think>DokEN", ("EN", "DokEN", false));
    let reasoning =
        OutputOptions { reasoning_stop: vec!["END".into()], ..OutputOptions::default() };
    check(&reasoning, "<think>aEND?</think>ok", ("a", "", true));
    check(&reasoning, "<think>a</think>END", ("a", "END", false));
    let raw = OutputOptions { raw: true, ..answer };
    check(&raw, "\n<think>\nEND</think>\n\nokENDx", ("", "\n<think>\nEND</think>\n\nok", true));
}

#[test]
fn reasoning_opens_only_at_the_start() {
    let options = OutputOptions::default();
    check(&options, "\n<think>\nhm\n</think>\n\n  code", ("hm\n", "  code", false));
    check(&options, "\nUse <think> and </think>", ("", "\nUse <think> and </think>", false));
    check(&options, "<thin", ("", "<thin", false));
    check(&options, "<think>cut </thi", ("cut </thi", "", false));
}

#[test]
fn a_quoted_tag_does_not_close_reasoning() {
    let [tokenizer, _] = tokenizers();
    let ids: Vec<_> = b"</think>".iter().map(|&byte| id_of(&tokenizer, [byte])).collect();
    assert_eq!(run(&tokenizer, true, &OutputOptions::default(), &ids).0, "</think>");
}

#[test]
fn control_tokens_show_only_in_raw_output() {
    let [tokenizer, _] = tokenizers();
    let ids = tokenizer.encode("a<|im_start|><tool_call>b<|im_end|>c").unwrap();
    let content = |options| run(&tokenizer, false, &options, &ids).1;
    assert_eq!(content(OutputOptions::default()), "a<tool_call>b");
    assert_eq!(
        content(OutputOptions { raw: true, ..Default::default() }),
        "a<|im_start|><tool_call>b<|im_end|>"
    );
    assert_eq!(content(OutputOptions { stop_ids: vec![ids[2]], ..Default::default() }), "a");
}

#[test]
fn the_space_before_a_first_word_is_dropped() {
    let [_, tokenizer] = tokenizers();
    let ids = tokenizer.encode("the cat").unwrap();
    assert_eq!(run(&tokenizer, false, &OutputOptions::default(), &ids[1..]).1, "the cat");
}

#[test]
fn a_spent_budget_forces_the_cut_off() {
    let options = OutputOptions { thinking_budget: Some(3), ..OutputOptions::default() };
    for tokenizer in tokenizers() {
        let mut stream = OutputStream::new(&tokenizer, true, options.clone()).unwrap();
        let (mut ids, sampled) = (Vec::new(), id_of(&tokenizer, "x"));
        while ids.len() < 200 {
            ids.push(stream.forced_tokens().first().copied().unwrap_or(sampled));
            stream.push(ids[ids.len() - 1]);
        }
        assert!(spelled(&tokenizer, &ids).contains("directly now.\n</think>\n\nxx"));
        let (reasoning, content, _) = run(&tokenizer, true, &options, &ids);
        assert!(
            reasoning.starts_with("xxx\n\n Considering") && reasoning.ends_with("now.\n"),
            "{reasoning:?}"
        );
        assert!(content.len() > 3 && content.bytes().all(|byte| byte == b'x'));
    }
}

#[test]
fn reasoning_that_ends_in_time_is_left_alone() {
    let [tokenizer, _] = tokenizers();
    let options = OutputOptions { thinking_budget: Some(2), ..OutputOptions::default() };
    let mut stream = OutputStream::new(&tokenizer, false, options).unwrap();
    for id in tokenizer.encode("<think>x</think>A long answer.").unwrap() {
        stream.push(id);
        assert_eq!(stream.forced_tokens(), [0; 0]);
    }
}

#[test]
fn unusable_options_are_refused() {
    let [tokenizer, _] = tokenizers();
    let new = |options| OutputStream::new(&tokenizer, true, options);
    assert_fails(new(OutputOptions { thinking_budget: Some(0), ..Default::default() }), "positive");
    assert_fails(new(OutputOptions { stop: vec![String::new()], ..Default::default() }), "empty");
    assert_fails(new(OutputOptions { stop_ids: vec![9999], ..Default::default() }), "9999");
}

#[test]
fn streamed_equals_whole() {
    let until = |text: &str, stops: &[String]| {
        let text = text.trim_start_matches('\n');
        let found = stops.iter().filter_map(|stop| text.find(stop).map(|at| (at + stop.len(), at)));
        found.min().map_or((text.to_owned(), false), |(_, at)| (text[..at].to_owned(), true))
    };
    let pieces: [&[u8]; 10] =
        [b"a", b"b", b"ab", b"\n", b"<", b"</t", b"</think>", b"\xc3", b"\xa9", b"\xf0\x9f"];
    let mut random = fastrand::Rng::with_seed(4);
    for tokenizer in tokenizers() {
        for _ in 0..2000 {
            let mut some_stops = || {
                let stops = ["aab", "ab\n", "bb", "abb", "é", "b<", "\u{fffd}a"];
                random.choose_multiple(stops.map(String::from), 2)
            };
            let options = OutputOptions {
                stop: some_stops(),
                reasoning_stop: some_stops(),
                ..Default::default()
            };
            let bytes: Vec<_> =
                (0..12).flat_map(|_| random.choice(pieces).unwrap()).copied().collect();

            let whole = String::from_utf8_lossy(&bytes);
            let (reasoning, answer) = whole.split_once("</think>").unwrap_or((&whole, ""));
            let (reasoning, stopped_early) = until(reasoning, &options.reasoning_stop);
            let (answer, stopped) = until(if stopped_early { "" } else { answer }, &options.stop);
            let ids = cut(&tokenizer, &bytes, &mut random);
            assert_eq!(
                run(&tokenizer, true, &options, &ids),
                (reasoning, answer, stopped_early || stopped),
                "{whole:?} {options:?}"
            );
        }
    }
}

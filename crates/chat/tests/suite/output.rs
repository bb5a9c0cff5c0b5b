//! The detokenizer: reasoning, stop strings, broken UTF-8 and the thinking budget.

use ninfer_chat::{Detokenizer, OutputOptions, Tokenizer};

use crate::common::{byte_level, sentence_piece};
use crate::{assert_fails, id_of, spelled};

/// One tokenizer that has tokens for the reasoning tags, and one that spells them.
fn tokenizers() -> [Tokenizer; 2] {
    [byte_level(), sentence_piece()].map(|resources| Tokenizer::new(&resources).unwrap())
}

/// Spells the bytes with random tokens that fit, but the reasoning tags with their own if there are
/// any.
fn random_tokens(tokenizer: &Tokenizer, mut rest: &[u8], random: &mut fastrand::Rng) -> Vec<u32> {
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

/// What the deltas of a whole reply add up to.
#[derive(Debug, Default, PartialEq)]
struct Detokenized {
    reasoning: String,
    content: String,
    stopped: bool,
}

/// A reply that a stop string has ended.
fn stopped(reasoning: &str, content: &str) -> Detokenized {
    Detokenized { reasoning: reasoning.into(), content: content.into(), stopped: true }
}

/// A reply that nothing has ended.
fn unstopped(reasoning: &str, content: &str) -> Detokenized {
    Detokenized { stopped: false, ..stopped(reasoning, content) }
}

fn run(
    tokenizer: &Tokenizer,
    in_reasoning: bool,
    options: &OutputOptions,
    ids: &[u32],
) -> Detokenized {
    let mut stream = Detokenizer::new(tokenizer, in_reasoning, options.clone()).unwrap();
    let mut deltas: Vec<_> = ids.iter().map(|&id| stream.push(id)).collect();
    deltas.push(stream.finish());
    let mut whole = Detokenized::default();
    for delta in deltas {
        whole.reasoning += &delta.reasoning;
        whole.content += &delta.content;
        whole.stopped |= delta.stopped;
    }
    whole
}

/// `output` gives `expected`, however it is split into tokens.
#[track_caller]
fn check(options: &OutputOptions, output: &str, expected: Detokenized) {
    let mut random = fastrand::Rng::with_seed(3);
    for tokenizer in tokenizers() {
        for _ in 0..20 {
            let ids = random_tokens(&tokenizer, output.as_bytes(), &mut random);
            assert_eq!(run(&tokenizer, false, options, &ids), expected);
        }
    }
}

#[test]
fn broken_utf8_is_repaired_and_split_characters_are_joined() {
    let [tokenizer, _] = tokenizers();
    let mut stream = Detokenizer::new(&tokenizer, false, OutputOptions::default()).unwrap();
    let bytes = [0x41, 0xe4, 0xb8, 0x42, 0xf0, 0x9f, 0x98, 0x80, 0xf0];
    let deltas = bytes.map(|byte| stream.push(id_of(&tokenizer, [byte])).content);
    assert_eq!(deltas, ["A", "", "", "\u{fffd}B", "", "", "", "😀", ""]);
    assert_eq!(stream.finish().content, "\u{fffd}");
}

#[test]
fn each_section_has_its_own_stop_strings() {
    let answer = OutputOptions { stop: vec!["END".into()], ..OutputOptions::default() };
    check(&answer, "<think>END?</think>okENDx", stopped("END?", "ok"));
    check(&answer, "<think>EN</think>DokEN", unstopped("EN", "DokEN"));
    let reasoning =
        OutputOptions { reasoning_stop: vec!["END".into()], ..OutputOptions::default() };
    check(&reasoning, "<think>aEND?</think>ok", stopped("a", ""));
    check(&reasoning, "<think>a</think>END", unstopped("a", "END"));
    let raw = OutputOptions { raw: true, ..answer };
    check(&raw, "\n<think>\nEND</think>\n\nokENDx", stopped("", "\n<think>\nEND</think>\n\nok"));
}

#[test]
fn reasoning_opens_only_at_the_start() {
    let options = OutputOptions::default();
    check(&options, "\n<think>\nhm\n</think>\n\n  code", unstopped("hm\n", "  code"));
    check(&options, "\nUse <think> and </think>", unstopped("", "\nUse <think> and </think>"));
    check(&options, "<thin", unstopped("", "<thin"));
    check(&options, "<think>cut </thi", unstopped("cut </thi", ""));
}

#[test]
fn a_quoted_tag_does_not_close_reasoning() {
    let [tokenizer, _] = tokenizers();
    let ids: Vec<_> = b"</think>".iter().map(|&byte| id_of(&tokenizer, [byte])).collect();
    assert_eq!(run(&tokenizer, true, &OutputOptions::default(), &ids).reasoning, "</think>");
}

#[test]
fn control_tokens_show_only_in_raw_output() {
    let [tokenizer, _] = tokenizers();
    let ids = tokenizer.encode("a<|im_start|><tool_call>b<|im_end|>c").unwrap();
    let content = |options| run(&tokenizer, false, &options, &ids).content;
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
    assert_eq!(run(&tokenizer, false, &OutputOptions::default(), &ids[1..]).content, "the cat");
}

#[test]
fn a_spent_budget_forces_the_cut_off() {
    let options = OutputOptions { thinking_budget: Some(3), ..OutputOptions::default() };
    for tokenizer in tokenizers() {
        let mut stream = Detokenizer::new(&tokenizer, true, options.clone()).unwrap();
        let sampled = id_of(&tokenizer, "x");
        let mut ids = Vec::new();
        while ids.len() < 200 {
            ids.push(stream.forced_tokens().first().copied().unwrap_or(sampled));
            stream.push(ids[ids.len() - 1]);
        }
        assert!(spelled(&tokenizer, &ids).contains("directly now.\n</think>\n\nxx"));
        let Detokenized { reasoning, content, .. } = run(&tokenizer, true, &options, &ids);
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
    let mut stream = Detokenizer::new(&tokenizer, false, options).unwrap();
    for id in tokenizer.encode("<think>x</think>A long answer.").unwrap() {
        stream.push(id);
        assert_eq!(stream.forced_tokens(), [0; 0]);
    }
}

#[test]
fn unusable_options_are_refused() {
    let [tokenizer, _] = tokenizers();
    let new = |options| Detokenizer::new(&tokenizer, true, options);
    assert_fails(new(OutputOptions { thinking_budget: Some(0), ..Default::default() }), "positive");
    assert_fails(new(OutputOptions { stop: vec![String::new()], ..Default::default() }), "empty");
    assert_fails(new(OutputOptions { stop_ids: vec![9999], ..Default::default() }), "9999");
}

#[test]
fn streamed_equals_whole() {
    // The text before the stop string that ends first, and whether there is one.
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
            let ids = random_tokens(&tokenizer, &bytes, &mut random);
            assert_eq!(
                run(&tokenizer, true, &options, &ids),
                Detokenized { reasoning, content: answer, stopped: stopped_early || stopped },
                "{whole:?} {options:?}"
            );
        }
    }
}

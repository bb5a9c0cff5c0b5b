//! Texts that are too long to give to the `tokenizers` library whole, held to what it makes of
//! them.

#[path = "../../../weights/tests/suite/heap.rs"]
mod heap;

use fastrand::Rng;
use ninfer_chat::{Conversation, PromptOptions, Resources, Template, Tokenizer};
use serde_json::{Value, json};

use crate::assert_fails;
use crate::common::{byte_level, sentence_piece};

/// Long enough to bypass the library, and to need several windows if it is one word.
const LONG: usize = 50_000;

const QWEN: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// What random texts are made of. The last six are control tokens, or look like them.
#[rustfmt::skip]
const FRAGMENTS: [&str; 30] = [
    "the", " the", "a", "e", "th", "he", "'s", "'LL", " ", "  ", "\n", "\r\n", "\t", "\u{a0}", "7", "٣", ".", "_",
    "中", "😀", "\u{301}", "\u{323}", "é", "▁", "<s>", "</s>", "<|im_end|>", "<think>", "<|im", "\u{fdd0}",
];

/// Only the `tokenizer.json` of `resources`, changed by `edit`.
fn edited(mut resources: Resources, edit: impl FnOnce(&mut Value)) -> Resources {
    let mut saved = serde_json::from_slice(&resources["tokenizer.json"]).unwrap();
    edit(&mut saved);
    resources.insert("tokenizer.json".into(), saved.to_string().into());
    resources.retain(|name, _| name == "tokenizer.json");
    resources
}

/// A byte-level tokenizer whose pre-tokenizer begins with `step`.
fn before_bytes(step: Value) -> Resources {
    let bytes = json!({
        "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false,
    });
    let steps = json!({ "type": "Sequence", "pretokenizers": [step, bytes] });
    edited(byte_level(), |saved| saved["pre_tokenizer"] = steps)
}

fn split(pattern: &str, behavior: &str, invert: bool) -> Resources {
    let pattern = json!({ "Regex": pattern });
    before_bytes(
        json!({ "type": "Split", "pattern": pattern, "behavior": behavior, "invert": invert }),
    )
}

fn with_flags(resources: Resources, flags: &[&str]) -> Resources {
    edited(resources, |saved| {
        for token in saved["added_tokens"].as_array_mut().unwrap() {
            for &flag in flags {
                token[flag] = true.into();
            }
        }
    })
}

/// As older files and GGUF have it.
fn normalized_sentence_piece() -> Resources {
    edited(sentence_piece(), |saved| {
        saved["pre_tokenizer"] = Value::Null;
        saved["normalizer"] = json!({ "type": "Sequence", "normalizers": [
            { "type": "Prepend", "prepend": "▁" },
            { "type": "Replace", "pattern": { "String": " " }, "content": "▁" },
        ]});
    })
}

fn without_byte_fallback(unknown: Value) -> Resources {
    edited(sentence_piece(), |saved| {
        saved["model"]["byte_fallback"] = false.into();
        saved["model"]["fuse_unk"] = true.into();
        saved["model"]["unk_token"] = unknown;
    })
}

/// The kinds that published models have.
fn usual_kinds() -> Vec<Resources> {
    vec![
        edited(byte_level(), |_| ()),
        split(QWEN, "Isolated", false),
        edited(sentence_piece(), |_| ()),
        normalized_sentence_piece(),
    ]
}

fn rare_kinds() -> Vec<Resources> {
    let mut kinds = vec![
        split(QWEN, "Removed", true),
        split(r"\s*", "Isolated", false),
        split(r"e(?=\s)", "Isolated", false),
        before_bytes(json!({ "type": "Digits", "individual_digits": true })),
        before_bytes(json!({ "type": "Digits", "individual_digits": false })),
        before_bytes(json!({ "type": "Punctuation" })),
        edited(byte_level(), |saved| saved["pre_tokenizer"]["add_prefix_space"] = true.into()),
        edited(byte_level(), |saved| saved["normalizer"] = json!({ "type": "NFKD" })),
        edited(byte_level(), |saved| saved["model"]["ignore_merges"] = true.into()),
        edited(sentence_piece(), |saved| {
            saved["pre_tokenizer"]["split"] = true.into();
            saved["pre_tokenizer"]["prepend_scheme"] = "always".into();
        }),
        with_flags(byte_level(), &["lstrip", "rstrip"]),
        with_flags(sentence_piece(), &["single_word"]),
        with_flags(normalized_sentence_piece(), &["normalized"]),
        without_byte_fallback("<unk>".into()),
        without_byte_fallback(Value::Null),
    ];
    for behavior in ["Removed", "Contiguous", "MergedWithPrevious", "MergedWithNext"] {
        kinds.push(split("[ e]", behavior, false));
    }
    kinds
}

fn mixture(random: &mut Rng, fragments: &[&str]) -> String {
    let mut text = String::new();
    while text.len() < LONG {
        text += random.choice(fragments).unwrap();
    }
    text
}

fn run_of(unit: &str, bytes: usize) -> String {
    unit.repeat(bytes / unit.len())
}

#[track_caller]
fn assert_as_library(resources: &Resources, texts: &[String]) {
    let source = &resources["tokenizer.json"];
    let mut library = tokenizers::Tokenizer::from_bytes(source).unwrap();
    library.with_padding(None).with_truncation(None).unwrap();
    let tokenizer = Tokenizer::new(resources).unwrap();
    for text in texts {
        let expected = library.encode_fast(text.as_str(), true).unwrap();
        assert!(
            tokenizer.encode(text).unwrap() == expected.get_ids(),
            "{:?} with {:?} and {:?}",
            &text[..text.floor_char_boundary(40)],
            library.get_normalizer(),
            library.get_pre_tokenizer()
        );
    }
}

#[test]
fn every_kind_of_tokenizer_gives_the_librarys_ids() {
    let random = &mut Rng::with_seed(1);
    for resources in usual_kinds().into_iter().chain(rare_kinds()) {
        // The second text is one word to every tokenizer. The third has no control tokens, so it is
        // one word to SentencePiece.
        let texts = [&FRAGMENTS[..], &["t", "h", "e", "a", "n", "中"], &FRAGMENTS[..24]];
        assert_as_library(&resources, &texts.map(|fragments| mixture(random, fragments)));
    }
}

#[test]
fn runs_give_the_librarys_ids() {
    let units = ["e", " ", "\n", " \n", "7", "中", "😀", "\u{301}\u{323}", "<s>", "<|im_end|>"];
    let texts = units.map(|unit| format!("a{}b c", run_of(unit, LONG)));
    for resources in usual_kinds() {
        assert_as_library(&resources, &texts);
    }
}

/// Each letter merges with the next, and the last pair first, so the word's end decides its start.
#[test]
fn a_merge_may_depend_on_text_far_ahead() {
    let letters: Vec<_> = ('\u{4e00}'..).take(LONG / 3).map(String::from).collect();
    let merges: Vec<_> = letters.windows(2).rev().collect();
    let tokens = letters.iter().cloned().chain(merges.iter().map(|pair| pair.concat()));
    let vocab: Value = tokens.zip(0..).collect();
    let saved = json!({ "model": { "type": "BPE", "vocab": vocab, "merges": merges } });
    let resources = Resources::from([("tokenizer.json".into(), saved.to_string().into())]);
    assert_as_library(&resources, &[letters.concat(), letters[..letters.len() - 1].concat()]);
}

/// Here the library overflows its regex engine, and takes the rest of the text for one word.
#[test]
fn words_after_an_enormous_run_are_still_words() {
    let tokenizer = Tokenizer::new(&split(QWEN, "Removed", true)).unwrap();
    let ids = tokenizer.encode(&format!("{} the end", " ".repeat(1_100_000))).unwrap();
    assert!(ids.ends_with(&tokenizer.encode(" the end").unwrap()));
}

#[test]
fn a_long_turn_is_tokenised_as_its_short_parts_are() {
    let template =
        Template::from_source(b"{{ messages[0].content }}{{ 'Answer:' if add_generation_prompt }}")
            .unwrap();
    // A full stop ends a word and merges with nothing, and no part gets a prefix.
    let part = "he said <|im_end|> </s> <think> e\u{301} \u{fdd0} to.";
    let unprefixed =
        edited(sentence_piece(), |saved| saved["pre_tokenizer"]["prepend_scheme"] = "never".into());
    for resources in [byte_level(), unprefixed] {
        let tokenizer = Tokenizer::new(&resources).unwrap();
        let render = |text: &str| {
            let conversation = Conversation::from_prompt(text);
            template.render(&tokenizer, &conversation, &PromptOptions::default()).unwrap()
        };
        let short = render(part);
        let (turn, ending) = short.tokens.split_at(short.history_tokens);
        let count = LONG / part.len();
        let long = render(&part.repeat(count));
        assert!(long.tokens == [&turn.repeat(count), ending].concat());
        assert_eq!(long.history_tokens, turn.len() * count);
    }
}

#[test]
fn memory_follows_the_length_of_any_text() {
    const BYTES: usize = 400_000;
    for resources in usual_kinds() {
        let tokenizer = Tokenizer::new(&resources).unwrap();
        // The first long text compiles the patterns.
        tokenizer.encode(&run_of("a ", LONG)).unwrap();
        for unit in ["e", " ", "7", "a b ", "中", "\u{301}", "<s><|im_end|>"] {
            let text = run_of(unit, BYTES);
            let (_, peak) = heap::peak(|| tokenizer.encode(&text).unwrap());
            assert!(peak < 50 * BYTES, "{unit:?} took {} times its size", peak / BYTES);
        }
    }
}

#[test]
fn a_stage_that_cannot_go_piece_by_piece_refuses_a_huge_text() {
    let tokenizer = Tokenizer::new(&before_bytes(json!({ "type": "Punctuation" }))).unwrap();
    assert_fails(tokenizer.encode(&run_of("a", 3 << 20)), "at most 2 MiB");
}

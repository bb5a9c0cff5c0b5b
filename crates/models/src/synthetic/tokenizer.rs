//! A tokenizer that spells text byte by byte, and has a made-up word for every other id.

use std::fmt::Write;

use ninfer_chat::Resources;
use serde_json::{Value, json};

/// The last ids, and whether each is left out of decoded text.
const CONTROLS: [(&str, bool); 7] = [
    ("<|endoftext|>", true),
    ("<|im_start|>", true),
    ("<|im_end|>", true),
    ("<think>", false),
    ("</think>", false),
    ("<tool_call>", false),
    ("</tool_call>", false),
];

/// Before those, in a model that has a tower.
const VISION_CONTROLS: [&str; 4] =
    ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"];

pub(super) fn resources(tokens: usize, has_tower: bool) -> Resources {
    let for_vision = VISION_CONTROLS.into_iter().filter(|_| has_tower).map(|text| (text, true));
    let controls: Vec<_> = for_vision.chain(CONTROLS).collect();
    let first_control = tokens - controls.len();
    let added = controls.iter().zip(first_control..).map(|((content, special), id)| {
        json!({
            "id": id, "content": content, "special": special,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    });
    let added: Value = added.collect();
    let mut vocab = String::new();
    for id in 0..first_control {
        let spelling = if id < 256 { format!("<0x{id:02X}>") } else { word(id) };
        let comma = if id == 0 { "" } else { "," };
        write!(vocab, "{comma}\"{spelling}\":{id}").expect("a string takes any text");
    }
    let model = format!(r#"{{"type":"BPE","byte_fallback":true,"vocab":{{{vocab}}},"merges":[]}}"#);
    let tokenizer = format!(
        r#"{{"version":"1.0","added_tokens":{added},"decoder":{{"type":"ByteFallback"}},"model":{model}}}"#
    );
    let files = [
        ("tokenizer.json", tokenizer),
        ("tokenizer_config.json", json!({ "eos_token": "<|im_end|>" }).to_string()),
        ("chat_template.jinja", include_str!("template.jinja").to_owned()),
    ];
    files.into_iter().map(|(name, text)| (name.to_owned(), text.into())).collect()
}

/// A space, then a syllable for each of the id's digits in base 75.
fn word(mut id: usize) -> String {
    let mut word = String::from(" ");
    while id > 0 {
        word.push(char::from(b"bdfghklmnprstvz"[id % 15]));
        word.push(char::from(b"aeiou"[id / 15 % 5]));
        id /= 75;
    }
    word
}

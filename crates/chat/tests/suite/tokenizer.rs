//! Reading a model's tokenizer, stop ids and sampling defaults.

use ninfer_chat::{Error, Resources, SamplingDefaults, Template, Tokenizer};
use serde_json::{Value, json};

use crate::common::{byte_level, sentence_piece};
use crate::{assert_fails, id_of, spelled};

fn with(file: &str, content: Value) -> Resources {
    let mut resources = byte_level();
    resources.insert(file.into(), content.to_string().into());
    resources
}

#[test]
fn tokens_spell_the_text_again() {
    let text: String = ('\0'..='\u{17f}').chain("中😀  <think>".chars()).collect();
    let tokenizer = Tokenizer::new(&byte_level()).unwrap();
    assert_eq!(spelled(&tokenizer, &tokenizer.encode(&text).unwrap()), text);
    assert_eq!(tokenizer.token_bytes(u32::MAX), b"");
    let tokenizer = Tokenizer::new(&sentence_piece()).unwrap();
    assert_eq!(spelled(&tokenizer, &tokenizer.encode(&text).unwrap()), format!("<s> {text}"));
}

#[test]
fn stop_ids_come_from_every_file() {
    let mut resources =
        with("generation_config.json", json!({"eos_token_id": [7, 5, 999_999, -1]}));
    resources.insert("config.json".into(), br#"{"text_config": {"eos_token_id": 6}}"#.into());
    let tokenizer = Tokenizer::new(&resources).unwrap();
    assert_eq!(tokenizer.stop_ids(), [5, 6, 7, id_of(&tokenizer, "<|im_end|>")]);
}

fn sampling_defaults(saved: Value) -> SamplingDefaults {
    Tokenizer::new(&with("generation_config.json", saved)).unwrap().sampling_defaults().clone()
}

#[test]
fn sampling_defaults_keep_only_usable_values() {
    let found =
        sampling_defaults(json!({"temperature": 0.5, "top_k": 20, "top_p": 7, "min_p": null}));
    assert_eq!(found.settings.temperature, Some(0.5));
    assert_eq!(found.settings.top_k, Some(20));
    assert_eq!(found.settings.top_p, None);
    assert_eq!(found.settings.min_p, None);
    assert_eq!(found.unapplied, ["top_p"]);
    for off in [0, -1] {
        assert_eq!(sampling_defaults(json!({"top_k": off})).settings.top_k, Some(0));
    }
}

#[test]
fn a_file_that_does_not_sample_keeps_its_penalty_and_none_of_its_filters() {
    let saved =
        json!({"do_sample": false, "temperature": 2, "top_k": 1, "repetition_penalty": 1.5});
    let found = sampling_defaults(saved);
    assert_eq!(found.settings.temperature, Some(0.0));
    assert_eq!(found.settings.top_k, None);
    assert_eq!(found.settings.repetition_penalty, Some(1.5));
}

#[test]
fn settings_that_are_not_implemented_are_named_unless_they_do_nothing() {
    let idle = json!({"num_beams": 1, "typical_p": 1.0, "suppress_tokens": [], "use_cache": true});
    assert_eq!(sampling_defaults(idle), SamplingDefaults::default());
    let active = json!({"num_beams": 4, "typical_p": 0.9, "suppress_tokens": [3]});
    assert_eq!(sampling_defaults(active).unapplied, ["num_beams", "suppress_tokens", "typical_p"]);
}

#[test]
fn tokenizer_json_alone_tokenises_but_cannot_chat() {
    let mut resources = byte_level();
    resources.retain(|name, _| name == "tokenizer.json");
    assert!(!Tokenizer::new(&resources).unwrap().encode("Hello").unwrap().is_empty());
    assert_fails(Template::of_model(&resources), "--chat-template");
    assert!(matches!(Tokenizer::new(&Resources::new()), Err(Error::NoTokenizer)));
}

#[test]
fn byte_order_marks_change_nothing() {
    let mut resources = sentence_piece();
    for bytes in resources.values_mut() {
        *bytes = ["\u{feff}".as_bytes(), bytes].concat();
    }
    assert_eq!(Tokenizer::new(&resources).unwrap().stop_ids(), [2]);
    Template::of_model(&resources).unwrap();
}

#[test]
fn damaged_files_are_named() {
    for file in ["tokenizer.json", "tokenizer_config.json", "generation_config.json"] {
        assert_fails(Tokenizer::new(&with(file, json!("cut"))), file);
    }
    let hole = json!({"added_tokens_decoder": {"4000000000": {"content": "<far>"}}});
    assert_fails(Tokenizer::new(&with("tokenizer_config.json", hole)), "4000000000");
    let huge = json!({"model": {"type": "BPE", "vocab": {"a": 4_000_000_000u32}, "merges": []}});
    let resources = Resources::from([("tokenizer.json".into(), huge.to_string().into())]);
    assert_fails(Tokenizer::new(&resources), "4000000001 ids");
}

#[test]
fn mutated_files_never_panic() {
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..600 {
        let mut resources = if round % 2 == 0 { byte_level() } else { sentence_piece() };
        let file = random.choice(resources.values_mut()).unwrap();
        let at = random.usize(..file.len());
        match round % 3 {
            0 => file.truncate(at),
            _ => file[at] = *random.choice(b"019\"{}[]a -").unwrap(),
        }
        if let Ok(tokenizer) = Tokenizer::new(&resources) {
            let ids = tokenizer.encode("the <s> é").unwrap_or_default();
            assert!(ids.iter().all(|&id| (id as usize) < tokenizer.token_count()));
        }
    }
}

use std::fs;

use ninfer_fetch::ModelId;

use crate::{CHECKPOINT, Scene, assert_fails, content, id, names_in};

const INDEX: &str = "model.safetensors.index.json";

#[test]
fn names_are_parsed_or_refused() {
    for name in ["hf:a/b", "hf:a/b.c/d/e f.gguf@refs/pr/1", "hf:a/b@v1"] {
        assert_eq!(ModelId::parse(name).unwrap().unwrap().to_string(), name);
    }
    assert_eq!(id("/@main"), id(""));
    assert_eq!(ModelId::parse("models/hf:a/b").unwrap(), None);
    for name in
        ["hf:", "hf:a", "hf:a/..", "hf:a/b/../c", "hf:a/b@", "hf:a/b@../c", "hf:a--b/c", "hf:a/b?c"]
    {
        assert_fails(ModelId::parse(name), "hf:OWNER/NAME");
    }
}

#[test]
fn a_checkpoint_comes_without_its_duplicates() {
    let spare = [
        "README.md",
        "onnx/model.onnx",
        "pytorch_model.bin",
        "consolidated.safetensors",
        "q8.gguf",
    ];
    let wanted = [
        "chat_template.jinja",
        "config.json",
        "hf_quant_config.json",
        "model.safetensors",
        "tokenizer.json",
    ];
    let scene = Scene::new(&[spare, wanted].concat());
    let folder = scene.open("").unwrap();
    assert_eq!(folder, scene.snapshot());
    assert_eq!(names_in(&folder), wanted);
    assert!(wanted.iter().all(|name| fs::read(folder.join(name)).unwrap() == content(name)));
    assert_eq!(scene.open("/model.safetensors").unwrap(), folder);
}

#[test]
fn shards_are_those_of_the_index() {
    let scene = Scene::new(&[
        "config.json",
        "tokenizer.json",
        "a.safetensors",
        "b.safetensors",
        "old.safetensors",
    ]);
    let index =
        r#"{"weight_map": {"x": "a.safetensors", "y": "b.safetensors", "z": "a.safetensors"}}"#;
    scene.mock.state().files.insert(INDEX.into(), index.into());
    let folder = scene.open("").unwrap();
    assert_eq!(
        names_in(&folder),
        ["a.safetensors", "b.safetensors", "config.json", INDEX, "tokenizer.json"]
    );
    fs::remove_file(folder.join("b.safetensors")).unwrap();
    assert_eq!(scene.hub().cached(&id("")), None);
}

#[test]
fn the_only_model_is_chosen_with_all_its_parts_and_its_projector() {
    let parts = ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"];
    let scene = Scene::new(&[parts[0], parts[1], "mmproj-F16.gguf", "config.json"]);
    assert_eq!(scene.open("").unwrap(), scene.snapshot().join(parts[0]));
    assert_eq!(names_in(&scene.snapshot()), [parts[0], parts[1], "mmproj-F16.gguf"]);
    assert_eq!(scene.open(&format!("/{}", parts[1])).unwrap(), scene.snapshot().join(parts[0]));

    let parts = ["m #1.ninfer", "m #1.ninfer.part-0001"];
    let scene = Scene::new(&parts);
    assert_eq!(scene.open("").unwrap(), scene.snapshot().join(parts[0]));
    assert_eq!(names_in(&scene.snapshot()), parts);
}

#[test]
fn several_models_are_listed_even_when_one_is_cached() {
    let scene = Scene::new(&["Q4/m.gguf", "q8.gguf"]);
    assert_eq!(fs::read(scene.open("/Q4").unwrap()).unwrap(), content("Q4/m.gguf"));
    assert_fails(
        scene.open(""),
        "name one of them:\n  hf:owner/model/Q4/m.gguf\n  hf:owner/model/q8.gguf",
    );
}

#[test]
fn a_missing_file_is_named_before_any_download() {
    assert_fails(Scene::new(&CHECKPOINT).open("/q4.gguf"), "hf:owner/model has no q4.gguf");
    assert_fails(Scene::new(&["pytorch_model.bin"]).open(""), "has no model.safetensors, GGUF");
    assert_fails(Scene::new(&["m-00001-of-00002.gguf"]).open(""), "has no m-00002-of-00002.gguf");
    let scene = Scene::new(&CHECKPOINT[..2]);
    assert_fails(scene.open(""), "has no tokenizer.json");
    assert_eq!(scene.mock.state().requests.len(), 1);
}

#[test]
fn names_from_the_server_stay_inside_the_cache() {
    for name in [
        "../m.gguf",
        "a/../../m.gguf",
        "/m.gguf",
        "..\\m.gguf",
        "C:m.gguf",
        ".. /m.gguf",
        "a\n.gguf",
    ] {
        assert_fails(Scene::new(&[name]).open(""), "has no model");
    }
    let scene = Scene::new(&["config.json", "tokenizer.json", "../x"]);
    scene.mock.state().files.insert(INDEX.into(), r#"{"weight_map": {"x": "../x"}}"#.into());
    assert_fails(scene.open(""), "has no ../x");

    let scene = Scene::new(&["m.gguf"]);
    scene.mock.state().etag = Some("../../x".into());
    assert_fails(scene.open(""), "its ETag is");
    scene.mock.state().commit = "../../x".into();
    assert_fails(scene.open(""), "is not a commit");
    assert!(names_in(scene.home.path()).is_empty());
}

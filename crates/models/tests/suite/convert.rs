//! Conversion to `.ninfer`.

use std::fs;
use std::path::Path;
use std::sync::Mutex;

use ninfer_models::{Model, inspect};
use ninfer_weights::container::{ContainerComponent, ContainerWriter};
use ninfer_weights::{Format, Tensor};

use crate::checkpoint_file::CheckpointFile;
use crate::{FAMILIES, checkpoint, container, convert, distance, gguf, logits, refusal};

#[test]
fn a_converted_file_is_the_model_quantised_at_load() {
    let folder = tempfile::tempdir().unwrap();
    let out = |name| folder.path().join(name);
    for family in FAMILIES {
        let source = checkpoint(family);
        for quantize in Format::TARGETS.map(Some).into_iter().chain([None]) {
            let first = convert(&source, out("first.ninfer"), quantize);
            assert_eq!(logits(&first, None), logits(&source, quantize), "{family} {quantize:?}");
            let again = convert(&source, out("again.ninfer"), quantize);
            let copy = convert(&first, out("copy.ninfer"), None);
            for other in [again, copy] {
                let same = fs::read(&first).unwrap() == fs::read(&other).unwrap();
                assert!(same, "{family} {quantize:?}: {other:?} differs");
            }
        }
    }
}

#[test]
fn wider_formats_stay_closer_to_the_model() {
    for family in FAMILIES {
        let exact = logits(checkpoint(family), None);
        let formats = [Format::Bf16, Format::Q8, Format::Q6, Format::Q4];
        let distances =
            formats.map(|format| distance(&logits(checkpoint(family), Some(format)), &exact));
        assert!(distances.is_sorted_by(|a, b| a < b), "{family}: {distances:?}");
        assert!(distances[0] == 0.0 && distances[3] < 0.25, "{family}: {distances:?}");
    }
}

/// That is, the order of heads and rows, the norms and the decay are all put back.
#[test]
fn a_gguf_converts_to_its_checkpoints_tensors() {
    let folder = tempfile::tempdir().unwrap();
    for family in FAMILIES.into_iter().chain(["qwen3.5-vision", "idefics3"]) {
        let from_gguf = convert(&gguf(family), folder.path().join("gguf.ninfer"), None);
        let direct = convert(&checkpoint(family), folder.path().join("direct.ninfer"), None);
        assert!(distance(&logits(&from_gguf, None), &logits(&direct, None)) < 1e-4, "{family}");
        let found = container(&from_gguf).tensors;
        let expected = container(&direct).tensors;
        // This one's tower has no projector file.
        let is_shared = |name: &&str| family != "qwen3.5" || !name.starts_with("vision/");
        assert!(found.names().eq(expected.names().filter(is_shared)), "{family}");
        for (name, found) in found.iter() {
            let expected = expected.get(name).unwrap();
            assert!(distance(&found.to_values(), &expected.to_values()) < 1e-6, "{family} {name}");
        }
    }
}

#[test]
fn a_container_has_version_3_names_and_members() {
    let folder = tempfile::tempdir().unwrap();
    for family in ["llama", "qwen3.5-moe", "qwen3.5-vision"] {
        let file =
            container(&convert(&checkpoint(family), folder.path().join("model.ninfer"), None));
        let describe = |(name, it): (&String, &ContainerComponent)| {
            format!("{name} for {:?}: {:#}\n{:?}", it.target, it.config, it.resources.keys())
        };
        let mut lines: Vec<_> = file.components.iter().map(describe).collect();
        for (name, tensor) in file.tensors.iter() {
            let uses = file.uses.iter().filter(|it| it.parameter == name);
            let inputs: String = uses.map(|it| format!(" <- {}", it.input)).collect();
            if !name.contains("/experts/") || name.contains("/experts/5/") {
                lines.push(format!("{name} {tensor:?}{inputs}"));
            }
        }
        insta::assert_snapshot!(format!("container_{family}"), lines.join("\n"));
    }
}

#[test]
fn progress_rises_to_its_total_and_the_source_is_never_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let out = folder.path().join("model.ninfer");
    let calls = Mutex::new(Vec::new());
    let record = |done, total| calls.lock().unwrap().push((done, total));
    Model::open(Path::new("synthetic:tiny-moe"))
        .unwrap()
        .convert(&out, Some(Format::Nvfp4), &record)
        .unwrap();
    let calls = calls.into_inner().unwrap();
    assert!(calls.is_sorted() && calls.last().is_some_and(|(done, total)| done == total));

    let before = fs::read(&out).unwrap();
    let model = Model::open(&out).unwrap();
    assert!(model.convert(&out, Some(Format::Q4), &|_, _| ()).is_err());
    assert!(model.convert(&folder.path().join("k.ninfer"), Some(Format::Q4K), &|_, _| ()).is_err());
    assert!(fs::read(&out).unwrap() == before);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[test]
fn a_container_without_a_model_can_be_inspected_but_not_run() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("loose.ninfer");
    let mut writer = ContainerWriter::new(None);
    writer.component(
        "text",
        ContainerComponent { config: serde_json::json!({}), ..ContainerComponent::default() },
    );
    writer.tensor("loose", Tensor::from_values(vec![2, 3], vec![1.0; 6]));
    writer.write(&path, &[], &|_, _| ()).unwrap();
    let inspection = inspect(&path).unwrap();
    assert!(!inspection.has_model());
    assert_eq!((inspection.tensor_bytes, inspection.formats["f32"].weights), (24, 6));
    assert!(refusal(folder.path(), &path).contains("no model"));
}

#[test]
fn newer_and_shortened_containers_get_different_messages() {
    let folder = tempfile::tempdir().unwrap();
    let path = convert(&checkpoint("qwen3"), folder.path().join("model.ninfer"), Some(Format::Q4));
    let mut bytes = fs::read(&path).unwrap();
    fs::write(&path, &bytes[..bytes.len() - 1]).unwrap();
    assert!(refusal(folder.path(), &path).contains("cut short"));
    bytes[7] = 4;
    fs::write(&path, bytes).unwrap();
    assert!(refusal(folder.path(), &path).contains("version 4"));
}

#[test]
fn a_stored_config_has_what_the_model_needs_and_no_more() {
    let mut file = CheckpointFile::of("qwen3.5-moe");
    let yarn = serde_json::json!({ "rope_type": "yarn", "factor": 4.0 });
    file.config["rope_scaling"] = yarn.clone();
    // More than a container's config can hold.
    file.config["quantization_config"] = serde_json::json!({ "ignore": vec!["a.long.name"; 4000] });
    let folder = file.save();
    let converted = convert(folder.path(), folder.path().join("model.ninfer"), None);

    let stored = &container(&converted).components["text"].config;
    assert_eq!(stored["rope_scaling"], yarn);
    for member in ["quantization_config", "hidden_act", "transformers_version"] {
        assert!(stored.get(member).is_none(), "{member} in {stored}");
    }
    assert_eq!(logits(&converted, None), logits(&folder, None));
}

//! The attention op has no sliding window, so one that would matter is refused, from every source.

use std::path::Path;

use ninfer_models::Model;
use ninfer_weights::gguf::MetadataValue;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::checkpoint_file::CheckpointFile;
use crate::gguf_file::GgufFile;
use crate::{FAMILIES, checkpoint, convert, logits};

/// Those of every test model.
const POSITIONS: usize = 512;

/// The family's checkpoint, with `members` added to its text config.
fn checkpoint_with(family: &'static str, members: Value) -> TempDir {
    let mut file = CheckpointFile::of(family);
    let pointer = if file.config.get("text_config").is_some() { "/text_config" } else { "" };
    let text = file.config.pointer_mut(pointer).unwrap().as_object_mut().unwrap();
    text.extend(members.as_object().unwrap().clone());
    file.save()
}

/// The model, and its conversion, must run with a context of `window` and with no longer one.
fn assert_runs_only_within(path: &Path, window: usize) {
    let folder = tempfile::tempdir().unwrap();
    let converted = convert(path, folder.path().join("model.ninfer"), None);
    for path in [path, &converted] {
        let model = Model::open(path).unwrap();
        model.program(None, Some(window)).unwrap();
        assert_eq!(model.program(None, None).is_ok(), window >= POSITIONS, "{model:?}");
        let error = model.program(None, Some(window + 1)).unwrap_err().to_string();
        assert!(error.contains("sliding-window attention"), "{error}");
        assert!(error.contains(&format!("--max-context {window} ")), "{error}");
    }
}

#[test]
fn a_checkpoints_window_bounds_the_context() {
    for family in FAMILIES {
        for window in [16, POSITIONS] {
            let members = json!({ "use_sliding_window": true, "sliding_window": window });
            assert_runs_only_within(checkpoint_with(family, members).path(), window);
        }
    }
    // Only Qwen3 needs the switch.
    assert_runs_only_within(checkpoint_with("llama", json!({ "sliding_window": 16 })).path(), 16);
}

#[test]
fn one_sliding_layer_is_enough() {
    let members = json!({
        "use_sliding_window": true,
        "sliding_window": 16,
        "layer_types": ["full_attention", "sliding_attention"],
    });
    assert_runs_only_within(checkpoint_with("qwen3", members).path(), 16);
}

#[test]
fn a_ggufs_window_bounds_the_context() {
    let folder = tempfile::tempdir().unwrap();
    for family in FAMILIES {
        let mut file = GgufFile::of(family);
        let architecture = file.metadata["general.architecture"].as_str().unwrap();
        let key = format!("{architecture}.attention.sliding_window");
        for window in [16, POSITIONS] {
            file.set(&key, MetadataValue::Int(window as i64));
            assert_runs_only_within(&file.save(folder.path()), window);
        }
        file.set(&key, MetadataValue::Int(0));
        Model::open(&file.save(folder.path())).unwrap().program(None, None).unwrap();
    }
}

#[test]
fn a_window_that_is_absent_or_switched_off_changes_nothing() {
    for family in FAMILIES {
        for members in [
            json!({ "use_sliding_window": false, "sliding_window": 16 }),
            json!({ "use_sliding_window": true, "sliding_window": null }),
            json!({ "use_sliding_window": true, "sliding_window": 0 }),
            json!({ "use_sliding_window": true, "sliding_window": -1 }),
        ] {
            let folder = checkpoint_with(family, members);
            assert_eq!(logits(folder, None), logits(checkpoint(family), None));
        }
    }
}

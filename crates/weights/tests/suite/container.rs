//! Reading `.ninfer` files that the crate's writer had no part in.

use std::fs;

use ninfer_weights::container::{ActivationPolicy, Use};
use ninfer_weights::{Container, ModelFile, open};
use serde_json::{Value, json};

use crate::files::{
    Folder, SET_ID, blames, container, continuation, floats, padded, refuses, values,
};

const TEMPLATE: &[u8] = b"{{ a fine-tune's own template }}";

struct SampleTensor {
    id: &'static str,
    shape: &'static [usize],
    /// The format's name in version 3, and before it.
    formats: [&'static str; 2],
    layout: &'static str,
    bytes: Vec<u8>,
}

/// The integer tensors hold the codes 1, -1, the largest and the least, under a scale of 0.5.
fn objects() -> [SampleTensor; 8] {
    let sparse = |len: usize, set: &[(usize, u8)]| {
        let mut bytes = vec![0; len];
        for &(at, byte) in set {
            bytes[at] = byte;
        }
        bytes
    };
    let tensor = |id, shape: &'static [usize], formats, layout, bytes| SampleTensor {
        id,
        shape,
        formats,
        layout,
        bytes,
    };
    let split = "row_split_k128_v1";
    let plain = "contiguous_le_v1";
    let q4 = sparse(260, &[(0, 0xf1), (1, 0x87), (257, 0x38)]);
    let q5 = sparse(516, &[(0, 0xf1), (1, 0x0f), (256, 0x0a), (513, 0x38)]);
    let q6 = sparse(516, &[(0, 0xf1), (1, 0x0f), (256, 0x9c), (513, 0x38)]);
    let q8 = sparse(264, &[(0, 1), (1, 0xff), (2, 0x7f), (3, 0x81), (257, 0x38)]);
    let fp8 = sparse(260, &[(0, 0x38), (3, 0xfe), (257, 0x3f), (259, 0x40)]);
    // Row 33, column 17 is -6 under a scale of 2; the divisor is 4.
    let nvfp4 = sparse(4612, &[(33 * 32 + 8, 0xf0), (4117, 0x40), (4610, 0x80), (4611, 0x40)]);
    [
        tensor("q4", &[1, 4], ["q4_g64_fp16", "Q4G64_F16S"], split, q4),
        tensor("q5", &[1, 4], ["q5_g64_fp16", "Q5G64_F16S"], split, q5),
        tensor("q6", &[1, 4], ["q6_g64_fp16", "Q6G64_F16S"], split, q6),
        tensor("q8", &[1, 4], ["q8_g32_fp16", "W8G32_F16S"], split, q8),
        tensor(
            "fp8",
            &[2, 2],
            ["fp8_e4m3fn_row_bf16", "FP8_E4M3FN_ROW_BF16S"],
            "row_scale_v1",
            fp8,
        ),
        tensor("nvfp4", &[128, 64], ["nvfp4", "NVFP4"], "block_scale_k16_m128x4_v1", nvfp4),
        tensor("fp32", &[3, 2], ["fp32", "FP32"], plain, floats(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0])),
        tensor("ids", &[2], ["int32", "I32"], plain, [248_319, -1].map(i32::to_le_bytes).concat()),
    ]
}

/// The directory and payload of a file with every format.
pub(crate) fn sample(version: u8) -> (Value, Vec<u8>) {
    let old = version < 3;
    let key = if old { "name" } else { "id" };
    let spell = |name: &str| {
        if old {
            name.replace("block_scale", "blockscale").replace('_', "-")
        } else {
            name.to_owned()
        }
    };
    let mut records = Vec::new();
    let mut payload = Vec::new();
    let mut bindings = json!({});
    for SampleTensor { id, shape, formats, layout, bytes } in objects() {
        payload = padded(payload, 256);
        records.push(json!({key: id, "kind": "tensor", "shape": shape,
            "format": formats[usize::from(old)], "layout": spell(layout),
            "offset": payload.len(), "bytes": bytes.len()}));
        bindings[id] = json!({"object": id});
        payload.extend(bytes);
    }
    let template = "frontend/chat_template.jinja";
    records.push(json!({key: template, "kind": "resource", "encoding": spell("raw_bytes_v1"),
        "offset": payload.len(), "bytes": TEMPLATE.len()}));
    payload.extend(TEMPLATE);

    let part = |object, start, end| json!({"object": object, "range": [start, end]});
    bindings["rows"] = json!({"parts": [part("fp32", 4, 6), part("fp32", 0, 2)]});
    bindings["elements"] = json!({"parts": [part("fp32", 1, 4)]});
    bindings["torn"] = json!({"parts": [part("q4", 0, 3)]});
    let directory = match version {
        1 => json!({"model_id": "mine", "objects": records}),
        2 => json!({"identity": {"model_id": "mine", "weights_id": "mixed"}, "objects": records}),
        _ => json!({
            "components": {"text": {"config": {"hidden_size": 4},
                "resources": {"chat_template.jinja": template}}},
            "objects": records,
            "bindings": bindings,
            "uses": [{"parameter": "nvfp4", "input": "x", "activation_policy": "AllowA4",
                "auxiliaries": {"activation_input_divisor": {"parts": [part("fp32", 2, 3)]}}}],
            "files": [{"path": null, "payload_bytes": payload.len()}],
            "metadata": {"name": "mine", "free": [1]},
            "provenance": {"free": {}},
        }),
    };
    (directory, payload)
}

fn edited(edit: impl FnOnce(&mut Value)) -> Vec<u8> {
    let (mut directory, payload) = sample(3);
    edit(&mut directory);
    container(3, &directory, &payload)
}

fn check_sample(file: ModelFile) -> Container {
    let ModelFile::Ninfer(file) = file else { panic!("{file:?}") };
    let values = |name| file.tensors.get(name).unwrap().to_values();
    assert_eq!(values("q4"), [0.5, -0.5, 3.5, -4.0]);
    assert_eq!(values("q5"), [0.5, -0.5, 7.5, -8.0]);
    assert_eq!(values("q6"), [0.5, -0.5, 15.5, -16.0]);
    assert_eq!(values("q8"), [0.5, -0.5, 63.5, -63.5]);
    assert_eq!(values("fp8"), [0.5, 0.0, 0.0, -896.0]);
    let set = values("nvfp4").into_iter().enumerate().filter(|&(_, value)| value != 0.0);
    assert_eq!(set.collect::<Vec<_>>(), [(33 * 64 + 17, -3.0)]);
    assert_eq!(values("ids"), [248_319.0, -1.0]);
    assert_eq!(*file.resource("chat_template.jinja").unwrap(), *TEMPLATE);
    assert_eq!(file.name.as_deref(), Some("mine"));
    file
}

#[test]
fn every_version_gives_the_same_tensors_under_any_name_and_template() {
    for version in 1..=3 {
        let (directory, payload) = sample(version);
        let folder = Folder::new();
        let path = folder.put("m.ninfer", container(version, &directory, &payload));
        assert_eq!(check_sample(open(path).unwrap()).version, version);
    }
}

#[test]
fn bindings_join_parts_and_uses_give_their_divisors() {
    let folder = Folder::new();
    let file = check_sample(open(folder.put("m.ninfer", edited(|_| {}))).unwrap());
    let rows = file.tensors.get("rows").unwrap();
    let elements = file.tensors.get("elements").unwrap();
    assert_eq!((rows.shape(), rows.to_values()), (&[2, 2][..], vec![5.0, 6.0, 1.0, 2.0]));
    assert_eq!((elements.shape(), elements.to_values()), (&[3][..], vec![2.0, 3.0, 4.0]));
    let torn = file.tensors.get("torn").unwrap_err().to_string();
    assert!(torn.contains("cuts through quantised rows"), "{torn}");
    let policy = Some(ActivationPolicy::AllowA4);
    let input_divisor = Some(3.0);
    let usage = Use { parameter: "nvfp4".into(), input: "x".into(), policy, input_divisor };
    assert_eq!(file.uses, [usage]);
    assert_eq!(file.components["text"].config["hidden_size"], 4);
}

/// The sample as three files, parted before the payload's bytes `first` and `second`.
pub(crate) fn split_sample(first: usize, second: usize) -> [(&'static str, Vec<u8>); 3] {
    let (mut directory, payload) = sample(3);
    directory["files"] = json!([
        {"path": null, "payload_bytes": first},
        {"path": "m.ninfer.part-0001", "payload_bytes": second - first},
        {"path": "any name", "payload_bytes": payload.len() - second},
    ]);
    [
        ("m.ninfer", container(3, &directory, &payload[..first])),
        ("m.ninfer.part-0001", continuation(1, SET_ID, &payload[first..second])),
        ("any name", continuation(2, SET_ID, &payload[second..])),
    ]
}

#[test]
fn a_file_boundary_may_fall_anywhere() {
    let len = sample(3).1.len();
    for first in [1, 256, 257, 1025, 3000, 7189, 7682, len - 36, len - 2] {
        let folder = Folder::new();
        let [entry, ..] = split_sample(first, first + 1).map(|(name, file)| folder.put(name, file));
        assert_eq!(check_sample(open(entry).unwrap()).tensors.files().len(), 3);
    }
}

#[test]
fn the_faulty_file_of_a_split_set_is_named() {
    let folder = Folder::new();
    let [entry, part, _] = split_sample(10, 20).map(|(name, file)| folder.put(name, file));
    blames(&part, &part, &format!("first file instead: {}", entry.display()));
    for (bytes, cause) in [
        (continuation(1, [8; 16], &[0; 10]), "another conversion"),
        (continuation(2, SET_ID, &[0; 10]), "it is part 2, under the name of part 1"),
        (continuation(1, SET_ID, &[0; 9]), "cut short"),
        (continuation(1, SET_ID, &[0; 11]), "1 bytes longer"),
    ] {
        fs::write(&part, bytes).unwrap();
        blames(&entry, &part, cause);
    }
    fs::remove_file(&part).unwrap();
    blames(&entry, &part, "this part of the model is missing");
}

#[test]
fn too_new_and_cut_short_have_their_own_messages() {
    let (directory, payload) = sample(3);
    refuses(
        container(4, &directory, &payload),
        "this is .ninfer version 4, and this build reads up to version 3; update ninfer",
    );
    let whole = container(3, &directory, &payload);
    let needed = whole.len();
    let found = needed - 1;
    refuses(
        &whole[..found],
        &format!("cut short: it has {found} bytes and needs at least {needed}; download or copy"),
    );
}

#[test]
fn a_directory_that_breaks_a_rule_is_refused() {
    for (pointer, value, cause) in [
        ("/objects/1/offset", json!(256), "\"q5\" overlaps"),
        ("/objects/1/offset", json!(300), "\"q5\" is not aligned"),
        ("/objects/1/id", json!("q4"), "\"q4\" appears twice"),
        ("/objects/0/bytes", json!(259), "259 bytes, but its shape needs 260"),
        ("/objects/5/shape", json!([64, 128]), "which nvfp4 cannot have"),
        ("/objects/8/bytes", json!(999), "beyond the payload"),
        ("/bindings/q4/object", json!("gone"), "absent tensor \"gone\""),
        ("/bindings/rows/parts/0/range/1", json!(8), "takes 4..8 of 6 elements"),
        ("/uses/0/parameter", json!("gone"), "used but not bound"),
        ("/components", json!({}), "no text component"),
        ("/files/0", json!({"\u{1b}[2J": 1}), "unknown field `\u{fffd}[2J`"),
    ] {
        refuses(edited(|directory| *directory.pointer_mut(pointer).unwrap() = value), cause);
    }
    let outside = json!({"path": "../m", "payload_bytes": 1});
    let add = |directory: &mut Value| directory["files"].as_array_mut().unwrap().push(outside);
    refuses(edited(add), "not a plain file name");
}

#[test]
fn a_forks_format_is_named_when_its_tensor_is_asked_for() {
    let folder = Folder::new();
    let bytes = edited(|directory| directory["objects"][0]["format"] = json!("t2_g128_fp16"));
    let path = folder.put("m.ninfer", bytes);
    assert_eq!(values(&path, "ids").len(), 2);
    let error = open(path).unwrap().tensors().get("q4").unwrap_err();
    assert!(error.to_string().contains("\"q4\" has the format \"t2_g128_fp16\""), "{error}");
}

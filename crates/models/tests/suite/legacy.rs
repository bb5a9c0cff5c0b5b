//! Versions 1 and 2, as sparse files with the published models' full inventory.
#![cfg(unix)]

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use ninfer_models::{DraftVocab, Model, ProgramOptions};
use ninfer_program::{Op, Program};
use ninfer_weights::Matrix;
use serde_json::{Value, json};

use crate::refusal;

const Q4: &str = "Q4G64_F16S";
const Q5: &str = "Q5G64_F16S";
const Q6: &str = "Q6G64_F16S";
const Q8: &str = "W8G32_F16S";
const BF16: &str = "BF16";

#[derive(Default)]
struct Inventory {
    objects: Vec<Value>,
    end: usize,
    /// Pairs of an offset and the bytes there.
    resources: Vec<(usize, Vec<u8>)>,
    /// Each tensor's offset, and where its planes of codes and scales put a row.
    places: HashMap<String, RowOffsets>,
}

struct RowOffsets {
    codes: usize,
    code_stride: usize,
    scales: usize,
    scale_stride: usize,
}

impl Inventory {
    fn add(&mut self, name: String, format: &str, shape: &[usize]) {
        let count: usize = shape.iter().product();
        let cols = shape[shape.len() - 1];
        let padded = count / cols * cols.next_multiple_of(128);
        let (low, high, scales) = match format {
            Q4 => (padded / 2, 0, padded / 32),
            Q5 => (padded / 2, padded / 8, padded / 32),
            Q6 => (padded / 2, padded / 4, padded / 32),
            Q8 => (padded, 0, padded / 16),
            BF16 => (2 * count, 0, 0),
            _ => (4 * count, 0, 0),
        };
        let layout = if scales == 0 { "contiguous-le-v1" } else { "row-split-k128-v1" };
        let offset = self.end;
        let bytes = low + high + scales;
        let rows = count / cols;
        self.objects.push(json!({
            "name": name, "kind": "tensor", "shape": shape, "format": format, "layout": layout,
            "offset": offset, "bytes": bytes,
        }));
        let place = RowOffsets {
            codes: offset,
            code_stride: low / rows,
            scales: offset + low + high,
            scale_stride: scales / rows,
        };
        self.places.insert(name, place);
        self.end = (offset + bytes).next_multiple_of(256);
    }

    /// What both models have, around the tensors that `layer` lists for an index.
    fn of(
        hidden: usize,
        layers: usize,
        ends: [&str; 2],
        layer: impl Fn(usize) -> Vec<Listed>,
    ) -> Self {
        let mut inventory = Self::default();
        inventory.add("text/token_embedding".into(), ends[0], &[248_320, hidden]);
        inventory.add("text/output_head".into(), ends[1], &[248_320, hidden]);
        inventory.add("text/final_norm".into(), BF16, &[hidden]);
        for index in 0..layers {
            let norms =
                [("input_norm", BF16, vec![hidden]), ("post_attention_norm", BF16, vec![hidden])];
            for (name, format, shape) in layer(index).into_iter().chain(norms) {
                inventory.add(format!("text/layers/{index}/{name}"), format, &shape);
            }
        }
        inventory
    }

    /// Adds `tensors` under `prefix`, and returns their size.
    fn add_all(&mut self, prefix: &str, tensors: Vec<Listed>) -> u64 {
        let mut bytes = 0;
        for (name, format, shape) in tensors {
            self.add(format!("{prefix}{name}"), format, &shape);
            bytes += self.objects[self.objects.len() - 1]["bytes"].as_u64().unwrap();
        }
        bytes
    }

    fn add_resource(&mut self, name: &str, bytes: Vec<u8>) {
        self.objects.push(json!({
            "name": name, "kind": "resource", "encoding": "raw-bytes-v1",
            "offset": self.end, "bytes": bytes.len(),
        }));
        let offset = self.end;
        self.end = (offset + bytes.len()).next_multiple_of(256);
        self.resources.push((offset, bytes));
    }

    /// Writes the file, in which each of `marks` is a row that begins with a positive weight.
    fn save(&self, path: &Path, version: u8, mut root: Value, marks: &[(&str, usize)]) {
        root["objects"] = self.objects.clone().into();
        let json = root.to_string();
        let header =
            [&b"NINFER\0"[..], &[version], &(json.len() as u64).to_le_bytes(), json.as_bytes()]
                .concat();
        let file = File::create(path).unwrap();
        let payload = header.len().next_multiple_of(4096);
        file.set_len((payload + self.end) as u64).unwrap();
        file.write_all_at(&header, 0).unwrap();
        for (offset, bytes) in &self.resources {
            file.write_all_at(bytes, (payload + offset) as u64).unwrap();
        }
        for (name, row) in marks {
            let place = self
                .places
                .get(*name)
                .unwrap_or_else(|| &self.places[&format!("text/layers/{name}")]);
            file.write_all_at(&[1, 0x3c], (payload + place.codes + row * place.code_stride) as u64)
                .unwrap();
            if place.scale_stride > 0 {
                file.write_all_at(
                    &[0, 0x3c],
                    (payload + place.scales + row * place.scale_stride) as u64,
                )
                .unwrap();
            }
        }
    }
}

/// One row of a table of tensors: a name, a format and a shape.
type Listed = (&'static str, &'static str, Vec<usize>);

fn mixer_vectors(index: usize, value_heads: usize) -> Vec<Listed> {
    if index % 4 == 3 {
        return vec![
            ("attention/query_norm", BF16, vec![256]),
            ("attention/key_norm", BF16, vec![256]),
        ];
    }
    vec![
        ("gdn/a_log", "FP32", vec![value_heads]),
        ("gdn/dt_bias", "FP32", vec![value_heads]),
        ("gdn/convolution", BF16, vec![4, 4096 + 128 * value_heads]),
        ("gdn/norm", BF16, vec![128]),
    ]
}

fn dense_layer(index: usize) -> Vec<Listed> {
    let mixer = match index % 4 {
        3 => vec![
            ("attention/query_key", Q4, vec![7168, 5120]),
            ("attention/gate_value", Q5, vec![7168, 5120]),
            ("attention/output", Q5, vec![5120, 6144]),
        ],
        _ => vec![
            ("gdn/query_key", Q4, vec![4096, 5120]),
            ("gdn/value_z", Q5, vec![12_288, 5120]),
            ("gdn/a_projection", BF16, vec![48, 5120]),
            ("gdn/b_projection", BF16, vec![48, 5120]),
            ("gdn/output", Q5, vec![5120, 6144]),
        ],
    };
    let mlp = vec![("mlp/gate_up", Q4, vec![34_816, 5120]), ("mlp/down", Q5, vec![5120, 17_408])];
    [mixer, mixer_vectors(index, 48), mlp].concat()
}

fn moe_layer(index: usize) -> Vec<Listed> {
    let mixer = match index % 4 {
        3 => vec![
            ("attention/query_key_gate_value", Q8, vec![9216, 2048]),
            ("attention/output", Q8, vec![2048, 4096]),
        ],
        _ => vec![
            ("gdn/query_key_value_z", Q8, vec![12_288, 2048]),
            ("gdn/a_b_projection", BF16, vec![64, 2048]),
            ("gdn/output", Q8, vec![2048, 4096]),
        ],
    };
    let experts = vec![
        ("moe/router_shared_gate", BF16, vec![257, 2048]),
        ("moe/routed_gate_up", Q4, vec![256 * 1024, 2048]),
        (
            "moe/routed_down",
            if [34, 38, 39].contains(&index) { Q6 } else { Q5 },
            vec![256 * 2048, 512],
        ),
        ("moe/shared_gate_up", Q8, vec![1024, 2048]),
        ("moe/shared_down", Q8, vec![2048, 512]),
    ];
    [mixer, mixer_vectors(index, 32), experts].concat()
}

/// For each matrix of an op, whether `row` is marked.
fn marked(op: &Op, row: usize) -> Vec<bool> {
    let is_marked =
        |matrix: &Matrix| row < matrix.rows() && matrix.slice(row..row + 1).to_values()[0] > 0.0;
    op.matrices().into_iter().map(is_marked).collect()
}

/// The bytes that one token reads, counted as the C++ engine publishes them: with the layers' vectors.
fn decode_bytes(program: &Program, inventory: &Inventory) -> u64 {
    let is_vector = |object: &&Value| {
        let name = object["name"].as_str().unwrap();
        object["shape"][1].is_null() || name.ends_with("convolution")
    };
    let vectors = inventory.objects.iter().filter(is_vector);
    program.decode_weight_bytes(1)
        + vectors.map(|object| object["bytes"].as_u64().unwrap()).sum::<u64>()
}

#[test]
fn version_1_of_the_dense_model() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("27b.ninfer");
    let inventory = Inventory::of(5120, 64, [Q6, Q6], dense_layer);
    let marks = [
        ("0/gdn/query_key", 2048),
        ("0/gdn/value_z", 6144),
        ("0/mlp/gate_up", 17_408),
        ("3/attention/query_key", 6144),
        ("3/attention/gate_value", 0),
    ];
    inventory.save(&path, 1, json!({ "model_id": "qwen3.6-27b" }), &marks);
    let model = Model::open(&path).unwrap();
    assert_eq!((model.name(), model.architecture()), ("qwen3.6-27b", "qwen3.5"));
    let program = model.program(None, None).unwrap();
    assert_eq!(decode_bytes(&program, &inventory), 15_385_042_944);
    assert_eq!(marked(&program.ops()[1], 0), [false, true, false, true, false, false]);
    assert_eq!(marked(&program.ops()[4], 0), [false, true]);
    assert_eq!(marked(&program.ops()[16], 0), [false, true, true, false]);

    inventory.save(&path, 1, json!({ "model_id": "qwen9" }), &[]);
    assert!(refusal(folder.path(), &path).contains("\"qwen9\" is not known"));
}

#[test]
fn version_2_of_the_moe_model() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("35b.ninfer");
    let inventory = Inventory::of(2048, 40, [Q8, Q6], moe_layer);
    let identity =
        json!({ "identity": { "model_id": "qwen3.6-35b-a3b", "weights_id": "groupwise-int" } });
    let marks = [
        ("0/gdn/query_key_value_z", 4096),
        ("0/gdn/a_b_projection", 32),
        ("0/moe/router_shared_gate", 256),
        ("0/moe/shared_gate_up", 512),
        ("0/moe/routed_gate_up", 5 * 1024 + 512),
        ("3/attention/query_key_gate_value", 4096 + 512),
    ];
    inventory.save(&path, 2, identity, &marks);
    let program = Model::open(&path).unwrap().program(None, None).unwrap();
    assert_eq!(decode_bytes(&program, &inventory), 2_522_379_264);
    assert_eq!(marked(&program.ops()[1], 0), [false, false, true, false, false, true]);
    let experts = &program.ops()[4];
    assert_eq!(marked(experts, 0), [false, false, false, false, true, false, true, false]);
    assert_eq!(marked(experts, 5 * 512), [false, false, true, false, false, false, false, false]);
    assert_eq!(marked(&program.ops()[13], 0), [false, false, true, false]);
}

#[test]
fn the_mtp_head_of_version_2() {
    let folder = tempfile::tempdir().unwrap();
    let mut inventory = Inventory::of(5120, 64, [Q6, Q6], dense_layer);
    let norm = |name| (name, BF16, vec![5120]);
    let mut head = vec![
        ("input_projection", Q8, vec![5120, 10_240]),
        ("layer/attention/query_key_gate_value", Q8, vec![14_336, 5120]),
        ("layer/attention/query_norm", BF16, vec![256]),
        ("layer/attention/key_norm", BF16, vec![256]),
        ("layer/attention/output", Q8, vec![5120, 6144]),
        ("layer/mlp/gate_up", Q8, vec![34_816, 5120]),
        ("layer/mlp/down", Q8, vec![5120, 17_408]),
    ];
    head.extend(["embedding_norm", "hidden_norm", "final_norm"].map(norm));
    head.extend(["layer/input_norm", "layer/post_attention_norm"].map(norm));
    assert_eq!(inventory.add_all("mtp/", head), 451_267_584);
    let proposal = vec![("", Q4, vec![131_072, 5120]), ("_token_ids", "I32", vec![131_072])];
    inventory.add_all("text/draft_head", proposal);
    let path = folder.path().join("27b.ninfer");
    let root = json!({ "model_id": "qwen3.8-27b" });
    let marks = [
        ("mtp/layer/attention/query_key_gate_value", 7168),
        ("text/draft_head", 3),
        ("text/draft_head_token_ids", 0),
    ];
    inventory.save(&path, 2, root, &marks);

    let options = ProgramOptions { draft: Some(DraftVocab::Reduced), ..ProgramOptions::default() };
    let program = Model::open(&path).unwrap().program_with(&options).unwrap();
    let [.., inputs, _, _, _, _, _, _, head, _] = program.ops() else { panic!("too few ops") };
    assert_eq!(marked(inputs, 0), [false, false, true, false]);
    assert_eq!(marked(head, 3), [true]);
    assert_eq!([0, 1].map(|column| program.draft_tokens().unwrap()[column]), [0x3c01, 0]);
}

#[test]
fn the_tower_of_version_2() {
    let folder = tempfile::tempdir().unwrap();
    let mut inventory = Inventory::of(5120, 64, [Q6, Q6], dense_layer);
    let vector = |name, width| (name, BF16, vec![width]);
    let ends = vec![
        ("patch_embedding", Q6, vec![1152, 1536]),
        vector("patch_embedding_bias", 1152),
        ("position_embedding", BF16, vec![2304, 1152]),
        vector("merger/norm/weight", 1152),
        vector("merger/norm/bias", 1152),
        ("merger/fc1", Q8, vec![4608, 4608]),
        vector("merger/fc1_bias", 4608),
        ("merger/fc2", Q8, vec![5120, 4608]),
        vector("merger/fc2_bias", 5120),
    ];
    let mut block = vec![
        ("attention/qkv", Q4, vec![3456, 1152]),
        vector("attention/qkv_bias", 3456),
        ("attention/output", Q5, vec![1152, 1152]),
        vector("attention/output_bias", 1152),
        ("mlp/fc1", Q4, vec![4304, 1152]),
        vector("mlp/fc1_bias", 4304),
        ("mlp/fc2", Q5, vec![1152, 4304]),
        vector("mlp/fc2_bias", 1152),
    ];
    block.extend(
        ["norm1/weight", "norm1/bias", "norm2/weight", "norm2/bias"].map(|it| vector(it, 1152)),
    );
    let mut bytes = inventory.add_all("vision/", ends);
    for layer in 0..27 {
        bytes += inventory.add_all(&format!("vision/layers/{layer}/"), block.clone());
    }
    assert_eq!(bytes, 295_711_648);
    let settings = json!({ "size": { "shortest_edge": 65_536, "longest_edge": 16_777_216 } });
    inventory.add_resource("frontend/preprocessor_config.json", settings.to_string().into());
    let path = folder.path().join("27b.ninfer");
    let root = json!({ "model_id": "qwen3.6-27b" });
    inventory.save(&path, 2, root, &[("vision/layers/0/attention/qkv", 1152)]);

    let tower = Model::open(&path).unwrap().tower(None).unwrap().unwrap();
    assert_eq!(tower.processor().max_tile_patches(), 65_536);
    let program = tower.program(None).unwrap();
    assert_eq!((program.vocab(), program.input_embeds_width()), (5120, 1536 + 1152));
    assert_eq!(marked(&program.ops()[4], 0), [false, true, false]);
}

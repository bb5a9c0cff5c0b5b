//! Version 3 is a promise: the files in `tests/data/ninfer`, which ninfer 0.1.0 wrote, must always
//! open whole and compute what they computed then.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use ninfer_models::{DraftVocab, Model, ProgramOptions, Tower};
use ninfer_picture::{Rgb, Size};
use ninfer_program::{InputEmbeds, LogitsOutput, LogitsRequest, Pass, Span};
use ninfer_weights::Format;

use crate::{BLOCK_TABLE, checkpoint, container, convert, data, distance, gguf, load};

/// The first values of the last row that each network gives: `text`, `mtp` and `vision`.
type Outputs = BTreeMap<String, Vec<f32>>;

const KEPT_VALUES: usize = 24;

/// Each file's name, `MODEL.SOURCE.FORMAT.ninfer`, with what it computed.
fn recorded() -> BTreeMap<String, Outputs> {
    serde_json::from_slice(&fs::read(data("ninfer/outputs.json")).unwrap()).unwrap()
}

fn path(name: &str) -> PathBuf {
    data(&format!("ninfer/{name}"))
}

fn whole_row() -> LogitsRequest<'static> {
    LogitsRequest { all_logits: true, ..LogitsRequest::default() }
}

fn kept(rows: &[LogitsOutput]) -> Vec<f32> {
    rows[rows.len() - 1].logits[..KEPT_VALUES].to_vec()
}

fn outputs(model: &Model) -> Outputs {
    let draft = model.has_mtp_head().then_some(DraftVocab::Full);
    let program = model.program_with(&ProgramOptions { draft, ..Default::default() }).unwrap();
    let mut executor = load(&program);
    let tokens: Vec<u32> = (0..12).map(|index| 260 + 9 * index).collect();
    let logit_rows = &[whole_row()];
    let span = Span { tokens: &tokens, block_table: &BLOCK_TABLE, logit_rows, ..Span::default() };

    let mut outputs = Outputs::new();
    outputs.insert("text".into(), kept(&executor.run(&[span]).unwrap()));
    if draft.is_some() {
        let following = Span { tokens: &tokens[1..], ..span };
        outputs.insert("mtp".into(), kept(&executor.run_pass(Pass::Mtp, &[following]).unwrap()));
    }
    if let Some(tower) = model.tower(None).unwrap() {
        outputs.insert("vision".into(), kept(&see_gradient(&tower)));
    }
    outputs
}

/// The tower's last row for the first image tile of a gradient.
fn see_gradient(tower: &Tower) -> Vec<LogitsOutput> {
    let size = Size::new(32, 32);
    let bytes = (0..3 * size.pixels()).map(|index| (index * 7 % 251) as u8).collect();
    let plan = tower.processor().plan_image(size).unwrap();
    let tile = plan.image(&Rgb::new(size, bytes)).picture().tile(0);
    let span = Span {
        tokens: &vec![0; tile.coordinates.len()],
        block_table: &BLOCK_TABLE,
        coordinates: Some(&tile.coordinates),
        input_embeds: &[InputEmbeds { first: 0, values: &tile.pixel_values }],
        logit_rows: &[whole_row()],
        ..Span::default()
    };
    load(&tower.program(None).unwrap()).run(&[span]).unwrap()
}

#[test]
fn kept_files_compute_what_they_did_when_they_were_written() {
    let recorded = recorded();
    assert_eq!(recorded.len(), 7);
    for (name, expected) in recorded {
        let found = outputs(&Model::open(&path(&name)).unwrap());
        assert!(found.keys().eq(expected.keys()), "{name} has {:?}", found.keys());
        for (network, expected) in expected {
            let distance = distance(&found[&network], &expected);
            assert!(distance < 1e-4, "{name}, {network}: {distance}");
        }
    }
}

#[test]
fn converting_again_gives_the_same_tensors_and_uses() {
    let folder = tempfile::tempdir().unwrap();
    for name in recorded().into_keys() {
        let parts: Vec<_> = name.rsplitn(4, '.').collect();
        let [_, format, source, model] = parts[..] else { panic!("{name}") };
        let source = if source == "gguf" { gguf(model) } else { checkpoint(model) };
        let format = Format::TARGETS.into_iter().find(|target| target.name() == format);
        let new = container(&convert(&source, folder.path().join("new.ninfer"), format));
        let old = container(&path(&name));

        assert!(new.components.keys().eq(old.components.keys()), "{name}");
        assert_eq!(new.uses, old.uses, "{name}");
        assert!(new.tensors.names().eq(old.tensors.names()), "{name}");
        for (tensor, expected) in old.tensors.iter() {
            let found = new.tensors.get(tensor).unwrap();
            assert_eq!(format!("{found:?}"), format!("{expected:?}"), "{name} {tensor}");
            // A GGUF's `a_log` is a logarithm, whose last bit depends on the maths library.
            let distance = distance(&found.to_values(), &expected.to_values());
            let bound = if tensor.ends_with("a_log") { 1e-6 } else { 0.0 };
            assert!(distance <= bound, "{name} {tensor}: {distance}");
        }
    }
}

//! Vision towers on each tuned back end, against the reference.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use libtest_mimic::{Completion, Failed, Trial};
use ninfer_engine::Tower;
use ninfer_models::Model;
use ninfer_program::{Backend, ImageTile, Program};
use ninfer_reference::Reference;
use ninfer_tests::Subject;
use ninfer_weights::Format;

use crate::data::{self, SMOLVLM};
use crate::drift::{Bounds, compare_rows};
use crate::scene;

/// The pictures of one step, each with the tokens that it is cut to, since the reference is slow.
const SHEETS: [(&str, usize); 2] = [("shapes", 5), ("sign", 2)];
/// The same for towers so small that whole pictures take no time.
const WHOLE_SHEETS: [(&str, usize); 2] = [("shapes", usize::MAX), ("sign", usize::MAX)];

/// One tower, whose reference output is computed once for all back ends.
struct Check {
    quantize: Option<Format>,
    sheets: [(&'static str, usize); 2],
    expected: OnceLock<Result<Vec<f32>, Failed>>,
}

/// Whether the back end runs a published model's picture in seconds, wherever it runs at all.
pub(crate) fn is_fast(subject: &Subject) -> bool {
    ["cuda", "cpu-avx512", "cpu-avx2", "cpu-neon"].contains(&subject.name.as_str())
}

pub(crate) fn trials() -> Vec<Trial> {
    let checkpoint = |name| Some(data::path(&format!("checkpoints/{name}")));
    let synthetic = |name| Some(PathBuf::from(format!("synthetic:{name}")));
    // Those that are whole take the reference half a minute or more.
    let towers = [
        ("qwen3.5-vision", checkpoint("qwen3.5-vision"), None, WHOLE_SHEETS, false),
        ("idefics3", checkpoint("idefics3"), None, WHOLE_SHEETS, false),
        ("two-blocks", synthetic("tiny-vision"), None, SHEETS, false),
        ("two-blocks-q8", synthetic("tiny-vision"), Some(Format::Q8), SHEETS, false),
        ("qwen3.6-27b", synthetic("qwen3.6-27b-vision"), Some(Format::Q8), SHEETS, true),
        ("smolvlm", None, None, SHEETS, true),
    ];
    let (subjects, mut trials) = (ninfer_tests::tuned(), Vec::new());
    for (name, path, quantize, sheets, is_whole) in towers {
        let check = Arc::new(Check { quantize, sheets, expected: OnceLock::new() });
        trials.extend(subjects.iter().map(|subject| {
            let (check, path) = (check.clone(), path.clone());
            let trial = subject.trial(&format!("tower/{name}"), move |backend| match path {
                Some(path) => check.run(backend, &path),
                None => SMOLVLM.test(|folder| check.run(backend, folder)),
            });
            trial.with_ignored_flag(is_whole && subject.name != "cuda")
        }));
    }
    trials
}

impl Check {
    fn run(&self, backend: &dyn Backend, path: &Path) -> Result<Completion, Failed> {
        let tower = Model::open(path)?.tower(None)?.ok_or("the model has no tower")?;
        let (program, processor) = (tower.program(self.quantize)?, tower.processor());
        let mut sheets = Vec::new();
        for (name, tokens) in self.sheets {
            let picture = scene::read(name, 1)?.remove(0);
            let prepared = processor.plan_image(picture.size())?.image(&picture);
            let mut sheet = prepared.picture().tile(0);
            sheet.coordinates.truncate(tokens.saturating_mul(processor.group()));
            sheet.pixel_values.truncate(sheet.coordinates.len() * program.input_embeds_width());
            sheets.push(sheet);
        }
        let found = encode(backend, &program, &sheets)?;
        let expected =
            self.expected.get_or_init(|| encode(&Reference::default(), &program, &sheets));
        compare_rows("a token's row", &found, &expected.clone()?, program.vocab(), Bounds::TUNED)?;
        Ok(Completion::Completed)
    }
}

fn encode(
    backend: &dyn Backend,
    program: &Program,
    sheets: &[ImageTile],
) -> Result<Vec<f32>, Failed> {
    let patches = sheets.iter().map(|sheet| sheet.coordinates.len()).sum();
    Ok(Tower::load(backend, program, patches, &|_| ())?.encode(sheets)?.concat())
}

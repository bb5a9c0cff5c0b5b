//! What would fit where a model does not. Each quantisation is planned before it is named.

use std::cmp::Reverse;

use indicatif::HumanBytes;
use ninfer_models::{Model, ProgramOptions};
use ninfer_placement::{Machine, Request, Shortfall, USABLE_CONTEXT};
use ninfer_program::Program;
use ninfer_weights::{Format, Matrix, Row, RowSource};

/// What `--quantize` can make, the best first.
const TARGETS: [Format; 4] = [Format::Q8, Format::Q6, Format::Q5, Format::Q4];
/// Smaller types, which only a GGUF file brings.
const GGUF_TYPES: [Format; 4] = [Format::Q3K, Format::Q2K, Format::Iq2Xxs, Format::Iq1S];

/// The ways out of `shortfall`, in a sentence. `options` made the request's program.
pub(crate) fn find(
    shortfall: &Shortfall,
    request: Request<'_>,
    machine: &Machine,
    model: &Model,
    options: ProgramOptions,
) -> String {
    let mut ways = Vec::new();
    if let Some(context) = shortfall.largest_context {
        ways.push(format!("lower the context to {context} or less"));
        ways.push("narrow --kv-dtype".into());
    }
    let pool = request.config.pool.unwrap_or_default();
    let flags = [
        (request.config.step_tokens.is_some(), "lower --prefill-chunk"),
        (request.config.sequences > 1, "lower --batch"),
        (pool.sequences.is_some(), "lower --max-concurrency"),
        (pool.tokens.is_some(), "lower --kv-capacity"),
        (pool.snapshots > Some(0), "lower --device-state-slots"),
        (request.swap_bytes > 0, "lower --host-kv-mib or --host-state-slots"),
    ];
    ways.extend(flags.into_iter().filter(|flag| flag.0).map(|flag| flag.1.into()));
    ways.extend(smaller_weights(request, machine, model, options));
    if ways.is_empty() {
        return "no quantisation of it would fit, so free some memory or choose a smaller model"
            .into();
    }
    ways.join(", or ")
}

/// The best format that fits with the wanted context, or else with a usable one, or else with the longest.
fn smaller_weights(
    request: Request<'_>,
    machine: &Machine,
    model: &Model,
    options: ProgramOptions,
) -> Option<String> {
    let quantised = TARGETS.into_iter().filter_map(|target| {
        let program =
            model.program_with(&ProgramOptions { quantize: Some(target), ..options }).ok()?;
        let size = HumanBytes(program.weight_bytes());
        Some((program, format!("use --quantize {target}, which fits with {size} of weights")))
    });
    let files = GGUF_TYPES.into_iter().map(|format| {
        let program = outline_in(request.program, format);
        let (size, name) = (HumanBytes(program.weight_bytes()), format.name().to_uppercase());
        (
            program,
            format!("take a file of {size} or less, which fits and is about the size of {name}"),
        )
    });
    let mut short = Vec::new();
    for (program, way) in quantised.chain(files) {
        let program = &machine.backend().support().widen(&program);
        if program.weight_bytes() >= request.program.weight_bytes() {
            continue;
        }
        match (Request { program, ..request }).place(machine) {
            Ok(placement) if placement.is_context_short => {
                short.push((placement.capacity.context, way))
            }
            Ok(_) => return Some(way),
            Err(_) => {}
        }
    }
    let best = short.into_iter().min_by_key(|(context, _)| Reverse(USABLE_CONTEXT.min(*context)));
    best.map(|(context, way)| format!("{way}, but only {context} tokens of context"))
}

/// The program's shapes with the layers' matrices in `format`, for sizing only. Real files keep the
/// embedding table and the head wider too.
fn outline_in(program: &Program, format: Format) -> Program {
    let tokens = program.embedded_tokens();
    program.map_matrices(|matrix| {
        let narrow = Matrix::new(format, matrix.rows(), matrix.cols(), Blank);
        let stays = matrix.rows() == tokens || narrow.bytes() >= matrix.bytes();
        if stays { matrix.clone() } else { narrow }
    })
}

/// Rows that nobody has.
struct Blank;

impl RowSource for Blank {
    fn read(&self, _: usize, _: &mut Row) {}
}

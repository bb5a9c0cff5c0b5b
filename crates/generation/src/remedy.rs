//! What would fit where a model does not. Each quantisation is planned before it is named.

use indicatif::HumanBytes;
use ninfer_models::{Model, ProgramOptions};
use ninfer_placement::{Machine, Request, Shortfall};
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
    let fits = |program: &Program| {
        let program = &machine.backend().support().widen(program);
        program.weight_bytes() < request.program.weight_bytes()
            && Request { program, ..request }.place(machine).is_ok_and(|it| !it.is_context_short)
    };
    let quantised = TARGETS.into_iter().find_map(|target| {
        let program = model.program_with(&ProgramOptions { quantize: Some(target), ..options });
        let size = HumanBytes(program.ok().filter(fits)?.weight_bytes());
        Some(format!("use --quantize {target}, which fits with {size} of weights"))
    });
    let smaller_file = |format| {
        let size =
            HumanBytes(Some(outline_in(request.program, format)).filter(fits)?.weight_bytes());
        let name = format.name().to_uppercase();
        Some(format!("take a file of {size} or less, which fits and is about the size of {name}"))
    };

    let mut ways = Vec::new();
    if let Some(context) = shortfall.largest_context {
        ways.push(format!("lower the context to {context} or less"));
        ways.push("narrow --kv-dtype".into());
    }
    let pool = request.config.pool.unwrap_or_default();
    let flags = [
        (pool.sequences.is_some(), "lower --max-concurrency"),
        (pool.tokens.is_some(), "lower --kv-capacity"),
        (pool.snapshots > Some(0), "lower --device-state-slots"),
        (request.swap_bytes > 0, "lower --host-kv-mib or --host-state-slots"),
    ];
    ways.extend(flags.into_iter().filter(|flag| flag.0).map(|flag| flag.1.into()));
    ways.extend(quantised.or_else(|| GGUF_TYPES.into_iter().find_map(smaller_file)));
    if ways.is_empty() {
        return "no quantisation of it would fit, so free some memory or choose a smaller model"
            .into();
    }
    ways.join(", or ")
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

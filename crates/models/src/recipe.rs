//! Which format each matrix gets when a model is quantised.

use ninfer_weights::container::holds;
use ninfer_weights::{Format, Scaling};

use crate::Error;
use crate::config::Config;
use crate::parameter::{Parameter, Part};

/// Refuses a format that has no encoder.
pub(crate) fn target(quantize: Option<Format>) -> Result<Option<Format>, Error> {
    match quantize {
        Some(target) if !Format::TARGETS.contains(&target) => Err(Error::Target(target)),
        _ => Ok(quantize),
    }
}

/// The format for `parameter`, which has `cols` columns and is `stored` so, when the user asks for
/// `target`.
pub(crate) fn format(
    config: &Config,
    parameter: Parameter,
    cols: usize,
    stored: Format,
    target: Format,
) -> Format {
    use Format::*;
    let format = match (parameter.part, target) {
        // These are tiny, and their errors choose other experts or build up in the recurrent state.
        (Part::Router | Part::SharedScore | Part::DeltaA | Part::DeltaB, _) => {
            if stored == F32 || stored == F16 { F32 } else { Bf16 }
        }
        _ if parameter.draft => companion(cols, stored, target),
        (Part::Embedding, Q4 | Q5) if !config.tied => Q5,
        (Part::Embedding | Part::Head, Q4 | Q5) => Q6,
        (Part::Embedding | Part::Head, Nvfp4) => Q8,
        (_, Q4) if is_sensitive(config, parameter) => Q5,
        (_, Q5) if is_sensitive(config, parameter) => Q6,
        _ => target,
    };
    if holds(format, cols) { format } else { Q8 }
}

/// The format for a matrix of a drafting head or a tower. These are a few per cent of a model, so
/// they get eight bits, unless their file has already made them smaller.
pub(crate) fn companion(cols: usize, stored: Format, target: Format) -> Format {
    match target {
        Format::Bf16 => target,
        _ if stored.scaling() != Scaling::None && holds(stored, cols) => stored,
        _ => Format::Q8,
    }
}

/// Whether a bit more for each weight does several times as much good here as in most matrices.
/// These are at most about a quarter of a model, which keeps `q4` within GGUF's 4.5 bits a weight.
fn is_sensitive(config: &Config, parameter: Parameter) -> bool {
    use Part::*;
    // The outermost layers raise and remove a few huge activations.
    let layers = config.layers.len();
    let edge = (layers / 12).min(2);
    let is_first = parameter.layer.is_some_and(|layer| layer < edge / 2);
    let is_last = parameter.layer.is_some_and(|layer| layer + edge >= layers);
    match parameter.part {
        // They read one input, so in one format they stay one matrix.
        Query | Key | Value | AttentionGate => true,
        Down | ExpertDown | SharedDown => is_first || is_last,
        Gate | Up | ExpertGate | ExpertUp | SharedGate | SharedUp => is_last,
        _ => false,
    }
}

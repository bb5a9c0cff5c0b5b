//! Which format each matrix gets when a model is quantised.

use ninfer_weights::Format;
use ninfer_weights::container::holds;

use crate::config::Config;
use crate::parameter::{Parameter, Part};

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
        (Part::Embedding, Q4 | Q5) if !config.tied => Q5,
        (Part::Embedding | Part::Head, Q4 | Q5) => Q6,
        (Part::Embedding | Part::Head, Nvfp4) => Q8,
        (Part::Value, Q4) => Q5,
        _ => target,
    };
    if holds(format, cols) { format } else { Q8 }
}

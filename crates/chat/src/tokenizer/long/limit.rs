//! The limit on the rare stages that only the library can run, at its cost in memory.

use tokenizers::Result;

const MAX_LIBRARY_BYTES: usize = 2 << 20;

/// Refuses a text that is too long to give to the library's `stage` at once.
pub(super) fn check_library_input(text: &str, stage: &str) -> Result<()> {
    if text.len() <= MAX_LIBRARY_BYTES {
        return Ok(());
    }
    let limit = MAX_LIBRARY_BYTES >> 20;
    Err(format!("this tokenizer's {stage} takes at most {limit} MiB at once; shorten the text")
        .into())
}

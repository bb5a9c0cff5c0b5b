//! Runs many sequences through one back end: batching, chunked prefill, cache reuse, drafting, sampling and
//! scoring. It deals in token ids, and knows neither models nor text.

mod cache;
mod engine;
mod error;
mod leg;
mod ngram;
mod prompt;
mod sampling;
mod scheduler;
mod sequence;
mod sizing;
mod text;
mod tower;
mod windows;

pub use engine::{Admission, Drafter, Engine, Event, Outcome, SequenceId, Usage};
pub use error::Error;
pub use prompt::{Prompt, Task};
pub use sampling::{LogProbs, Sampling};
pub use sequence::Drafts;
pub use sizing::{Context, Demand, Sharing};
pub use tower::Tower;
pub use windows::{Window, windows};

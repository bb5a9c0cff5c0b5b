//! Runs many sequences through one back end: batching, chunked prefill, cache reuse, sampling and
//! scoring. It deals in token ids, and knows neither models nor text.

mod cache;
mod engine;
mod error;
mod sampling;
mod scheduler;
mod sequence;
mod sizing;
mod windows;

pub use engine::{Admission, Engine, Event, SequenceId, Usage};
pub use error::Error;
pub use sampling::{LogProbs, Sampling};
pub use sequence::{Prompt, Task};
pub use sizing::{Context, Demand, Sharing};
pub use windows::{Window, windows};

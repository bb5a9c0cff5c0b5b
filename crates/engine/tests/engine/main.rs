//! The engine's invariants, on a back end whose every answer depends on all that it has cached.

mod drafting;
mod faults;
mod hashing;
mod pictures;
mod prompt_scores;
mod reuse;
mod salts;
mod sharing;
mod sizing;
mod snapshots;

//! The engine's invariants, on a back end whose every answer depends on all that it has cached.

mod drafting;
mod hashing;
mod pictures;
mod reuse;
mod sharing;
mod sizing;

//! The largest shapes that a program may have. Every back end runs anything within them.

/// Values in one attention head, and in one delta-net key or value head.
pub const HEAD_DIM: usize = 256;
/// Taps of the delta net's convolution.
pub const CONV_TAPS: usize = 8;
/// Routed experts in one layer.
pub const EXPERTS: usize = 1024;
/// Experts chosen for one token.
pub const CHOSEN_EXPERTS: usize = 32;
/// Candidates that a back end ranks for one token; past this, ask for all the logits.
pub const TOP: usize = 64;
/// Drafted tokens in one span.
pub const DRAFTS: usize = 15;

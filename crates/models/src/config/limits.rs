//! Bounds that no real model comes near. They refuse an absurd config before anything is allocated
//! for it. What a back end's kernels can run is that back end's own affair.

pub(crate) const MAX_LAYERS: usize = 1024;
pub(crate) const MAX_HEADS: usize = 1024;
/// Values in one head, of attention or of a delta net.
pub(crate) const MAX_HEAD_DIM: usize = 4096;
/// The hidden size, and the width inside an MLP.
pub(crate) const MAX_WIDTH: usize = 1 << 20;
pub(crate) const MAX_VOCAB: usize = 1 << 22;
pub(crate) const MAX_POSITIONS: usize = 1 << 30;
/// Routed experts in one layer.
pub(crate) const MAX_EXPERTS: usize = 1 << 16;
/// Taps of a delta net's convolution.
pub(crate) const MAX_CONV_TAPS: usize = 256;

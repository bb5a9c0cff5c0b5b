//! The least that one layer must move and compute in a step: the two sides of its roofline.

use crate::layers::BenchOp;
use crate::stack::BenchStep;

/// Weights, cache and state. Activations may stay in a cache, and are left out.
pub(crate) fn bytes(layer: BenchOp, work: BenchStep) -> u64 {
    let program = layer.program(1);
    let cache = work.depth as u64 * program.kv_token_bytes(work.kv) + 2 * program.slot_bytes();
    program.decode_weight_bytes(work.sequences * work.tokens) + work.sequences as u64 * cache
}

/// Multiplications and additions in matrix products.
pub(crate) fn operations(layer: BenchOp, work: BenchStep) -> u64 {
    let products_per_token = match layer {
        BenchOp::Linear(_) => 17408 * 5120,
        // Three matrices in each of nine experts, and the router.
        BenchOp::Experts(_) => (3 * 9 * 512 + 256) * 2048,
        // The state is read with the key, updated, and read with the query.
        BenchOp::DeltaNet => 3 * 48 * 128 * 128,
        // Keys and values, over the mean length that a token sees.
        BenchOp::Attention => 2 * 24 * 256 * (work.depth + work.tokens.div_ceil(2)),
    };
    2 * (products_per_token * work.sequences * work.tokens) as u64
}

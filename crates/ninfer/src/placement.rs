//! A placement, as `inspect` and `bench` give it to programs.

use ninfer_placement::{Placement, Stage};
use serde_json::{Value, json};

pub(crate) fn to_json(placement: &Placement) -> Value {
    let device = |stage: &Stage| {
        json!({
            "device": stage.device.number,
            "backend": stage.device.backend.description(),
            "layers": stage.layers.len(),
            "bytes": stage.bytes,
            "weight_bytes": stage.resident_bytes(),
            "expert_cache_bytes": stage.expert_cache_bytes,
        })
    };
    let weights = placement.host_weights();
    json!({
        "context": placement.capacity.context,
        "step_tokens": placement.capacity.tokens,
        "devices": placement.stages.iter().map(device).collect::<Vec<_>>(),
        "host": {
            "bytes": placement.host_bytes(),
            "layers": placement.overflow.as_ref().map_or(0, |overflow| overflow.layers),
            "embedding_bytes": weights.embedding,
            "expert_bytes": weights.experts,
            "expert_layers": weights.expert_layers,
            "mlp_bytes": weights.mlps,
            "projection_bytes": weights.projections,
        },
    })
}

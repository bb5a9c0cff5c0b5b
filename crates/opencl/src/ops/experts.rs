//! `Experts`. A *pair* is one token with one of its experts.

use std::slice;

use ninfer_program::{Epilogue, Experts, Mlp, Rows};

use super::gemm::{GemmOp, GemmRows, InputRowPer, PairRoutes, TileHeight};
use super::rows::normalise;
use crate::launch::{ByValue, MemoryId};
use crate::plan::{DevicePlan, DeviceRows};
use crate::sources::{EXPERTS, Variant};

const DENSE: GemmRows = GemmRows::Dense(Rows::Tokens);

pub(super) fn experts(plan: &mut DevicePlan, op: &Experts) {
    let residual = plan.buffer(op.residual);
    let input = normalise(plan, residual, Rows::Tokens, &op.norm);

    // The shared expert's score follows the router's logits.
    let mut scorers = vec![op.router.clone()];
    scorers.extend(op.shared.as_ref().map(|shared| shared.score.clone()));
    let logits = plan.scratch_rows("router", input.rows, op.count() + 1);
    GemmOp::new(input, &scorers, Epilogue::Store, logits).plan(plan, DENSE);

    let variant = plan.variant(&EXPERTS, 256);
    let (routes, routing_weights) = route(plan, &variant, op, logits);
    let routed = plan.scratch_rows("routed experts", input.rows * op.top_k, op.hidden());
    mlp(plan, &op.routed, Some(routes), input, routed);
    let shared = op.shared.as_ref().map(|shared| {
        let output = plan.scratch_rows("shared expert", input.rows, op.hidden());
        mlp(plan, &shared.mlp, None, input, output);
        output.memory
    });

    let add = plan.kernel(&variant, "add_experts");
    let quads = residual.stride() / 4;
    let score = ByValue(logits.columns(op.count()));
    plan.each_step(move |launcher, step| {
        launcher.launch(
            add,
            [add.groups(quads), step.tokens, 1],
            &[
                &routed.memory,
                &routing_weights,
                &routes.top_k,
                &shared,
                &logits.memory,
                &score,
                &quads,
                &residual.memory,
            ],
        )
    });
}

/// Returns the routes, and each pair's routing weight.
fn route(
    plan: &mut DevicePlan,
    variant: &Variant,
    op: &Experts,
    logits: DeviceRows,
) -> (PairRoutes, MemoryId) {
    let tuning = plan.tuning;
    let experts = op.count();
    let top_k = op.top_k;
    let most_pairs = logits.rows * top_k;
    let routing_weights = plan.scratch("routing weights", &[], &[4, most_pairs]);
    let pairs = plan.scratch("pairs", &[], &[8, most_pairs]);
    // Each tile has a word for its expert, and each expert may leave a tile nearly empty.
    let sorted_words = 2 * most_pairs + experts * (1 + TileHeight::Large.rows(&tuning));
    let sorted = plan.scratch("routes", &[], &[4, sorted_words]);
    let routes = PairRoutes { experts, top_k, pairs, sorted };

    let choose = plan.kernel(variant, "choose_experts");
    let sort = plan.kernel(variant, "sort_pairs");
    plan.each_step(move |launcher, step| {
        launcher.launch(
            choose,
            [step.tokens, 1, 1],
            &[&logits.memory, &logits.stride(), &experts, &top_k, &pairs, &routing_weights],
        )?;
        let (tile, tiles) = routes.tiles(step.tokens, &tuning);
        if tile == TileHeight::Gemv {
            return Ok(());
        }
        let count = step.tokens * top_k;
        launcher.launch(
            sort,
            [1; 3],
            &[&pairs, &count, &experts, &tile.rows(&tuning), &tiles, &sorted],
        )
    });
    (routes, routing_weights)
}

/// With `routes`, the output has a row for each pair. Without, it is the shared expert's.
fn mlp(
    plan: &mut DevicePlan,
    mlp: &Mlp,
    routes: Option<PairRoutes>,
    input: DeviceRows,
    output: DeviceRows,
) {
    let rows = |per| routes.map_or(DENSE, |routes| GemmRows::Grouped(routes, per));
    let inner = plan.scratch_rows("inside experts", output.rows, mlp.width());
    let gate_and_up = [mlp.gate.clone(), mlp.up.clone()];
    GemmOp::new(input, &gate_and_up, Epilogue::SwiGlu, inner).plan(plan, rows(InputRowPer::Token));
    GemmOp::new(inner, slice::from_ref(&mlp.down), Epilogue::Store, output)
        .plan(plan, rows(InputRowPer::Pair));
}

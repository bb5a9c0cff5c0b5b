//! `Experts`. A *pair* is one token with one of its experts.

use std::slice;

use ninfer_program::{ExpertBiases, Experts, Glu, Mlp, RmsNorm, Rows};
use ninfer_weights::Matrix;

use super::gemm::{Gemm, GemmEpilogue, GemmOp, GemmRows, InputRowPer, PairRoutes};
use super::prepare::prepare;
use crate::Kernel;
use crate::launch::{ByValue, MemoryId};
use crate::plan::{DevicePlan, DeviceRows};

const DENSE: GemmRows = GemmRows::Dense(Rows::Tokens);

pub(super) fn experts(plan: &mut DevicePlan<'_>, op: &Experts) {
    let residual = plan.buffer(op.residual);
    let (routes, routing_weights) = routes(plan, op, residual.rows);

    // The shared expert's score follows the router's logits.
    let mut scorers = vec![op.router.clone()];
    scorers.extend(op.shared.as_ref().map(|shared| shared.score.clone()));
    let logits = plan.scratch_rows("router", residual.rows, op.count() + 1);
    let bias = op.router_bias.as_deref();
    let router = GemmOp { matrices: &scorers, bias, epilogue: GemmEpilogue::Store, output: logits };
    let router = router.plan(plan, DENSE);

    let routed = plan.scratch_rows("routed experts", residual.rows * op.top_k, op.hidden());
    let biases = op.biases.as_ref();
    let mut mlps =
        vec![MlpPlan::new(plan, &op.routed, Some(routes), biases, op.activation, routed)];
    let shared = op.shared.as_ref().map(|shared| {
        let output = plan.scratch_rows("shared expert", residual.rows, op.hidden());
        mlps.push(MlpPlan::new(plan, &shared.mlp, None, None, op.activation, output));
        output.memory
    });

    let mut readers: Vec<_> = mlps.iter().map(|mlp| &mlp.gate_and_up).collect();
    let input = if let Some(weight) = &op.router_norm_weight {
        let norm = RmsNorm { weight: weight.clone(), epsilon: op.norm.epsilon };
        let input = prepare(plan, residual, Some(&norm), &[&router]);
        router.enqueue(plan, input);
        prepare(plan, residual, Some(&op.norm), &readers)
    } else {
        readers.push(&router);
        let input = prepare(plan, residual, Some(&op.norm), &readers);
        router.enqueue(plan, input);
        input
    };
    route(plan, op, logits, routes, routing_weights);

    // All that read `input` come before the next `prepare`.
    let mut downs = Vec::new();
    for MlpPlan { gate_and_up, inner, down } in mlps {
        gate_and_up.enqueue(plan, input);
        downs.push((inner, down));
    }
    for (inner, down) in downs {
        let inner = prepare(plan, inner, None, &[&down]);
        down.enqueue(plan, inner);
    }

    let add = plan.kernel(Kernel::AddExperts);
    let quads = residual.stride() / 4;
    let score = ByValue(logits.columns(op.count()));
    let output = op.output.map_or(residual, |output| plan.buffer(output)).memory;
    let adds = usize::from(op.output.is_none());
    plan.each_step(move |launcher, step| {
        launcher.launch_items(
            add,
            [quads, step.tokens, 1],
            &[
                &routed.memory,
                &routing_weights,
                &routes.top_k,
                &shared,
                &logits.memory,
                &score,
                &quads,
                &adds,
                &output,
            ],
        )
    });
}

/// Memory for the routes, and for each pair's routing weight.
fn routes(plan: &mut DevicePlan<'_>, op: &Experts, most_tokens: usize) -> (PairRoutes, MemoryId) {
    let experts = op.count();
    let most_pairs = most_tokens * op.top_k;
    let tiles = plan.device.tiles(&op.routed.matrices().map(Matrix::format));
    // Each tile has a word for its expert, and each expert may leave a tile nearly empty.
    let sorted_words = 2 * most_pairs + experts * (1 + tiles[tiles.len() - 1].rows);
    let routes = PairRoutes {
        experts,
        top_k: op.top_k,
        tiles,
        pairs: plan.scratch("pairs", &[], &[8, most_pairs]),
        sorted: plan.scratch("routes", &[], &[4, sorted_words]),
    };
    (routes, plan.scratch("routing weights", &[], &[4, most_pairs]))
}

fn route(
    plan: &mut DevicePlan<'_>,
    op: &Experts,
    logits: DeviceRows,
    routes: PairRoutes,
    routing_weights: MemoryId,
) {
    let PairRoutes { experts, top_k, pairs, sorted, .. } = routes;
    let scales = op.expert_scales.as_ref().map(|scales| plan.floats(scales));
    let choose = plan.kernel(Kernel::ChooseExperts);
    let sort = plan.kernel(Kernel::SortPairs);
    plan.each_step(move |launcher, step| {
        launcher.launch(
            choose,
            [step.tokens, 1, 1],
            &[
                &logits.memory,
                &logits.stride(),
                &experts,
                &top_k,
                &scales,
                &pairs,
                &routing_weights,
            ],
        )?;
        let (tile_rows, tiles) = routes.tiling(step.tokens);
        if tile_rows == 1 {
            return Ok(());
        }
        let count = step.tokens * top_k;
        launcher.launch(sort, [1; 3], &[&pairs, &count, &experts, &tile_rows, &tiles, &sorted])
    });
}

struct MlpPlan {
    gate_and_up: Gemm,
    inner: DeviceRows,
    down: Gemm,
}

impl MlpPlan {
    /// With `routes`, the output has a row for each pair. Without, it is the shared expert's.
    fn new(
        plan: &mut DevicePlan<'_>,
        mlp: &Mlp,
        routes: Option<PairRoutes>,
        biases: Option<&ExpertBiases>,
        activation: Glu,
        output: DeviceRows,
    ) -> Self {
        let rows = |per| routes.map_or(DENSE, |routes| GemmRows::Grouped(routes, per));
        let purpose = if routes.is_some() { "inside experts" } else { "inside the shared expert" };
        let inner = plan.scratch_rows(purpose, output.rows, mlp.width());
        let inner_bias = biases.map(|biases| [&biases.gate[..], &biases.up[..]].concat());
        let gate_and_up = GemmOp {
            matrices: &[mlp.gate.clone(), mlp.up.clone()],
            bias: inner_bias.as_deref(),
            epilogue: GemmEpilogue::Gated(activation),
            output: inner,
        };
        let down = GemmOp {
            matrices: slice::from_ref(&mlp.down),
            bias: biases.map(|biases| &biases.down[..]),
            epilogue: GemmEpilogue::Store,
            output,
        };
        Self {
            gate_and_up: gate_and_up.plan(plan, rows(InputRowPer::Token)),
            inner,
            down: down.plan(plan, rows(InputRowPer::Pair)),
        }
    }
}

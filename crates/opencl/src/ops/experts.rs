//! `Experts`.

use ninfer_program::{Epilogue, Experts, Mlp, Rows};

use super::multiply::{Per, Products, Routing, Tile, Work};
use super::rows::normalise;
use crate::executor::Value;
use crate::plan::{Mem, Plan, Table};
use crate::sources::{EXPERTS, Variant};

pub(super) fn experts(plan: &mut Plan, op: &Experts) {
    let (residual, dense) = (plan.buffer(op.residual), Work::Dense(Rows::Tokens));
    let input = normalise(plan, residual, Rows::Tokens, &op.norm);

    // The shared expert's score follows the router's logits.
    let mut scorers = vec![op.router.clone()];
    scorers.extend(op.shared.as_ref().map(|shared| shared.score.clone()));
    let logits = plan.scratch_table("router", input.rows, op.count() + 1);
    Products::new(input, &scorers, Epilogue::Store, logits).plan(plan, dense);

    let variant = plan.variant(&EXPERTS, 256);
    let (routing, shares) = route(plan, &variant, op, logits);
    let routed = plan.scratch_table("routed experts", input.rows * op.top_k, op.hidden());
    mlp(
        plan,
        &op.routed,
        input,
        routed,
        [Per::Token, Per::Pair].map(|per| Work::Routed(routing, per)),
    );
    let shared = op.shared.as_ref().map(|shared| {
        let output = plan.scratch_table("shared expert", input.rows, op.hidden());
        mlp(plan, &shared.mlp, input, output, [dense; 2]);
        output.mem
    });

    let (add, quads) = (plan.kernel(&variant, "add_experts"), residual.stride() / 4);
    let score = Value(logits.columns(op.count()));
    plan.then(move |run| {
        run.launch(
            add,
            [add.groups(quads), run.step.tokens, 1],
            &[
                &routed.mem,
                &shares,
                &routing.chosen,
                &shared,
                &logits.mem,
                &score,
                &quads,
                &residual.mem,
            ],
        )
    });
}

/// Returns the routes, and each pair's share of its token's result.
fn route(plan: &mut Plan, variant: &Variant, op: &Experts, logits: Table) -> (Routing, Mem) {
    let (tuning, experts, chosen) = (plan.tuning, op.count(), op.top_k);
    let most_pairs = logits.rows * chosen;
    let shares = plan.scratch("shares", &[], &[4, most_pairs]);
    let pairs = plan.scratch("pairs", &[], &[8, most_pairs]);
    // Each tile has a word for its expert, and each expert may leave a tile nearly empty.
    let sorted_words = 2 * most_pairs + experts * (1 + Tile::Many.rows(&tuning));
    let sorted = plan.scratch("routes", &[], &[4, sorted_words]);
    let routing = Routing { experts, chosen, pairs, sorted };

    let (choose, sort) = (plan.kernel(variant, "choose"), plan.kernel(variant, "sort_pairs"));
    plan.then(move |run| {
        let (tokens, stride) = (run.step.tokens, logits.stride());
        run.launch(
            choose,
            [tokens, 1, 1],
            &[&logits.mem, &stride, &experts, &chosen, &pairs, &shares],
        )?;
        let (tile, tiles) = routing.tiles(tokens, &tuning);
        if tile == Tile::One {
            return Ok(());
        }
        let (count, rows) = (tokens * chosen, tile.rows(&tuning));
        run.launch(sort, [1; 3], &[&pairs, &count, &experts, &rows, &tiles, &sorted])
    });
    (routing, shares)
}

fn mlp(plan: &mut Plan, mlp: &Mlp, input: Table, output: Table, [up, down]: [Work; 2]) {
    let inner = plan.scratch_table("inside experts", output.rows, mlp.width());
    Products::new(input, &[mlp.gate.clone(), mlp.up.clone()], Epilogue::SwiGlu, inner)
        .plan(plan, up);
    Products::new(inner, std::slice::from_ref(&mlp.down), Epilogue::Store, output).plan(plan, down);
}

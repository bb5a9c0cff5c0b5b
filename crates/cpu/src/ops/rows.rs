//! The ops that only move rows.

use ninfer_program::{Gather, GatherRows, LoadEmbeds};

use super::Context;
use crate::matmul::STRIP;
use crate::simd::Simd;
use crate::table::{Output, stride};

pub(crate) fn embed<S: Simd>(context: Context<'_, S>) {
    let Context { s, pool, step, output, width, weights, .. } = context;
    let output = Output::new(output, width);
    pool.run(step.tokens, &|row, scratch| {
        let (span, index) = step.locate(row);
        let token = span.tokens[index] as usize;
        // SAFETY: each row belongs to one task.
        let out = unsafe { output.part(row, 0..width) };
        weights[0].strip(0, token / STRIP).decode(s, token % STRIP, out, scratch);
    });
}

pub(crate) fn feed<S>(op: &LoadEmbeds, given_width: usize, context: Context<'_, S>) {
    let Context { step, output, width, .. } = context;
    for &(first, span) in &step.spans {
        for given in span.input_embeds {
            let rows = output.chunks_mut(stride(width)).skip(first + given.first);
            for (to, values) in rows.zip(given.values.chunks_exact(given_width)) {
                to[..width].copy_from_slice(&values[op.start..][..width]);
            }
        }
    }
}

pub(crate) fn gather<S>(op: &Gather, context: Context<'_, S>) {
    let Context { step, inputs, output, width, .. } = context;
    let input = inputs.table(op.input);
    let taken = step.spans.iter().flat_map(|&(first, span)| match op.rows {
        GatherRows::Logits { group } => {
            let end = first + span.tokens.len();
            end - span.logit_rows.len() * group..end
        }
        GatherRows::PreviousHidden => span.previous_row..span.previous_row + span.tokens.len(),
    });
    let rows = output.chunks_mut(stride(width));
    let places = rows.flat_map(|row| row[..width].chunks_exact_mut(input.width));
    for (to, row) in places.zip(taken) {
        to.copy_from_slice(input.row(row));
    }
}

//! The ops that only move rows.

use ninfer_program::Gather;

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

pub(crate) fn gather<S>(op: &Gather, context: Context<'_, S>) {
    let input = context.inputs.table(op.input);
    let picked = context.step.spans.iter().flat_map(|&(first, span)| {
        let end = first + span.tokens.len();
        end - span.picks.len()..end
    });
    for (to, row) in context.output.chunks_mut(stride(input.width)).zip(picked) {
        to[..input.width].copy_from_slice(input.row(row));
    }
}

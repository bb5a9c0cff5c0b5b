//! RMS and layer norms on their own.

use ninfer_program::Norm;

use super::OpContext;
use crate::activations::{OutputRows, piece, task_rows};
use crate::simd::{LANES, Math, Simd, kernel};

pub(crate) fn norm<S: Simd>(op: &Norm, context: OpContext<'_, S>) {
    let OpContext { s, pool, inputs, output, width, .. } = context;
    let input = inputs.rows_of(op.input);
    let output = &OutputRows::new(output, width);
    let task_rows = task_rows(input.width);
    pool.run(input.rows.div_ceil(task_rows), &|task, _| {
        kernel!(s, {
            for row in piece(task, task_rows, input.rows) {
                let values = input.row(row);
                let start = op.output.start;
                // SAFETY: each row belongs to one task.
                let out = unsafe { output.part(row, start..start + values.len()) };
                let mut sum = s.zero();
                for at in (0..if op.centred { values.len() } else { 0 }).step_by(LANES) {
                    sum = s.add(sum, s.read(values, at));
                }
                let mean = s.splat(s.total(sum) / values.len() as f32);
                for at in (0..values.len()).step_by(LANES) {
                    s.write(out, at, s.sub(s.read(values, at), mean));
                }
                s.normalise(out, &op.norm);
                if let Some(bias) = &op.bias {
                    for at in (0..values.len()).step_by(LANES) {
                        s.write(out, at, s.add(s.read(out, at), s.read(bias, at)));
                    }
                }
            }
        });
    });
}

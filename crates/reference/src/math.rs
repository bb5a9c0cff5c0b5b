//! Activations, norms and the rows that ops pass to each other.

use ninfer_program::{Columns, RmsNorm};

/// A buffer's contents: one vector per row.
pub(crate) type Table = Vec<Vec<f32>>;

/// `width` values of one row, from the column where `part` starts.
pub(crate) fn columns(buffers: &[Table], part: Columns, row: usize, width: usize) -> &[f32] {
    &buffers[part.buffer.index()][row][part.start..][..width]
}

pub(crate) fn dot(a: &[f32], b: &[f32]) -> f32 {
    // Independent partial sums keep the additions from waiting on each other.
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
    let mut sums = [0.0; 8];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..8 {
            sums[lane] += f64::from(a[lane]) * f64::from(b[lane]);
        }
    }
    let rest = a_rest.iter().zip(b_rest).map(|(&a, &b)| f64::from(a) * f64::from(b));
    sums.into_iter().chain(rest).sum::<f64>() as f32
}

pub(crate) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

pub(crate) fn silu(x: f32) -> f32 {
    x * sigmoid(x)
}

pub(crate) fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

pub(crate) fn log_sum_exp(values: &[f32]) -> f64 {
    let most = f64::from(values.iter().copied().fold(f32::NEG_INFINITY, f32::max));
    most + values.iter().map(|&value| (f64::from(value) - most).exp()).sum::<f64>().ln()
}

pub(crate) fn softmax(values: &[f32]) -> Vec<f32> {
    let total = log_sum_exp(values);
    values.iter().map(|&value| (f64::from(value) - total).exp() as f32).collect()
}

/// `x` under `norm`, or as it is without one.
pub(crate) fn normalise(x: &[f32], norm: Option<&RmsNorm>) -> Vec<f32> {
    let Some(norm) = norm else { return x.to_vec() };
    let divisor = (dot(x, x) / x.len() as f32 + norm.epsilon).sqrt();
    x.iter().zip(norm.weight.iter()).map(|(x, weight)| x / divisor * weight).collect()
}

pub(crate) fn swiglu(gate: &[f32], up: &[f32]) -> Vec<f32> {
    gate.iter().zip(up).map(|(&gate, up)| silu(gate) * up).collect()
}

/// `sum += factor * x`
pub(crate) fn add_scaled(sum: &mut [f32], factor: f32, x: &[f32]) {
    sum.iter_mut().zip(x).for_each(|(sum, x)| *sum += factor * x);
}

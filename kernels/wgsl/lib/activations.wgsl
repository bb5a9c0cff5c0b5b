// Activation functions, from those of WGSL's own whose error is bounded.

fn sigmoid(x: f32) -> f32 {
    // An infinite divisor has no defined quotient.
    return 1.0 / (1.0 + exp(min(-x, 80.0)));
}

fn silu(x: f32) -> f32 {
    return x * sigmoid(x);
}

// (1 + tanh(u)) / 2 is sigmoid(2u).
fn gelu_tanh(x: f32) -> f32 {
    return x * sigmoid(1.5957691216 * (x + 0.044715 * x * x * x));
}

// The normal distribution's tail is formula 7.1.26 of Abramowitz and Stegun, good to 1e-7.
fn gelu(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.3275911 * 0.7071067812 * abs(x));
    let series =
        t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    let tail = 0.5 * series * exp(-0.5 * x * x);
    return x * select(1.0 - tail, tail, x < 0.0);
}

// Some drivers' own overflows for a large argument, and the closed form cancels for a small one.
fn safe_tanh(x: f32) -> f32 {
    return select(2.0 * sigmoid(2.0 * x) - 1.0, x - x * x * x / 3.0, abs(x) < 0.05);
}

// The series stands in for `log` near 1, where only its absolute error is bounded.
fn softplus(x: f32) -> f32 {
    let small = exp(-abs(x));
    let series = small * (1.0 - small * (0.5 - small * (1.0 / 3.0 - 0.25 * small)));
    return max(x, 0.0) + select(log(1.0 + small), series, small < 0.05);
}

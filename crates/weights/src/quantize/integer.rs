//! The encoders of Q4, Q5, Q6 and Q8.

use std::array;

use half::f16;

use super::{clamp, importance, largest};
use crate::Row;

/// Adding this leaves a small number's nearest integer, ties to even, in the sum's low bits.
const ROUNDER: f32 = 12_582_912.0;
/// Scales tried for each group. SIMD runs across the trials, so the order of each sum, and hence its
/// result, is the same at any vector width.
const TRIALS: usize = 16;

/// At eight bits a search gains nothing that a model notices.
#[inline(always)]
pub(super) fn encode_q8(values: &[f32], row: &mut Row) {
    let groups = values.as_chunks::<32>().0.iter().zip(row.codes.as_chunks_mut().0);
    for ((values, codes), scale) in groups.zip(&mut row.scales) {
        *scale = store(values, largest(values) / 127.0, [-127.0, 127.0], codes);
    }
}

#[inline(always)]
pub(super) fn encode_narrow(values: &[f32], row: &mut Row) {
    let zero = f32::from(1u8 << (row.format.code().bits() - 1));
    let range = [-zero, zero - 1.0];
    let groups = values.as_chunks::<64>().0.iter().zip(row.codes.as_chunks_mut().0);
    for ((values, codes), scale) in groups.zip(&mut row.scales) {
        *scale = store(values, search(values, range), range, codes);
    }
}

/// The scale with the least weighted squared error. Each trial rounds the group with a slightly
/// different step, some of which clip its extremes, and then fits the scale to those codes.
#[inline(always)]
fn search(values: &[f32; 64], [low, high]: [f32; 2]) -> f32 {
    // The step at which the group just fits. There is one more code below zero than above.
    let snug =
        largest(&values.map(|value| value * if value < 0.0 { 1.0 / low } else { 1.0 / high }));
    if !snug.is_normal() {
        return snug;
    }
    // The extreme lands from 1 code inside the range to 2 codes outside it.
    let stretches: [f32; TRIALS] = array::from_fn(|trial| 1.0 + (trial as f32 - 5.0) * 0.2 / -low);
    let mut products = [0f32; TRIALS];
    let mut squares = [0f32; TRIALS];
    let inverse = snug.recip();
    for value in values {
        let value = value * inverse;
        let weight = importance(value, low);
        for trial in 0..TRIALS {
            let code = clamp(value * stretches[trial], low, high) + ROUNDER - ROUNDER;
            products[trial] += weight * code * value;
            squares[trial] += weight * code * code;
        }
    }
    let mut best_gain = 0.0;
    let mut best_fit = 1.0;
    let fits: [f32; TRIALS] = array::from_fn(|trial| products[trial] / squares[trial]);
    for (fit, product) in fits.into_iter().zip(products) {
        if fit * product > best_gain {
            best_gain = fit * product;
            best_fit = fit;
        }
    }
    snug * best_fit
}

/// Rounds `scale` to half precision and writes the codes that go with the result.
#[inline(always)]
fn store<const GROUP: usize>(
    values: &[f32; GROUP],
    scale: f32,
    [low, high]: [f32; 2],
    codes: &mut [u8; GROUP],
) -> f16 {
    let zero = high as u8 + 1;
    let stored = match f16::from_f32(scale) {
        stored if !stored.is_finite() => f16::NAN,
        stored if stored == f16::ZERO && scale > 0.0 => f16::MIN_POSITIVE_SUBNORMAL,
        stored => stored,
    };
    let inverse = if stored > f16::ZERO { stored.to_f32().recip() } else { 0.0 };
    for (code, value) in codes.iter_mut().zip(values) {
        *code = ((clamp(value * inverse, low, high) + ROUNDER).to_bits() as u8).wrapping_add(zero);
    }
    stored
}

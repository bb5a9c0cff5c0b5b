//! The encoders of the floating-point formats.

use std::array;

use half::bf16;

use super::{clamp, importance, largest};
use crate::Row;
use crate::minifloat::{E2M1_MAX, E4M3_MAX, decode_e4m3, encode_e2m1, encode_e4m3};

const EXPONENT: u32 = 0x7f80_0000;
const E4M3_NAN: u8 = 0x7f;
/// NVFP4 scales tried for each group.
const TRIALS: usize = 8;

#[inline(always)]
pub(super) fn encode_plain<const WIDTH: usize>(
    values: &[f32],
    row: &mut Row,
    encode: impl Fn(f32) -> [u8; WIDTH],
) {
    for (code, &value) in row.codes.as_chunks_mut().0.iter_mut().zip(values) {
        *code = encode(value);
    }
}

/// The scale is a BF16 number, because that is what a `.ninfer` file stores.
#[inline(always)]
pub(super) fn encode_fp8(values: &[f32], row: &mut Row) {
    let scale = bf16::from_f32(largest(values) / E4M3_MAX).to_f32();
    if scale.is_normal() {
        let inverse = scale.recip();
        encode_plain(values, row, |value| [encode_e4m3(value * inverse)]);
        row.wide_scales[0] = scale;
    } else {
        row.codes.fill(0);
        row.wide_scales[0] = if scale.is_finite() { 0.0 } else { f32::NAN };
    }
}

/// Puts the largest group's scale between 128 and 256, which leaves room for the search. A power of
/// two has an exact reciprocal, and a `.ninfer` file stores the reciprocal.
pub(super) fn nvfp4_global_scale(largest: f32) -> f32 {
    f32::from_bits((largest / E2M1_MAX / 128.0).to_bits() & EXPONENT).max(f32::MIN_POSITIVE)
}

#[inline(always)]
pub(super) fn encode_nvfp4(values: &[f32], row: &mut Row) {
    let inverse_global = row.wide_scales[0].recip();
    let groups = values.as_chunks::<16>().0.iter().zip(row.codes.as_chunks_mut::<16>().0);
    for ((values, codes), scale) in groups.zip(&mut row.sub_scales) {
        let values = values.map(|value| value * inverse_global);
        let most = largest(&values);
        if most > 0.0 && most.is_finite() {
            *scale = search_nvfp4(&values, most);
            let inverse = decode_e4m3(*scale).recip();
            for (code, value) in codes.iter_mut().zip(values) {
                *code = encode_e2m1(value * inverse);
            }
        } else {
            *scale = if most == 0.0 { 0 } else { E4M3_NAN };
            codes.fill(0);
        }
    }
}

/// The E4M3 scale with the least weighted squared error, among those that put the group's largest
/// magnitude between about 4 and 7.
#[inline(always)]
fn search_nvfp4(values: &[f32; 16], most: f32) -> u8 {
    let first = encode_e4m3(most / E2M1_MAX).saturating_sub(2).clamp(1, E4M3_NAN - TRIALS as u8);
    let scales: [f32; TRIALS] = array::from_fn(|trial| decode_e4m3(first + trial as u8));
    let inverses = scales.map(f32::recip);
    let mut errors = [0f32; TRIALS];
    for value in values {
        let weight = importance(*value, most);
        for trial in 0..TRIALS {
            let level = round_to_e2m1(value.abs() * inverses[trial]);
            let error = level * scales[trial] - value.abs();
            errors[trial] += weight * error * error;
        }
    }
    let best =
        (1..TRIALS).fold(0, |best, trial| if errors[trial] < errors[best] { trial } else { best });
    first + best as u8
}

/// Adds and removes a number so large that the sum keeps one bit of the magnitude's mantissa.
#[inline(always)]
fn round_to_e2m1(magnitude: f32) -> f32 {
    let binade = f32::from_bits(clamp(magnitude, 1.0, E2M1_MAX).to_bits() & EXPONENT);
    let rounder = binade * (1 << 22) as f32;
    clamp(magnitude, 0.0, E2M1_MAX) + rounder - rounder
}

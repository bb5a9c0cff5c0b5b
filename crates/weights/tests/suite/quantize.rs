//! The quantisers and the decoder against double-precision arithmetic on the formats' definitions.

use fastrand::Rng;
use ninfer_weights::{Format, Matrix, Row};

const E2M1: [f64; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

fn e4m3(code: u8) -> f64 {
    let exponent = i32::from(code >> 3 & 15);
    let mantissa = f64::from(code & 7);
    let magnitude = match exponent {
        0 => mantissa / 512.0,
        _ => (1.0 + mantissa / 8.0) * 2f64.powi(exponent - 7),
    };
    if code < 128 { magnitude } else { -magnitude }
}

/// What every code of a scaled format stands for, and how many columns share a scale.
fn levels(format: Format, cols: usize) -> (Vec<f64>, usize) {
    let integers = |least: i32, most: i32| (least..=most).map(f64::from).collect();
    match format {
        Format::Q4 => (integers(-8, 7), 64),
        Format::Q5 => (integers(-16, 15), 64),
        Format::Q6 => (integers(-32, 31), 64),
        Format::Q8 => (integers(-128, 127), 32),
        Format::Fp8 => {
            ((0..=255).map(|code| e4m3(code - u8::from(code & 127 == 127))).collect(), cols)
        }
        _ => ([E2M1, E2M1.map(|level| -level)].concat(), 16),
    }
}

fn scale(row: &Row, group: usize) -> f64 {
    match row.format {
        Format::Fp8 => row.wide_scales[0].into(),
        Format::Nvfp4 => e4m3(row.sub_scales[group]) * f64::from(row.wide_scales[0]),
        _ => row.scales[group].to_f64(),
    }
}

fn least_error(value: f32, levels: &[f64], scale: f64) -> f64 {
    levels.iter().map(|level| (level * scale - f64::from(value)).abs()).fold(f64::MAX, f64::min)
}

fn largest(values: &[f32]) -> f64 {
    values.iter().fold(0.0, |most, &value| f64::from(value.abs()).max(most))
}

/// What the search is to minimise: squared error, in which a group's larger values count more.
fn weighted_error(values: &[f32], levels: &[f64], scale: f64) -> f64 {
    let most = largest(values);
    let weight = |value| (f64::from(value) / most).powi(2) + 0.15;
    values.iter().map(|&value| weight(value) * least_error(value, levels, scale).powi(2)).sum()
}

/// Bell-shaped values with a few outliers, as trained weights are.
pub(crate) fn weights(rows: usize, cols: usize, deviation: f32) -> Matrix {
    let mut rng = Rng::with_seed(cols as u64);
    let mut draw = |_| {
        let bell = (0..12).map(|_| rng.f32()).sum::<f32>() - 6.0;
        bell * deviation * if rng.u8(..100) == 0 { 4.0 } else { 1.0 }
    };
    Matrix::from_values(cols, (0..rows * cols).map(&mut draw).collect())
}

const SCALED: [Format; 6] =
    [Format::Q4, Format::Q5, Format::Q6, Format::Q8, Format::Fp8, Format::Nvfp4];

/// Calls `check` with each group's source values, codes, decoded values and scale.
fn each_group(source: &Matrix, format: Format, mut check: impl FnMut(&[f32], &[u8], &[f32], f64)) {
    let matrix = source.quantize(format);
    let cols = source.cols();
    let mut row = matrix.blank_row();
    let mut decoded = vec![0.0; cols];
    let size = levels(format, cols).1;
    for (index, values) in source.to_values().chunks(cols).enumerate() {
        matrix.read(index, &mut row);
        row.decode(&mut decoded);
        for (group, (values, decoded)) in values.chunks(size).zip(decoded.chunks(size)).enumerate()
        {
            check(values, &row.codes[group * size..], decoded, scale(&row, group));
        }
    }
}

#[test]
fn each_code_is_the_nearest_and_decodes_by_its_definition() {
    for format in SCALED {
        for (cols, deviation) in [(1, 1.0), (70, 1e-6), (256, 0.02), (333, 3000.0)] {
            let levels = levels(format, cols).0;
            each_group(&weights(5, cols, deviation), format, |values, codes, decoded, scale| {
                assert!(scale > 0.0, "{format}");
                for ((&value, &code), &decoded) in values.iter().zip(codes).zip(decoded) {
                    let exact = levels[usize::from(code)] * scale;
                    assert_eq!(decoded, exact as f32, "{format}");
                    // Near a tie, a product with the scale's rounded reciprocal may go either way.
                    let slack = f64::from(2.0 * f32::EPSILON * value.abs());
                    let error = (exact - f64::from(value)).abs();
                    assert!(
                        error <= least_error(value, &levels, scale) + slack,
                        "{format} {value}"
                    );
                }
            });
        }
    }
}

#[test]
fn searched_scales_beat_the_plain_ones_and_come_near_the_best() {
    for format in [Format::Q4, Format::Q5, Format::Q6, Format::Nvfp4] {
        let levels = levels(format, 0).0;
        let top = levels.iter().copied().fold(0.0, f64::max);
        let mut ours = 0.0;
        let mut plain = 0.0;
        let mut best = 0.0;
        each_group(&weights(8, 512, 0.02), format, |values, _, _, scale| {
            let error = |scale| weighted_error(values, &levels, scale);
            let snug = largest(values) / top;
            // Any real scale for the integers, but only E4M3 steps from ours for NVFP4.
            let binade = 2f64.powf(scale.log2().floor());
            let trials: Vec<f64> = match format {
                Format::Nvfp4 => (0x28..0x50).map(|code| e4m3(code) * binade).collect(),
                _ => (0..400).map(|step| snug * (0.5 + f64::from(step) / 400.0)).collect(),
            };
            ours += error(scale);
            plain += error(snug);
            best += trials.into_iter().map(error).fold(f64::MAX, f64::min);
        });
        assert!(ours < plain && ours < 1.03 * best, "{format}: {ours} {plain} {best}");
    }
}

#[test]
fn eight_bit_scales_fit_the_largest_value() {
    for (format, top, precision) in [(Format::Q8, 127.0, 2048.0), (Format::Fp8, 448.0, 256.0)] {
        each_group(&weights(8, 96, 0.1), format, |values, _, _, scale| {
            assert!((scale * top / largest(values) - 1.0).abs() <= 1.0 / precision, "{format}");
        });
    }
}

#[test]
fn bf16_rounds_to_nearest_even() {
    let step = 1.0 / 128.0;
    let values = [0.49, 0.5, 0.51, 1.5].map(|steps| 1.0 + steps * step);
    let rounded = Matrix::from_values(4, values.into()).quantize(Format::Bf16).to_values();
    assert_eq!(rounded, [1.0, 1.0, 1.0 + step, 1.0 + 2.0 * step]);
}

#[test]
fn zeros_stay_zero_and_faults_stay_visible() {
    for format in Format::TARGETS {
        let through = |first: f32| {
            let values = [vec![first], vec![0.0; 127]].concat();
            Matrix::from_values(64, values).quantize(format).to_values()
        };
        assert_eq!(through(0.0), [0.0; 128], "{format}");
        for tiny in [1e-44, 1e-37, 1e-12] {
            assert!(through(tiny).iter().all(|value| value.abs() <= 2.0 * tiny), "{format} {tiny}");
        }
        for fault in [f32::NAN, f32::INFINITY] {
            let values = through(fault);
            assert!(!values[0].is_finite() && values[64..] == [0.0; 64], "{format} {fault}");
        }
    }
    assert!(Matrix::from_values(1, vec![1e9]).quantize(Format::Q4).to_values()[0].is_nan());
}

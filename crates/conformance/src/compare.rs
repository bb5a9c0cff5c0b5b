//! The error bounds.

use ninfer_program::LogitsOutput;

/// The standard deviation of the error that the rounding allowed to a back end causes, relative to
/// the size of a result.
pub(crate) mod noise {
    /// Values that 16 bits hold exactly are only moved or ranked.
    pub(crate) const NONE: f32 = 0.0;
    /// Only sums in single precision are rounded.
    pub(crate) const F32: f32 = 1e-6;
    /// Inputs, weights and outputs may each be rounded to bf16, which adds 0.0017 apiece.
    pub(crate) const BF16: f32 = 0.003;
    /// Inputs may be rounded to 8 bits, which adds 1/254 of their peak over √3.
    pub(crate) const INT8: f32 = 0.006;
    /// In a large matrix, weights too may be rounded to 8 bits. The peak of 128 values is 2.8 times
    /// their deviation, so each factor adds 0.0064. Together that is 0.009 of a typical row's
    /// product, and some rows of a random matrix are a third larger.
    pub(crate) const INT8_FACTORS: f32 = 0.012;
    /// Scores of about 2 carry the rounding of queries and keys into an exponent.
    pub(crate) const ATTENTION: f32 = 2.0 * BF16;
    /// A chunked form rounds three products in turn.
    pub(crate) const DELTA_NET: f32 = 3.0 * BF16;
}

/// Each element may be off by this many standard deviations.
const ELEMENT_SIGMAS: f32 = 6.0;
/// The root mean square of a step's errors may reach this many, which catches a small fault that
/// touches every element.
const STEP_SIGMAS: f32 = 2.0;
/// Log-probabilities come from single-precision sums of a quarter of a million terms.
const LOGPROB_BOUND: f32 = 1e-3;

/// The largest share of a bound that `found` uses, or where it first passes one.
pub(crate) fn steps(
    found: &[Vec<LogitsOutput>],
    expected: &[Vec<LogitsOutput>],
    noise: f32,
) -> Result<f32, String> {
    if found.len() != expected.len() {
        return Err(format!("{} steps, not {}", found.len(), expected.len()));
    }
    let mut worst = 0.0f32;
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        let place = |reason| format!("step {index} ({} logit rows): {reason}", expected.len());
        worst = worst.max(step(found, expected, noise).map_err(place)?);
    }
    Ok(worst)
}

fn step(found: &[LogitsOutput], expected: &[LogitsOutput], noise: f32) -> Result<f32, String> {
    if found.len() != expected.len() {
        return Err(format!("{} outputs", found.len()));
    }
    let mut worst = 0.0f32;
    let mut errors = Vec::new();
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        let share = row(found, expected, noise, &mut errors);
        worst = worst.max(share.map_err(|reason| format!("row {index}: {reason}"))?);
    }
    let spread = root_mean_square(&errors);
    let bound = STEP_SIGMAS * noise;
    match share(spread, bound) {
        Some(share) => Ok(share.max(worst)),
        None => Err(format!("errors average {spread}, past {bound}")),
    }
}

/// Checks one output, and appends its errors relative to the row's size.
fn row(
    found: &LogitsOutput,
    expected: &LogitsOutput,
    noise: f32,
    errors: &mut Vec<f32>,
) -> Result<f32, String> {
    if found.candidates != expected.candidates {
        return Err(format!("ranked {:?}, not {:?}", found.candidates, expected.candidates));
    }
    if found.drawn != expected.drawn {
        return Err(format!("drew {:?}, not {:?}", found.drawn, expected.drawn));
    }
    let [found_logprobs, expected_logprobs] = [found, expected].map(|output| {
        Vec::from_iter(output.target_logprob.iter().chain(&output.candidate_logprobs).copied())
    });
    let unlike = || format!("log-probabilities {found_logprobs:?}, not {expected_logprobs:?}");
    if found_logprobs.len() != expected_logprobs.len() {
        return Err(unlike());
    }
    let mut worst = 0.0f32;
    for (&found, &expected) in found_logprobs.iter().zip(&expected_logprobs) {
        worst = worst.max(share(distance(found, expected), LOGPROB_BOUND).ok_or_else(unlike)?);
    }
    if found.logits.len() != expected.logits.len() {
        return Err(format!("{} values, not {}", found.logits.len(), expected.logits.len()));
    }
    let size = root_mean_square(&expected.logits).max(f32::MIN_POSITIVE);
    for (column, (&found, &expected)) in found.logits.iter().zip(&expected.logits).enumerate() {
        let error = distance(found, expected);
        let bound = ELEMENT_SIGMAS * noise * (size + expected.abs());
        let reason = || format!("column {column} is {found}, not {expected} ± {bound}");
        worst = worst.max(share(error, bound).ok_or_else(reason)?);
        errors.push(error / size);
    }
    Ok(worst)
}

/// Zero for equal infinities, and NaN if either is NaN.
fn distance(a: f32, b: f32) -> f32 {
    if a == b { 0.0 } else { (a - b).abs() }
}

/// The part of `bound` that `error` uses. `None` past the bound, or for NaN.
fn share(error: f32, bound: f32) -> Option<f32> {
    if error == 0.0 { Some(0.0) } else { (error <= bound).then_some(error / bound) }
}

fn root_mean_square(values: &[f32]) -> f32 {
    let squares: f64 = values.iter().map(|&value| f64::from(value).powi(2)).sum();
    (squares / values.len().max(1) as f64).sqrt() as f32
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(change: impl Fn(&mut Vec<f32>)) -> Result<f32, String> {
        let expected = LogitsOutput { logits: vec![1.0; 1000], ..LogitsOutput::default() };
        let mut found = expected.clone();
        change(&mut found.logits);
        steps(&[vec![found]], &[vec![expected]], noise::BF16)
    }

    #[test]
    fn a_missing_or_extra_step_fails() {
        let step = || vec![LogitsOutput::default()];
        assert_eq!(steps(&[step()], &[step(), step()], noise::BF16), Err("1 steps, not 2".into()));
        assert_eq!(steps(&[step()], &[], noise::BF16), Err("1 steps, not 0".into()));
    }

    #[test]
    fn rounding_passes() {
        assert_eq!(verdict(|_| {}), Ok(0.0));
        assert!(verdict(|row| row.fill(1.004)).is_ok());
    }

    #[test]
    fn one_wrong_element_a_nan_a_missing_one_or_a_small_bias_fails() {
        assert!(verdict(|row| row[7] = 1.04).unwrap_err().contains("column 7"));
        assert!(verdict(|row| row[9] = f32::NAN).unwrap_err().contains("column 9"));
        assert!(verdict(|row| row.truncate(999)).unwrap_err().contains("999 values"));
        assert!(verdict(|row| row.fill(1.007)).unwrap_err().contains("errors average"));
    }
}

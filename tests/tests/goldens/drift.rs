//! How far two runs over the same tokens may differ.

use libtest_mimic::Failed;
use ninfer_program::LogitsOutput;

/// The lead from which the top token must be the same.
const CLEAR_LEAD: f32 = 0.25;

/// What a model makes of one position.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Score {
    /// Of the token that does follow.
    pub(crate) logprob: f32,
    pub(crate) top: u32,
    /// The top logit less the second.
    pub(crate) lead: f32,
}

impl Score {
    /// From the output for a request of the top two, with a target.
    pub(crate) fn of(output: &LogitsOutput) -> Self {
        let [first, second] = [0, 1].map(|rank| output.candidates[rank]);
        let logprob = output.target_logprob.expect("the request has a target");
        Self { logprob, top: first.token, lead: first.logit - second.logit }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Bounds {
    /// On the difference in mean negative log-likelihood.
    nll: f32,
    /// On the mean difference of a position's logprob or lead, whichever is larger. Leads
    /// still move where a confident model's probabilities do not.
    mean: f32,
    /// On the 99th percentile of that difference.
    tail: f32,
    /// On the root mean square of the differences in a row of values, as a share of the row's own.
    row: f32,
    /// Whether cutting the tokens into steps must change nothing at all.
    pub(crate) exact: bool,
}

impl Bounds {
    /// The reference rounds only the KV cache, to BF16.
    pub(crate) const REFERENCE: Self =
        Self { nll: 0.003, mean: 0.025, tail: 0.12, row: 0.01, exact: true };
    /// The others may also hold every activation in 16 bits.
    pub(crate) const TUNED: Self =
        Self { nll: 0.01, mean: 0.08, tail: 0.4, row: 0.03, exact: false };

    pub(crate) fn between_batchings(self) -> Self {
        if self.exact { Self { nll: 0.0, mean: 0.0, tail: 0.0, ..self } } else { self }
    }
}

pub(crate) fn compare(
    what: &str,
    found: &[Score],
    expected: &[Score],
    bounds: Bounds,
) -> Result<(), Failed> {
    assert_eq!(found.len(), expected.len(), "{what}: scored tokens");
    let pairs = found.iter().zip(expected);
    let count = found.len() as f32;
    let nll = pairs.clone().map(|(a, b)| b.logprob - a.logprob).sum::<f32>() / count;
    let drift =
        |(a, b): (&Score, &Score)| (a.logprob - b.logprob).abs().max((a.lead - b.lead).abs());
    let mut drifts: Vec<f32> = pairs.clone().map(drift).collect();
    drifts.sort_by(f32::total_cmp);
    let mean = drifts.iter().sum::<f32>() / count;
    let tail = drifts[drifts.len() * 99 / 100];
    let clear = pairs.filter(|(_, expected)| expected.lead >= CLEAR_LEAD);
    let other_tops = clear.filter(|(found, expected)| found.top != expected.top).count();
    let report = format!(
        "{what}: mean NLL {nll:+.5}, drift {mean:.4} (99th percentile {tail:.4}), {other_tops} of {count} top tokens differ"
    );
    let agrees = nll.abs() <= bounds.nll && mean <= bounds.mean && tail <= bounds.tail;
    verdict(agrees && other_tops == 0, report)
}

/// Compares values in rows of `width`, so that one wrong row cannot hide among many.
pub(crate) fn compare_rows(
    what: &str,
    found: &[f32],
    expected: &[f32],
    width: usize,
    bounds: Bounds,
) -> Result<(), Failed> {
    assert_eq!(found.len(), expected.len(), "{what}: values");
    let distance = |(found, expected): (&[f32], &[f32])| {
        let error: f32 = found.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
        (error / expected.iter().map(|value| value * value).sum::<f32>()).sqrt().abs()
    };
    let distances = found.chunks(width).zip(expected.chunks(width)).map(distance);
    let worst = distances.max_by(f32::total_cmp).expect("there are values");
    verdict(worst <= bounds.row, format!("{what}: off by {:.3}% at worst", 100.0 * worst))
}

/// The figures are the test's output, for those who ask with --nocapture.
pub(crate) fn verdict(agrees: bool, report: String) -> Result<(), Failed> {
    if std::env::args().any(|argument| argument == "--nocapture") {
        eprintln!("{report}");
    }
    if agrees { Ok(()) } else { Err(report.into()) }
}

//! Scores of windows, streams and domains, as `report.json` and the table show them.

use std::fmt::Write;

use serde::{Serialize, Serializer};
use serde_json::json;

/// The negative log-likelihood of some tokens. It is summed in double precision, so that late tokens
/// of a long text are not lost to rounding.
#[derive(Clone, Copy, Default)]
pub(super) struct NllScore {
    pub(super) tokens: usize,
    pub(super) nll: f64,
}

impl NllScore {
    pub(super) fn add(&mut self, other: Self) {
        self.tokens += other.tokens;
        self.nll += other.nll;
    }

    fn mean(self) -> f64 {
        self.nll / self.tokens as f64
    }
}

impl Serialize for NllScore {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let members = json!({
            "scored_tokens": self.tokens,
            "total_nll": self.nll,
            "mean_nll": self.mean(),
            "perplexity": self.mean().exp(),
        });
        members.serialize(serializer)
    }
}

#[derive(Serialize)]
pub(super) struct WindowScore {
    pub(super) index: usize,
    pub(super) input_begin: usize,
    pub(super) input_end: usize,
    pub(super) target_begin: usize,
    pub(super) target_end: usize,
    /// Counted from the window's start.
    pub(super) first_target: usize,
    pub(super) seconds: f64,
    #[serde(flatten)]
    pub(super) score: NllScore,
}

#[derive(Serialize)]
pub(super) struct StreamScore<'a> {
    pub(super) id: &'a str,
    pub(super) domain: &'a str,
    pub(super) path: String,
    pub(super) input_tokens: usize,
    #[serde(flatten)]
    pub(super) score: NllScore,
    pub(super) windows: Vec<WindowScore>,
}

#[derive(Serialize)]
pub(super) struct DomainScore<'a> {
    domain: &'a str,
    #[serde(flatten)]
    score: NllScore,
}

/// Each domain's score in order of first appearance, and the score of them all.
pub(super) fn totals<'a>(streams: &[StreamScore<'a>]) -> (Vec<DomainScore<'a>>, NllScore) {
    let mut domains = Vec::<DomainScore<'a>>::new();
    let mut overall = NllScore::default();
    for &StreamScore { domain, score, .. } in streams {
        overall.add(score);
        match domains.iter_mut().find(|known| known.domain == domain) {
            Some(known) => known.score.add(score),
            None => domains.push(DomainScore { domain, score }),
        }
    }
    (domains, overall)
}

pub(super) fn table(domains: &[DomainScore<'_>], overall: NllScore) -> String {
    let mut table = format!("{:<20} {:>10} {:>12} {:>14}\n", "domain", "tokens", "mean_nll", "ppl");
    let rows = domains.iter().map(|it| (it.domain, it.score)).chain([("overall", overall)]);
    for (name, score) in rows {
        let name = name.escape_debug().to_string();
        let tokens = score.tokens;
        let mean = score.mean();
        let _ = writeln!(table, "{name:<20} {tokens:>10} {mean:>12.6} {:>14.6}", mean.exp());
    }
    table
}

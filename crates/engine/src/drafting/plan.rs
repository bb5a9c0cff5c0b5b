//! Chooses the draft tokens that promise the most tokens in a second.

use super::costs::{DraftCosts, DraftShape, size_class};

/// A draft that is less likely is verified only to make a step's spans alike.
const LEAST_CHANCE: f64 = 0.1;
/// A plan must promise this many times the plain rate, since the estimates are rough.
const LEAST_GAIN: f64 = 1.03;

/// What one sequence could have verified. Each list has, for each draft, the chance that it and all
/// before it are right.
#[derive(Clone, Debug, Default)]
pub(crate) struct Offer {
    pub(crate) ngram: Vec<f64>,
    pub(crate) mtp: Vec<f64>,
}

/// One sequence's draft tokens in a step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Choice {
    pub(crate) drafts: usize,
    pub(crate) is_mtp: bool,
}

/// The step that drafts are chosen for.
pub(super) struct Planner<'a> {
    pub(super) costs: &'a DraftCosts,
    /// Those that decode, whether or not they have an offer.
    pub(super) sequences: usize,
    /// The most drafts of all together.
    pub(super) spare_rows: usize,
}

impl Planner<'_> {
    /// A choice for each offer. If any has drafts of the head, its first pass has been run.
    pub(super) fn choose(&self, offers: &[Offer]) -> Vec<Choice> {
        let likely = |offer: &Offer| offer.mtp.partition_point(|&chance| chance >= LEAST_CHANCE);
        let run = usize::from(offers.iter().any(|offer| !offer.mtp.is_empty()));
        let most_passes = offers.iter().map(likely).fold(run, usize::max);
        let mut best = vec![Choice::default(); offers.len()];
        let mut best_rate = LEAST_GAIN * self.rate(0.0, None, run);
        for passes in run..=most_passes {
            let runs: Vec<_> = offers.iter().map(|offer| better_run(offer, passes)).collect();
            self.for_each_plan(&runs, |counts, accepted, shape| {
                let rate = self.rate(accepted, Some(shape), passes);
                if rate > best_rate {
                    best_rate = rate;
                    for ((choice, &drafts), run) in best.iter_mut().zip(counts).zip(&runs) {
                        *choice = Choice { drafts, is_mtp: run.is_mtp };
                    }
                }
            });
        }
        best
    }

    /// Whether the head would pay for all its passes, if it drafted for each offer.
    pub(super) fn head_pays(&self, offers: &[Offer]) -> bool {
        let longest = offers.iter().map(|offer| offer.mtp.len()).fold(0, usize::max);
        let (mut drafts, mut accepted) = (0, 0.0);
        (1..=longest).any(|passes| {
            for chance in offers.iter().filter_map(|offer| offer.mtp.get(passes - 1)) {
                drafts += 1;
                accepted += chance;
            }
            let shape = DraftShape { drafts, is_uniform: drafts == passes * self.sequences };
            drafts <= self.spare_rows && self.rate(accepted, Some(shape), passes) > LEAST_GAIN
        })
    }

    /// Tokens in a second, as a multiple of the plain rate.
    fn rate(&self, accepted: f64, shape: Option<DraftShape>, passes: usize) -> f64 {
        let verifying = shape.map_or(0.0, |shape| self.costs.verifying(self.sequences, shape));
        let time = 1.0 + verifying + self.costs.passes(self.sequences, passes);
        (1.0 + accepted / self.sequences as f64) / time
    }

    /// Gives `consider` each plan's counts, how many drafts it expects to be accepted, and its shape.
    fn for_each_plan(&self, runs: &[Run<'_>], mut consider: impl FnMut(&[usize], f64, DraftShape)) {
        // As many for each.
        let shortest = runs.iter().map(|run| run.chances.len()).min().unwrap_or(0);
        let most = if runs.len() == self.sequences { shortest } else { 0 };
        let mut accepted = 0.0;
        for each in 1..=most.min(self.spare_rows / self.sequences) {
            accepted += runs.iter().map(|run| run.chances[each - 1]).sum::<f64>();
            let shape = DraftShape { drafts: each * runs.len(), is_uniform: true };
            consider(&vec![each; runs.len()], accepted, shape);
        }
        if self.sequences == 1 {
            return;
        }

        // The likeliest of all. Chances fall along a run, so these are the start of each.
        let mut drafts = Vec::new();
        for (index, run) in runs.iter().enumerate() {
            let likely = run.chances.iter().take_while(|&&chance| chance >= LEAST_CHANCE);
            drafts.extend(likely.map(|&chance| (chance, index)));
        }
        drafts.sort_by(|a, b| b.0.total_cmp(&a.0));
        drafts.truncate(self.spare_rows);
        let mut counts = vec![0; runs.len()];
        let mut accepted = 0.0;
        for (taken, &(chance, index)) in (1..).zip(&drafts) {
            counts[index] += 1;
            accepted += chance;
            let rows = self.sequences + taken;
            if size_class(rows) == rows || taken == drafts.len() {
                let is_uniform = counts.iter().all(|&count| count * self.sequences == taken);
                consider(&counts, accepted, DraftShape { drafts: taken, is_uniform });
            }
        }
    }
}

/// The drafts of one source.
struct Run<'a> {
    chances: &'a [f64],
    is_mtp: bool,
}

fn better_run(offer: &Offer, passes: usize) -> Run<'_> {
    let mtp = &offer.mtp[..passes.min(offer.mtp.len())];
    let is_mtp = mtp.iter().sum::<f64>() > offer.ngram.iter().sum();
    Run { chances: if is_mtp { mtp } else { &offer.ngram }, is_mtp }
}

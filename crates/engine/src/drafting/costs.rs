//! What draft tokens cost on this machine.
//!
//! A step's time drifts with the batch and its depth. So costs are kept as parts of a plain step, and
//! a plain step of the present batch is timed now and then.

use std::collections::BTreeMap;

use crate::recent::Recent;

/// Until it is measured, a draft token for each sequence is taken to cost this part of a plain step,
/// and so is a pass of the MTP head.
const UNMEASURED_COST: f64 = 0.1;
/// A cost is forgotten after this many steps without a sample, so that it gets measured again. Each
/// further sample, up to four, makes that four times as long. A great cost is also kept longer.
const FIRST_LIFE_STEPS: f64 = 32.0;
/// A plain step is timed again after this many steps: soon if there has been only one, and then seldom.
const PLAIN_LIFE_STEPS: [u64; 2] = [8, 64];

/// The decoding sequences of a step.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct DecodingBatch {
    pub(crate) sequences: usize,
    /// Their lengths, added up.
    pub(crate) positions: usize,
}

impl DecodingBatch {
    /// Whether a plain step of either takes about as long.
    fn is_like(self, other: Self) -> bool {
        self.sequences.abs_diff(other.sequences) <= self.sequences / 8
            && self.positions.abs_diff(other.positions) <= self.positions / 8 + 256 * self.sequences
    }
}

/// The draft tokens of a step.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct DraftShape {
    pub(crate) drafts: usize,
    /// Whether each sequence has as many. Only then can a card replay a graph.
    pub(crate) is_uniform: bool,
}

/// Work whose cost is measured. Sizes are [rounded](size_class).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Work {
    /// The MTP head's pass over the last step, with its first guesses.
    FirstPass,
    LaterPass,
    Verifying {
        rows: usize,
        is_uniform: bool,
    },
}

#[derive(Clone, Copy, Debug)]
struct Sample {
    /// As a part of a plain step.
    cost: f64,
    drafts: usize,
}

struct Measured {
    samples: Recent<Sample, 5>,
    typical: Sample,
    /// The step at which it is forgotten.
    expires: u64,
}

struct PlainStep {
    batch: DecodingBatch,
    seconds: Recent<f64, 3>,
    expires: u64,
}

#[derive(Default)]
pub(super) struct DraftCosts {
    /// By the number of sequences, rounded too.
    measured: BTreeMap<(usize, Work), Measured>,
    plain: Option<PlainStep>,
    /// Steps of decoding so far.
    steps: u64,
}

/// Rounds up to 1, 2, ... 8, 12, 16, 24, 32, 48 and so on, which is where kernels' tiles end.
pub(super) fn size_class(size: usize) -> usize {
    if size <= 8 { size } else { size.next_multiple_of(size.next_power_of_two() / 4) }
}

impl DraftCosts {
    /// Seconds for a plain step of the batch that was last timed; zero before the first.
    pub(super) fn plain_seconds(&self) -> f64 {
        self.plain.as_ref().map_or(0.0, |plain| plain.seconds.median())
    }

    /// Whether [`plain_seconds`](Self::plain_seconds) holds for this batch.
    pub(super) fn knows_plain_step(&self, batch: DecodingBatch) -> bool {
        self.plain.as_ref().is_some_and(|it| it.batch.is_like(batch) && self.steps < it.expires)
    }

    /// Learns from a step without prompts, and returns the seconds that its drafts added.
    pub(super) fn record_step(
        &mut self,
        batch: DecodingBatch,
        shape: DraftShape,
        seconds: f64,
    ) -> f64 {
        let is_comparable = self.knows_plain_step(batch);
        self.steps += 1;
        self.measured.retain(|_, measured| self.steps < measured.expires);
        if shape.drafts == 0 {
            self.record_plain_step(batch, seconds);
            return 0.0;
        }
        let plain = self.plain_seconds();
        if !is_comparable {
            return 0.0;
        }
        if seconds < 0.9 * plain {
            // Drafts make no step quicker, so the plain one was held up.
            self.plain.iter_mut().for_each(|plain| plain.expires = 0);
            return 0.0;
        }
        let sample = Sample { cost: (seconds / plain - 1.0).max(0.0), drafts: shape.drafts };
        let measured = self.record(batch.sequences, verifying(batch.sequences, shape), sample);
        // Once outliers can be told, they are not blamed on the drafts.
        let most =
            if measured.samples.count() > 1 { 2.0 * measured.typical.cost + 0.1 } else { f64::MAX };
        sample.cost.min(most) * plain
    }

    /// Learns from a pass of the MTP head that has made guesses.
    pub(super) fn record_pass(&mut self, batch: DecodingBatch, is_first: bool, seconds: f64) {
        if self.knows_plain_step(batch) {
            let work = if is_first { Work::FirstPass } else { Work::LaterPass };
            let sample = Sample { cost: seconds / self.plain_seconds(), drafts: 0 };
            self.record(batch.sequences, work, sample);
        }
    }

    /// What so many passes of the MTP head cost.
    pub(super) fn passes(&self, sequences: usize, passes: usize) -> f64 {
        let cost = |work| self.typical(sequences, work).map(|sample| sample.cost);
        let first = cost(Work::FirstPass).unwrap_or(UNMEASURED_COST);
        let later = cost(Work::LaterPass).unwrap_or(first);
        passes.checked_sub(1).map_or(0.0, |more| first + later * more as f64)
    }

    /// What these drafts add to a plain step.
    pub(super) fn verifying(&self, sequences: usize, shape: DraftShape) -> f64 {
        let times = |sample: Sample| shape.drafts as f64 / sample.drafts as f64;
        let work = verifying(sequences, shape);
        if let Some(sample) = self.typical(sequences, work) {
            return sample.cost * times(sample).max(1.0);
        }
        // The cost may rise with each row, or only with each tile. A guess between the two gets a
        // size tried when it is likely to pay.
        let class = size_class(sequences);
        let least = Work::Verifying { rows: 0, is_uniform: false };
        let smaller = self.measured.range((class, least)..(class, work)).next_back();
        match smaller {
            Some((_, &Measured { typical, .. })) => {
                // But much of a first draft's cost may be the loss of the graph, which comes only once.
                let more = shape.drafts.saturating_sub(typical.drafts) as f64 / sequences as f64;
                (typical.cost * times(typical).sqrt())
                    .min(typical.cost + 2.0 * UNMEASURED_COST * more)
            }
            None => UNMEASURED_COST * shape.drafts as f64 / sequences as f64,
        }
    }

    fn typical(&self, sequences: usize, work: Work) -> Option<Sample> {
        self.measured.get(&(size_class(sequences), work)).map(|measured| measured.typical)
    }

    fn record(&mut self, sequences: usize, work: Work, sample: Sample) -> &Measured {
        let measured = (self.measured.entry((size_class(sequences), work)))
            .and_modify(|measured| measured.samples.push(sample))
            .or_insert(Measured { samples: Recent::new(sample), typical: sample, expires: 0 });
        measured.typical = measured.samples.median_by(|sample| sample.cost);
        let trust = 4f64.powi(measured.samples.count().min(4) as i32 - 1);
        let life = FIRST_LIFE_STEPS * trust * measured.typical.cost.clamp(1.0, 64.0);
        measured.expires = self.steps + life as u64;
        measured
    }

    fn record_plain_step(&mut self, batch: DecodingBatch, seconds: f64) {
        let seconds = seconds.max(f64::EPSILON);
        match &mut self.plain {
            Some(plain) if plain.batch.is_like(batch) => {
                plain.seconds.push(seconds);
                plain.expires = self.steps + PLAIN_LIFE_STEPS[1];
            }
            other => {
                let expires = self.steps + PLAIN_LIFE_STEPS[0];
                *other = Some(PlainStep { batch, seconds: Recent::new(seconds), expires });
            }
        }
    }
}

fn verifying(sequences: usize, shape: DraftShape) -> Work {
    Work::Verifying { rows: size_class(sequences + shape.drafts), is_uniform: shape.is_uniform }
}

//! How long a step with a prompt takes on this machine, by its work.

use std::collections::BTreeMap;

use crate::recent::Recent;

/// Steps within about a quarter of each other's work count as one size.
const SIZES_PER_DOUBLING: f64 = 3.0;
/// Times that differ by more than this factor were measured under different loads.
const CHANGE: f64 = 1.25;

#[derive(Clone, Copy, Debug, Default)]
struct Point {
    work: f64,
    seconds: f64,
}

impl Point {
    fn rate(&self) -> f64 {
        self.work / self.seconds
    }

    /// The seconds that each further unit of work takes on the way to `other`.
    fn slope_to(&self, other: &Self) -> f64 {
        (other.seconds - self.seconds) / (other.work - self.work)
    }
}

/// Straight lines between measured points. No shape is assumed, since kernels change with the size.
#[derive(Default)]
pub(super) struct CostCurve {
    samples: BTreeMap<i32, Recent<Point, 3>>,
    /// The typical sample of each size, by rising work.
    points: Vec<Point>,
}

fn typical(samples: &Recent<Point, 3>) -> Point {
    samples.median_by(|point| -point.rate())
}

impl CostCurve {
    /// Adds a step, and says whether it was much quicker than those of its size had been.
    pub(super) fn record(&mut self, work: f64, seconds: f64) -> bool {
        let sample = Point { work, seconds: seconds.max(f64::EPSILON) };
        let size = (work.log2() * SIZES_PER_DOUBLING).round() as i32;
        let earlier = self.samples.get(&size).copied();
        // Nothing makes a step quick by accident, so one such sample is enough.
        let is_quicker = earlier.is_some_and(|it| sample.rate() > CHANGE * typical(&it).rate());
        let samples = match earlier {
            Some(mut samples) if !is_quicker => {
                samples.push(sample);
                samples
            }
            _ => Recent::new(sample),
        };
        self.samples.insert(size, samples);

        // A smaller step is no slower, and a larger one no less efficient. Points that say otherwise
        // are out of date, and since they look bad they would never be measured again.
        let now = typical(&samples);
        self.samples.retain(|_, samples| match typical(samples) {
            other if other.work < now.work => other.seconds <= CHANGE * now.seconds,
            other => CHANGE * other.rate() >= now.rate(),
        });
        self.points = self.samples.values().map(typical).collect();
        is_quicker
    }

    /// The work of the largest step that is known.
    pub(super) fn most_work(&self) -> f64 {
        self.points.last().map_or(0.0, |point| point.work)
    }

    /// Beyond the known points it errs on the quick side, so that such steps get tried.
    pub(super) fn seconds(&self, work: f64) -> f64 {
        let after = self.points.partition_point(|point| point.work < work);
        let from = after.checked_sub(1).map_or(Point::default(), |index| self.points[index]);
        let slope = match self.points.get(after) {
            Some(to) => from.slope_to(to),
            // The slope between two near points would be mostly noise.
            None => (self.points.iter().rfind(|point| point.work <= 0.6 * from.work))
                .map_or(0.0, |point| point.slope_to(&from).clamp(0.0, 1.0 / from.rate())),
        };
        from.seconds + slope * (work - from.work)
    }
}

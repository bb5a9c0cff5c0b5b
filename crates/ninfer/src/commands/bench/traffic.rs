//! Requests of mixed lengths that come and go, so that prompts and answers share steps.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use anyhow::Result;
use ninfer_engine::{Engine, SamplingParams, SequenceEvent, SequenceId, SequenceRequest, Task};

use super::runs::feed_random;

/// A closed-loop workload: each client sends its next request as soon as it has its answer.
#[derive(Clone, Copy)]
pub(super) struct Traffic {
    pub(super) requests: usize,
    pub(super) clients: usize,
    /// The mean length of a prompt.
    pub(super) prompt: usize,
    /// The mean length of an answer.
    pub(super) output: usize,
}

#[derive(Default)]
pub(super) struct TrafficTimes {
    pub(super) prompt_tokens: usize,
    pub(super) output_tokens: usize,
    pub(super) time: Duration,
    /// From each request to its first token.
    pub(super) first_token_times: Vec<Duration>,
    /// From each token to the next of the same answer.
    pub(super) inter_token_times: Vec<Duration>,
}

struct OpenAnswer {
    /// The tokens that it has yet to get.
    left: usize,
    /// When it was sent, or last gained a token.
    since: Instant,
    has_first_token: bool,
}

/// The lengths that are drawn for a mean.
pub(super) fn lengths(mean: usize) -> RangeInclusive<usize> {
    mean - mean / 2..=mean + mean / 2
}

impl Traffic {
    pub(super) fn run(
        self,
        engine: &mut Engine,
        sampling: SamplingParams,
        seed: u64,
    ) -> Result<TrafficTimes> {
        let mut random = fastrand::Rng::with_seed(seed);
        // Of its own, so that the requests are the same however their steps interleave.
        let mut fed = fastrand::Rng::with_seed(!seed);
        let vocab = engine.vocab() as u32;
        let mut open = HashMap::<SequenceId, OpenAnswer>::new();
        let mut served = TrafficTimes::default();
        let mut unsent = self.requests;
        let started = Instant::now();
        while unsent > 0 || !open.is_empty() {
            while unsent > 0 && open.len() < self.clients {
                let length = random.usize(lengths(self.prompt));
                let tokens: Vec<_> = (0..length).map(|_| random.u32(..vocab)).collect();
                let since = Instant::now();
                let id = engine.add(SequenceRequest::new(tokens, Task::Generate(sampling)))?;
                let left = random.usize(lengths(self.output));
                open.insert(id, OpenAnswer { left, since, has_first_token: false });
                served.prompt_tokens += length;
                unsent -= 1;
            }
            let events = engine.step()?;
            let now = Instant::now();
            for event in events {
                let SequenceEvent::Token(id, _) = event else { continue };
                let request = open.get_mut(&id).expect("only open requests are in the engine");
                let times = if request.has_first_token {
                    &mut served.inter_token_times
                } else {
                    &mut served.first_token_times
                };
                times.push(now - request.since);
                *request = OpenAnswer { left: request.left - 1, since: now, has_first_token: true };
                served.output_tokens += 1;
                if request.left == 0 {
                    open.remove(&id);
                    engine.finish(id);
                } else {
                    feed_random(engine, id, &mut fed)?;
                }
            }
        }
        Ok(TrafficTimes { time: started.elapsed(), ..served })
    }
}

/// The least time that `percent` of them do not exceed, in milliseconds.
pub(super) fn percentile_ms(times: &mut [Duration], percent: usize) -> Option<f64> {
    let rank = (times.len() * percent).div_ceil(100).checked_sub(1)?;
    let (_, time, _) = times.select_nth_unstable(rank);
    Some(1e3 * time.as_secs_f64())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_by_nearest_rank() {
        let mut times: Vec<_> = (1..=10).rev().map(Duration::from_secs).collect();
        let at = [50, 51, 99].map(|percent| percentile_ms(&mut times, percent));
        assert_eq!(at, [Some(5e3), Some(6e3), Some(1e4)]);
        assert_eq!(percentile_ms(&mut [], 50), None);
    }
}

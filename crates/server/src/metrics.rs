//! What `/metrics` shows, and the throughput log.

use std::time::{Duration, Instant};

use ninfer_engine::{Engine, Usage};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};
use tracing::info;

use crate::generation::Tally;

pub(crate) struct Metrics {
    registry: Registry,
    responses: Family<[(&'static str, u16); 1], Counter>,
    replies: Family<[(&'static str, &'static str); 1], Counter>,
    pub(crate) prefilled_tokens: Counter,
    pub(crate) cached_tokens: Counter,
    generated_tokens: Counter,
    drafted_tokens: Counter,
    accepted_tokens: Counter,
    preemptions: Counter,
    pub(crate) queue_seconds: Histogram,
    pub(crate) first_token_seconds: Histogram,
    running: Gauge,
    waiting: Gauge,
    used_pages: Gauge,
    cached_pages: Gauge,
    used_slots: Gauge,
    snapshots: Gauge,
    spilled_pages: Gauge,
    spilled_snapshots: Gauge,
}

fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

fn add_seconds(registry: &mut Registry, name: &str, help: &str) -> Histogram {
    let histogram = Histogram::new(exponential_buckets(0.01, 2.0, 16));
    registry.register(name, help, histogram.clone());
    histogram
}

impl Metrics {
    pub(crate) fn new(engine: &Engine) -> Self {
        let mut registry = Registry::with_prefix("ninfer");
        let all = &mut registry;
        add::<Gauge>(all, "kv_pages", "KV pages in the pool").set(engine.capacity().pages as i64);
        Self {
            responses: add(all, "http_responses", "Responses on /v1 routes, by status"),
            replies: add(all, "replies", "Generated replies, by how they ended"),
            prefilled_tokens: add(all, "prefilled_tokens", "Prompt tokens that were run"),
            cached_tokens: add(all, "cached_tokens", "Prompt tokens that came from the cache"),
            generated_tokens: add(all, "generated_tokens", "Output tokens"),
            drafted_tokens: add(all, "drafted_tokens", "Tokens that were guessed and verified"),
            accepted_tokens: add(all, "accepted_tokens", "Guesses that became output"),
            preemptions: add(all, "preemptions", "Times that a sequence gave up its pages"),
            queue_seconds: add_seconds(all, "queue_seconds", "From arrival to admission"),
            first_token_seconds: add_seconds(all, "first_token_seconds", "From arrival to output"),
            running: add(all, "running", "Replies being generated"),
            waiting: add(all, "waiting", "Replies in the queue"),
            used_pages: add(all, "kv_pages_used", "KV pages that running replies hold"),
            cached_pages: add(all, "kv_pages_cached", "KV pages kept for later prompts"),
            used_slots: add(all, "state_slots_used", "State slots that running replies hold"),
            snapshots: add(all, "snapshots", "Recurrent states kept for later prompts"),
            spilled_pages: add(all, "kv_pages_spilled", "KV pages kept in host memory"),
            spilled_snapshots: add(all, "snapshots_spilled", "Recurrent states in host memory"),
            registry,
        }
    }

    pub(crate) fn count_response(&self, status: u16) {
        self.responses.get_or_create(&[("status", status)]).inc();
    }

    pub(crate) fn count_reply(&self, end: &'static str) {
        self.replies.get_or_create(&[("end", end)]).inc();
    }

    /// Counts what a reply has gained.
    pub(crate) fn count_output(&self, before: Tally, after: Tally) {
        self.generated_tokens.inc_by((after.generated - before.generated) as u64);
        self.drafted_tokens.inc_by((after.drafts.drafted - before.drafts.drafted) as u64);
        self.accepted_tokens.inc_by((after.drafts.accepted - before.drafts.accepted) as u64);
    }

    pub(crate) fn set_load(&self, running: usize, waiting: usize, usage: Usage) {
        self.preemptions.inc_by(usage.preemptions - self.preemptions.get());
        for (gauge, value) in [
            (&self.used_pages, usage.used_pages),
            (&self.cached_pages, usage.cached_pages),
            (&self.used_slots, usage.used_slots),
            (&self.snapshots, usage.snapshots),
            (&self.spilled_pages, usage.spilled_pages),
            (&self.spilled_snapshots, usage.spilled_snapshots),
            (&self.waiting, waiting),
            (&self.running, running),
        ] {
            gauge.set(value as i64);
        }
    }

    /// In the OpenMetrics text format.
    pub(crate) fn text(&self) -> String {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry)
            .expect("writing to a string cannot fail");
        text
    }

    /// Logs the rates of each period in which anything ran. It never returns.
    pub(crate) async fn log_throughput(&self, period: Duration) {
        let totals = || {
            [
                &self.prefilled_tokens,
                &self.generated_tokens,
                &self.drafted_tokens,
                &self.accepted_tokens,
            ]
            .map(Counter::get)
        };
        loop {
            let (before, since) = (totals(), Instant::now());
            tokio::time::sleep(period).await;
            let (after, seconds) = (totals(), since.elapsed().as_secs_f64());
            let rate = |i: usize| (10.0 * (after[i] - before[i]) as f64 / seconds).round() / 10.0;
            if after != before {
                let (running, waiting) = (self.running.get(), self.waiting.get());
                let accepted_percent =
                    (100 * (after[3] - before[3])).checked_div(after[2] - before[2]);
                info!(
                    prefill_tok_s = rate(0),
                    decode_tok_s = rate(1),
                    accepted_percent,
                    running,
                    waiting,
                    "throughput"
                );
            }
        }
    }
}

//! The time of each op on each back end, beside the bytes that it must move and, as Criterion's
//! elements, its floating-point operations. Shapes are those of the 27B and 35B-A3B models.

mod cost;
mod layers;
mod stack;

use std::time::Duration;

use criterion::{Criterion, SamplingMode, Throughput};
use ninfer_program::KvDtype;
use ninfer_weights::Format;

use crate::layers::BenchOp;
use crate::stack::{BenchStep, OpStack};

fn benchmarks() -> Vec<(String, BenchOp, BenchStep)> {
    let decode = |sequences| BenchStep { sequences, tokens: 1, depth: 0, kv: KvDtype::Bf16 };
    let prefill = BenchStep { tokens: 512, ..decode(1) };
    let works = [("1", decode(1)), ("8", decode(8)), ("32", decode(32)), ("prefill", prefill)];
    let mut all = Vec::new();
    for (rows, work) in works {
        for format in Format::TARGETS.into_iter().chain([Format::Q4_0, Format::Q4K]) {
            all.push((format!("linear/{format}/{rows}"), BenchOp::Linear(format), work));
        }
        all.push((format!("experts/q4/{rows}"), BenchOp::Experts(Format::Q4), work));
        all.push((format!("delta-net/{rows}"), BenchOp::DeltaNet, work));
    }
    for kv in KvDtype::ALL {
        for (rows, work) in [("1", decode(1)), ("prefill", prefill)] {
            let work = BenchStep { depth: 8192, kv, ..work };
            all.push((format!("attention/{kv}/{rows}"), BenchOp::Attention, work));
        }
    }
    all
}

fn main() {
    let mut criterion = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_secs(1))
        .configure_from_args();
    for subject in ninfer_tests::tuned() {
        let backend = match subject.backend {
            Ok(backend) => backend,
            Err(reason) => {
                eprintln!("{} is skipped: {reason}", subject.name);
                continue;
            }
        };
        let mut group = criterion.benchmark_group(&subject.name);
        group.sampling_mode(SamplingMode::Flat);
        for (name, layer, work) in benchmarks() {
            group.throughput(Throughput::ElementsAndBytes {
                elements: cost::operations(layer, work),
                bytes: cost::bytes(layer, work),
            });
            // Loaded only if the filter selects it.
            let mut stack = None;
            group.bench_function(name, |bencher| {
                let stack = stack.get_or_insert_with(|| OpStack::load(&*backend, layer, work));
                bencher.iter_custom(|steps| stack.time_per_layer(steps));
            });
        }
        group.finish();
    }
    criterion.final_summary();
}

//! Weights in host memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ninfer_cpu::Cpu;
use ninfer_models::Model;
use ninfer_program::{Backend, Executor, Offload, Op, Program};
use ninfer_weights::Format;

use super::mock::{Mock, refuses};
use super::models::{CAPACITY, decode, open, program, submit, top};
use crate::{Cuda, OffloadRates};

fn with_host(mock: &Mock) -> Cuda {
    open(mock).with_host(Arc::new(Cpu::new(Some(2), None).unwrap()))
}

fn offloaded(program: &Program, leaves: fn(&Op) -> bool, expert_cache_bytes: u64) -> Program {
    let leaves = |&index: &usize| program.may_offload(index) && leaves(&program.ops()[index]);
    let ops = (0..program.ops().len()).filter(leaves).collect();
    program.with_offload(Offload { ops, expert_cache_bytes })
}

fn is_experts(op: &Op) -> bool {
    matches!(op, Op::Experts(_))
}

fn load(mock: &Mock, cuda: &Cuda, program: &Program) -> Box<dyn Executor> {
    mock.learning(|| cuda.load(program, &CAPACITY, &|_| {})).unwrap()
}

#[test]
fn the_host_holds_each_offloaded_weight_once_and_the_card_only_the_cache() {
    const GIB: u64 = 1 << 30;
    let cuda = with_host(&Mock::new());
    // In q8 all experts are of one kind, so no pool is raised to its least size.
    let model = Model::open("synthetic:qwen3.6-35b-a3b".as_ref()).unwrap();
    let program = model.program(Some(Format::Q8), None).unwrap();
    let whole = cuda.footprint(&program, &CAPACITY);
    let [small, large] = [2 * GIB, 6 * GIB].map(|bytes| offloaded(&program, is_experts, bytes));
    let routed = small.ops().iter().map(|op| match op {
        Op::Experts(op) => op.routed.matrices().map(|matrix| matrix.bytes()).iter().sum(),
        _ => 0,
    });
    let routed: u64 = routed.sum();
    for (program, cache) in [(&small, 2 * GIB), (&large, 6 * GIB)] {
        assert!((routed..routed + GIB / 2).contains(&cuda.host_footprint(program, &CAPACITY)));
        let least = whole - routed + cache;
        let footprint = cuda.footprint(program, &CAPACITY);
        assert!((least..least + GIB / 2).contains(&footprint), "{footprint} for {least}");
    }
}

#[test]
fn every_weight_is_reported_once_and_all_that_is_pinned_is_given_back() {
    let mock = Mock::new();
    let cuda = with_host(&mock);
    let program = offloaded(&program("synthetic:tiny-moe"), |_| true, 0);
    drop(load(&mock, &cuda, &program));
    let reported = AtomicU64::new(0);
    let report = |bytes| {
        reported.fetch_add(bytes, Relaxed);
    };
    let mut executor = cuda.load(&program, &CAPACITY, &report).unwrap();
    assert_eq!(reported.into_inner(), program.weight_bytes());
    decode(&mut *executor, 2, 0).unwrap();
    drop(executor);
    assert!(mock.get("registered") > 0);
    assert_eq!(mock.get("cuMemHostUnregister"), mock.get("registered"));
    assert_eq!(mock.get("freed in flight"), 0);
}

#[test]
fn experts_run_without_pinned_memory_and_then_without_graphs() {
    let mock = Mock::new();
    let cuda = with_host(mock.set("pinnable", 0));
    let mut executor =
        load(&mock, &cuda, &offloaded(&program("synthetic:tiny-moe"), is_experts, 0));
    decode(&mut *executor, 2, 0).unwrap();
    assert_eq!(mock.get("cuGraphLaunch"), 0);
    assert!(executor.expert_cache_stats().unwrap().hit_rate().is_some());
}

#[test]
fn the_counts_are_those_of_the_last_collected_step() {
    let mock = Mock::new();
    let cuda = with_host(&mock).with_graphs(false);
    let mut executor =
        load(&mock, &cuda, &offloaded(&program("synthetic:tiny-moe"), is_experts, 0));
    let at_load = executor.expert_cache_stats().unwrap();
    submit(&mut *executor, 2, 0, top(1)).unwrap();
    assert_eq!(executor.expert_cache_stats(), Some(at_load));
    assert!(!executor.is_asynchronous());
    executor.collect().unwrap();
    assert_ne!(executor.expert_cache_stats().unwrap(), at_load);
}

#[test]
fn the_staging_buffer_is_pinned_before_any_weights() {
    let mock = Mock::new();
    let cuda = with_host(&mock);
    let program = offloaded(&program("synthetic:tiny-moe"), |_| true, 0);
    drop(load(&mock, &cuda, &program));
    let _executor = load(mock.set("registered", 0).set("last pinned", 0), &cuda, &program);
    assert!(mock.get("registered") > 0 && mock.get("last pinned") > 0);
    assert_eq!(mock.get("registered before the last pin"), 0);
}

#[test]
fn a_graph_that_never_reaches_its_experts_is_an_error_and_not_a_hang() {
    // The mock runs no kernel, so nothing is ever posted.
    let mock = Mock::new();
    let cuda = with_host(&mock);
    let mut executor =
        load(&mock, &cuda, &offloaded(&program("synthetic:tiny-moe"), is_experts, 0));
    refuses(decode(&mut *executor, 1, 0), &["stopped before it routed"]);
    assert_eq!(mock.get("cuGraphLaunch"), 1);
    mock.set("fail cuStreamQuery", 700);
    refuses(decode(&mut *executor, 1, 0), &["illegal memory access"]);
}

#[test]
fn the_rates_decide_whether_a_decoding_step_uploads_a_linear() {
    let uploads = |link, processor| {
        let mock = Mock::new();
        let cuda = with_host(&mock).with_offload_rates(OffloadRates { link, processor });
        let program = offloaded(&program("synthetic:tiny"), |op| matches!(op, Op::Linear(_)), 0);
        let mut executor = load(&mock, &cuda, &program);
        mock.set("cuMemcpyHtoDAsync_v2", 0);
        decode(&mut *executor, 1, 0).unwrap();
        (mock.get("cuMemcpyHtoDAsync_v2"), program.offload().ops.len() as u64)
    };
    assert_eq!(uploads(1.0, 1e4).0, 0);
    let (streamed, all) = uploads(100.0, 1.0);
    assert_eq!(streamed, all);
}

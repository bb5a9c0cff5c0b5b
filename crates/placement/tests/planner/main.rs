//! The planner, with the cuda back end's own footprints on cards that are only imagined.

mod cards;
mod overflow;
mod properties;
mod tables;
mod windows;

use std::path::Path;
use std::sync::{Arc, LazyLock};

use ninfer_cpu::{Cpu, Isa};
use ninfer_cuda::VirtualCard;
use ninfer_engine::{ContextLength, EngineConfig, PoolConfig};
use ninfer_models::{Model, ProgramOptions};
use ninfer_placement::{Device, Error, Machine, Placement, Request};
use ninfer_program::Program;
use ninfer_weights::Format;

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
const DENSE: &str = "qwen3.6-27b";
const EXPERTS: &str = "qwen3.6-35b-a3b";

fn program_with(name: &str, options: ProgramOptions) -> Program {
    let model = Model::open(Path::new(&format!("synthetic:{name}"))).unwrap();
    model.program_with(&ProgramOptions { quantize: Some(Format::Q4), ..options }).unwrap()
}

fn program(name: &str) -> Program {
    // Making up a large model's vectors takes a while, so all tests share these.
    static LARGE: LazyLock<[Program; 2]> =
        LazyLock::new(|| [DENSE, EXPERTS].map(|name| program_with(name, Default::default())));
    match name {
        DENSE => LARGE[0].clone(),
        EXPERTS => LARGE[1].clone(),
        _ => program_with(name, Default::default()),
    }
}

/// A card under `--gpu-memory`.
fn card(number: usize, bytes: u64) -> Device {
    let host = Arc::new(Cpu::new(Some(8), Some(Isa::Portable)).unwrap());
    let card = VirtualCard::new("89", bytes).unwrap().with_host(host);
    Device { number, is_capped: true, ..Device::new(Arc::new(card)).unwrap() }
}

fn machine(gibibytes: &[u64], host_bytes: u64) -> Machine {
    let cards = gibibytes.iter().enumerate().map(|(number, size)| card(number, size * GIB));
    Machine::new(cards.collect(), host_bytes)
}

/// One sequence, with no flags.
fn alone() -> EngineConfig {
    EngineConfig::new(ContextLength::Largest { least: 64, most: 262_144 })
}

fn server() -> EngineConfig {
    let context = ContextLength::Largest { least: 2048, most: 262_144 };
    EngineConfig { pool: Some(PoolConfig::default()), ..EngineConfig::new(context) }
}

fn place(program: &Program, config: EngineConfig, machine: &Machine) -> Result<Placement, Error> {
    Request { program, config, swap_bytes: 0 }.place(machine)
}

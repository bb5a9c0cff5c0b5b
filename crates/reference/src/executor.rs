//! Runs a program's ops in order.

use std::collections::HashMap;
use std::hash::Hash;

use ninfer_program::{
    Capacity, Direction, Error, Executor, InFlight, LogitsOutput, Op, PAGE_TOKENS, Pass, Program,
    Span, StepRules, Stored, SwapBytes, SwapSpace, Transfer,
};

use crate::attention::{Cache, attention};
use crate::delta_net::{States, delta_net};
use crate::experts::experts;
use crate::linear::{Weights, embed, linear};
use crate::math::Table;
use crate::page_bytes;
use crate::rows::{feed, gather, norm};
use crate::select::select;

pub(crate) struct Interpreter {
    program: Program,
    capacity: Capacity,
    rules: StepRules,
    weights: Weights,
    buffers: Vec<Table>,
    in_flight: InFlight<Vec<LogitsOutput>>,
    /// By the op's position in the program, like `states`.
    caches: HashMap<usize, Cache>,
    states: HashMap<usize, States>,
    /// Host places are further pages and slots, numbered after the device's.
    reserved: SwapSpace,
}

impl Interpreter {
    pub(crate) fn new(
        program: &Program,
        capacity: &Capacity,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Self {
        Self {
            program: program.clone(),
            capacity: *capacity,
            rules: StepRules::new(program, capacity),
            weights: Weights::load(program, progress),
            buffers: vec![Table::new(); program.buffers().len()],
            caches: HashMap::new(),
            states: HashMap::new(),
            reserved: SwapSpace::default(),
            in_flight: InFlight::default(),
        }
    }

    fn copy(&mut self, stored: Stored, from: u32, to: u32) {
        match stored {
            Stored::Slot => {
                self.states.values_mut().for_each(|states| copy_entry(states, from, to))
            }
            Stored::Page => {
                for cache in self.caches.values_mut() {
                    (0..PAGE_TOKENS).for_each(|at| copy_entry(cache, (from, at), (to, at)));
                }
            }
        }
    }
}

impl Interpreter {
    fn compute(&mut self, pass: Pass, spans: &[Span<'_>]) -> Result<Vec<LogitsOutput>, Error> {
        self.rules.check(pass, spans)?;
        let Self { program, weights, buffers, .. } = self;
        let mut selections = Vec::new();
        for index in program.pass(pass) {
            let (output, rows) = match &program.ops()[index] {
                Op::Embed(op) => (op.output, embed(op, weights, spans)),
                Op::LoadEmbeds(op) => (op.output, feed(op, program, spans, buffers)),
                Op::Norm(op) => (op.output.buffer, norm(op, program, buffers)),
                Op::Linear(op) => (op.output, linear(op, weights, buffers)),
                Op::Attention(op) => {
                    let cache = self.caches.entry(program.cache_owner(index)).or_default();
                    (op.output, attention(op, self.capacity.kv, cache, spans, buffers))
                }
                Op::DeltaNet(op) => {
                    let states = self.states.entry(index).or_default();
                    (op.output, delta_net(op, states, spans, buffers))
                }
                Op::Experts(op) => (op.residual, experts(op, weights, buffers)),
                Op::Gather(op) => (op.output, gather(op, program, spans, buffers)),
                Op::Select(op) => {
                    selections = select(op, spans, buffers);
                    continue;
                }
            };
            buffers[output.index()] = rows;
        }
        Ok(selections)
    }
}

impl Executor for Interpreter {
    fn submit(&mut self, pass: Pass, spans: &[Span<'_>]) -> Result<(), Error> {
        self.in_flight.check_idle()?;
        let outputs = self.compute(pass, spans)?;
        self.in_flight.set(outputs);
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<LogitsOutput>, Error> {
        self.in_flight.take()
    }

    fn copy_state(&mut self, from: u32, to: u32) -> Result<(), Error> {
        self.rules.check_slot(from)?;
        self.rules.check_slot(to)?;
        self.copy(Stored::Slot, from, to);
        Ok(())
    }

    fn swap_bytes(&self) -> Option<SwapBytes> {
        let page = page_bytes(&self.program);
        let slot = self.program.slot_bytes() + self.program.journal_bytes(self.capacity.drafts);
        Some(SwapBytes { page, slot })
    }

    fn reserve_swap(&mut self, wanted: SwapSpace) -> Option<SwapSpace> {
        self.reserved = wanted;
        Some(wanted)
    }

    fn swap(&mut self, transfers: &[Transfer]) -> Result<(), Error> {
        self.rules.check_transfers(transfers, self.reserved)?;
        for &Transfer { stored, direction, device, host } in transfers {
            let place = host + self.capacity.pages.max(self.capacity.slots) as u32;
            match direction {
                Direction::Out => self.copy(stored, device, place),
                Direction::In => self.copy(stored, place, device),
            }
        }
        Ok(())
    }
}

fn copy_entry<K: Hash + Eq, V: Clone>(map: &mut HashMap<K, V>, from: K, to: K) {
    match map.get(&from).cloned() {
        Some(value) => map.insert(to, value),
        None => map.remove(&to),
    };
}

//! Runs a program's ops in order.

use std::collections::HashMap;

use ninfer_program::{Capacity, Error, Executor, KvDtype, Op, Program, Selection, Span, StepRules};

use crate::attention::{Cache, attention};
use crate::delta_net::{States, delta_net};
use crate::experts::experts;
use crate::linear::{Weights, embed, linear};
use crate::math::Table;
use crate::select::{gather, select};

pub(crate) struct Interpreter {
    program: Program,
    rules: StepRules,
    kv: KvDtype,
    weights: Weights,
    /// By the op's position in the program, like `states`.
    caches: HashMap<usize, Cache>,
    states: HashMap<usize, States>,
}

impl Interpreter {
    pub(crate) fn new(
        program: &Program,
        capacity: &Capacity,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Self {
        Self {
            program: program.clone(),
            rules: StepRules::new(program, capacity),
            kv: capacity.kv,
            weights: Weights::load(program, progress),
            caches: HashMap::new(),
            states: HashMap::new(),
        }
    }
}

impl Executor for Interpreter {
    fn run(&mut self, spans: &[Span<'_>]) -> Result<Vec<Selection>, Error> {
        self.rules.check(spans)?;
        let mut buffers = vec![Table::new(); self.program.buffers().len()];
        let mut selections = Vec::new();
        for (index, op) in self.program.ops().iter().enumerate() {
            let (output, rows) = match op {
                Op::Embed(op) => (op.output, embed(op, &self.weights, spans)),
                Op::Linear(op) => (op.output, linear(op, &self.weights, &buffers)),
                Op::Attention(op) => {
                    let cache = self.caches.entry(index).or_default();
                    (op.output, attention(op, self.kv, cache, spans, &buffers))
                }
                Op::DeltaNet(op) => {
                    let states = self.states.entry(index).or_default();
                    (op.output, delta_net(op, states, spans, &buffers))
                }
                Op::Experts(op) => (op.residual, experts(op, &self.weights, &buffers)),
                Op::Gather(op) => (op.output, gather(op, spans, &buffers)),
                Op::Select(op) => {
                    selections = select(op, spans, &buffers);
                    continue;
                }
            };
            buffers[output.index()] = rows;
        }
        Ok(selections)
    }

    fn copy_state(&mut self, from: u32, to: u32) -> Result<(), Error> {
        self.rules.check_slot(from)?;
        self.rules.check_slot(to)?;
        for states in self.states.values_mut() {
            match states.get(&from).cloned() {
                Some(state) => states.insert(to, state),
                None => states.remove(&to),
            };
        }
        Ok(())
    }
}

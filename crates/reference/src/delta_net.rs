//! The gated delta net, one token at a time.

use std::collections::HashMap;

use ninfer_program::{DeltaNet, Span};

use crate::math::{Table, add_scaled, columns, dot, normalise, sigmoid, silu, softplus};

/// One op's states, by slot.
pub(crate) type States = HashMap<u32, State>;

#[derive(Clone)]
pub(crate) struct State {
    /// The convolution's last `taps - 1` inputs, oldest first.
    history: Table,
    /// Per value head, `value_dim` rows of `key_dim`.
    heads: Vec<Table>,
    journal: Vec<Input>,
}

/// What the state takes from one token.
#[derive(Clone)]
struct Input {
    qkv: Vec<f32>,
    a: Vec<f32>,
    b: Vec<f32>,
}

impl State {
    fn zero(op: &DeltaNet) -> Self {
        Self {
            history: vec![vec![0.0; op.channels()]; op.taps() - 1],
            heads: vec![vec![vec![0.0; op.key_dim]; op.value_dim]; op.value_heads],
            journal: Vec::new(),
        }
    }

    fn convolve(&mut self, op: &DeltaNet, input: &[f32]) -> Vec<f32> {
        self.history.push(input.to_vec());
        let output = (0..op.channels()).map(|channel| {
            let taps = op.convolution.chunks_exact(op.channels()).zip(&self.history);
            silu(taps.map(|(tap, input)| tap[channel] * input[channel]).sum())
        });
        let output = output.collect();
        self.history.remove(0);
        output
    }
}

pub(crate) fn delta_net(
    op: &DeltaNet,
    states: &mut States,
    spans: &[Span<'_>],
    buffers: &[Table],
) -> Table {
    let mut outputs = Table::new();
    for span in spans {
        if span.start == 0 {
            states.remove(&span.slot);
        }
        let state = states.entry(span.slot).or_insert_with(|| State::zero(op));
        for input in std::mem::take(&mut state.journal).iter().take(span.accepted) {
            advance(op, state, input);
        }
        let mut settled = None;
        for index in 0..span.tokens.len() {
            if index == span.tokens.len() - span.drafts {
                settled = Some(state.clone());
            }
            let part = |part, width| columns(buffers, part, outputs.len(), width);
            let input = Input {
                qkv: part(op.qkv, op.channels()).to_vec(),
                a: part(op.a, op.value_heads).to_vec(),
                b: part(op.b, op.value_heads).to_vec(),
            };
            let z = part(op.z, op.value_heads * op.value_dim);
            let output = advance(op, state, &input);
            outputs.push(output.iter().zip(z).map(|(output, &z)| output * silu(z)).collect());
            if let Some(settled) = &mut settled {
                settled.journal.push(input);
            }
        }
        if let Some(settled) = settled {
            *state = settled;
        }
    }
    outputs
}

/// Takes one token into the state, and returns its output before the gate.
fn advance(op: &DeltaNet, state: &mut State, Input { qkv, a, b }: &Input) -> Vec<f32> {
    let DeltaNet { key_dim, value_dim, .. } = *op;
    let qkv = state.convolve(op, qkv);
    let (queries, rest) = qkv.split_at(op.key_heads * key_dim);
    let (keys, values) = rest.split_at(op.key_heads * key_dim);

    let mut output = Vec::new();
    for (head, memory) in state.heads.iter_mut().enumerate() {
        let query = unit_length(&queries[op.key_head(head) * key_dim..][..key_dim]);
        let key = unit_length(&keys[op.key_head(head) * key_dim..][..key_dim]);
        let kept = (op.decay[head] * softplus(a[head] + op.dt_bias[head])).exp();
        let mut recalled = Vec::new();
        for (memory, value) in memory.iter_mut().zip(&values[head * value_dim..]) {
            memory.iter_mut().for_each(|entry| *entry *= kept);
            let correction = sigmoid(b[head]) * (value - dot(memory, &key));
            add_scaled(memory, correction, &key);
            recalled.push(dot(memory, &query) / (key_dim as f32).sqrt());
        }
        output.extend(normalise(&recalled, Some(&op.norm)));
    }
    output
}

fn unit_length(x: &[f32]) -> Vec<f32> {
    let length = (dot(x, x) + DeltaNet::LENGTH_EPSILON).sqrt();
    x.iter().map(|x| x / length).collect()
}

//! The gated delta net, one token at a time.

use std::collections::HashMap;

use ninfer_program::{DeltaNet, Span};

use crate::math::{RowList, add_scaled, columns, dot, normalise, sigmoid, silu, softplus};

/// One op's states, by slot.
pub(crate) type SlotStates = HashMap<u32, DeltaNetState>;

#[derive(Clone)]
pub(crate) struct DeltaNetState {
    /// The convolution's last `taps - 1` inputs, oldest first.
    history: RowList,
    /// Per value head, `value_dim` rows of `key_dim`.
    heads: Vec<RowList>,
    journal: Vec<TokenInput>,
}

/// What the state takes from one token.
#[derive(Clone)]
struct TokenInput {
    qkv: Vec<f32>,
    a: Vec<f32>,
    b: Vec<f32>,
}

impl DeltaNetState {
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
    states: &mut SlotStates,
    spans: &[Span<'_>],
    buffers: &[RowList],
) -> RowList {
    let mut outputs = RowList::new();
    for span in spans {
        if span.start == 0 {
            states.remove(&span.slot);
        }
        let state = states.entry(span.slot).or_insert_with(|| DeltaNetState::zero(op));
        for input in std::mem::take(&mut state.journal).iter().take(span.accepted) {
            advance(op, state, input);
        }
        // Drafts get outputs, but the slot keeps the state from before them, and their inputs.
        let mut settled = None;
        for index in 0..span.tokens.len() {
            if index == span.tokens.len() - span.drafts {
                settled = Some(state.clone());
            }
            let part = |part, width| columns(buffers, part, outputs.len(), width);
            let input = TokenInput {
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
fn advance(
    op: &DeltaNet,
    state: &mut DeltaNetState,
    TokenInput { qkv, a, b }: &TokenInput,
) -> Vec<f32> {
    let DeltaNet { key_dim, value_dim, .. } = *op;
    let qkv = state.convolve(op, qkv);
    let (queries, rest) = qkv.split_at(op.key_heads * key_dim);
    let (keys, values) = rest.split_at(op.key_heads * key_dim);

    let mut output = Vec::new();
    for (head, matrix) in state.heads.iter_mut().enumerate() {
        let query = unit_length(&queries[op.key_head(head) * key_dim..][..key_dim]);
        let key = unit_length(&keys[op.key_head(head) * key_dim..][..key_dim]);
        let decay = (op.decay[head] * softplus(a[head] + op.dt_bias[head])).exp();
        let mut head_output = Vec::new();
        for (row, value) in matrix.iter_mut().zip(&values[head * value_dim..]) {
            for entry in row.iter_mut() {
                *entry *= decay;
            }
            let correction = sigmoid(b[head]) * (value - dot(row, &key));
            add_scaled(row, correction, &key);
            head_output.push(dot(row, &query) / (key_dim as f32).sqrt());
        }
        output.extend(normalise(&head_output, Some(&op.norm)));
    }
    output
}

fn unit_length(x: &[f32]) -> Vec<f32> {
    let length = (dot(x, x) + DeltaNet::LENGTH_EPSILON).sqrt();
    x.iter().map(|x| x / length).collect()
}

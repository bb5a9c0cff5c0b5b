//! A checked program, and the byte counts that follow from it without reading a weight.

use std::collections::HashSet;

use ninfer_weights::Matrix;

use crate::{Buffer, BufferShape, Capacity, KvDtype, Op, PAGE_TOKENS};

/// A model as data. Only [`Builder`](crate::Builder) makes one, so its shapes always agree.
#[derive(Clone, Debug)]
pub struct Program {
    pub(crate) buffers: Vec<BufferShape>,
    pub(crate) ops: Vec<Op>,
    pub(crate) vocab: usize,
}

impl Program {
    /// The ops in order. The last is the only [`Select`](crate::Select).
    pub fn ops(&self) -> &[Op] {
        &self.ops
    }

    /// Every activation buffer.
    pub fn buffers(&self) -> &[BufferShape] {
        &self.buffers
    }

    /// The shape of one buffer.
    pub fn shape(&self, buffer: Buffer) -> BufferShape {
        self.buffers[buffer.index()]
    }

    /// The number of tokens that can be selected.
    pub fn vocab(&self) -> usize {
        self.vocab
    }

    /// The number of token ids that can be fed in.
    pub fn embedded_tokens(&self) -> usize {
        let tables = self.ops.iter().filter_map(|op| match op {
            Op::Embed(embed) => Some(embed.table.rows()),
            _ => None,
        });
        tables.min().unwrap_or(0)
    }

    /// Every matrix once, in order of first use.
    pub fn matrices(&self) -> Vec<&Matrix> {
        let mut seen = HashSet::new();
        self.ops.iter().flat_map(Op::matrices).filter(|matrix| seen.insert(matrix.id())).collect()
    }

    /// The packed size of all matrices.
    pub fn weight_bytes(&self) -> u64 {
        self.matrices().into_iter().map(Matrix::bytes).sum()
    }

    /// The packed size of one position in all KV caches.
    pub fn kv_token_bytes(&self, kv: KvDtype) -> u64 {
        self.sum(|op| match op {
            Op::Attention(attention) => attention.token_bytes(kv) as u64,
            _ => 0,
        })
    }

    /// The size of one state slot; zero unless the model is recurrent.
    pub fn slot_bytes(&self) -> u64 {
        self.sum(|op| match op {
            Op::DeltaNet(delta_net) => delta_net.slot_bytes() as u64,
            _ => 0,
        })
    }

    /// The packed size of all KV pages and state slots.
    pub fn cache_bytes(&self, capacity: &Capacity) -> u64 {
        let page = self.kv_token_bytes(capacity.kv) * PAGE_TOKENS as u64;
        let slots = self.slot_bytes().saturating_mul(capacity.slots as u64);
        page.saturating_mul(capacity.pages as u64).saturating_add(slots)
    }

    /// The size of all buffers in single precision.
    pub fn buffer_bytes(&self, capacity: &Capacity) -> u64 {
        let values = |shape: &BufferShape| capacity.rows(shape.rows) as u64 * shape.width as u64;
        4 * self.buffers.iter().map(values).sum::<u64>()
    }

    /// The weights that one decode step over `sequences` must read. Experts count as often as
    /// uniform routing is expected to reach them, and the few embedding rows are left out.
    pub fn decode_weight_bytes(&self, sequences: usize) -> u64 {
        self.sum(|op| {
            let all: u64 = op.matrices().into_iter().map(Matrix::bytes).sum();
            match op {
                Op::Embed(_) => 0,
                Op::Experts(experts) => {
                    let routed: u64 = experts.routed.matrices().map(Matrix::bytes).iter().sum();
                    let passed_over = 1.0 - experts.chosen as f64 / experts.count() as f64;
                    all - (routed as f64 * passed_over.powf(sequences as f64)).round() as u64
                }
                _ => all,
            }
        })
    }

    fn sum(&self, bytes: impl Fn(&Op) -> u64) -> u64 {
        self.ops.iter().map(bytes).sum()
    }
}

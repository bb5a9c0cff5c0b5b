//! From a tower's shape and weights to ops.

use ninfer_program::{
    Attention, AttentionMask, Axes, Buffer, Builder, Epilogue, Error, GatherRows, Linear, Norm, Op,
    Program, RmsNorm, Rope, Rows, Vector,
};
use ninfer_weights::Matrix;

use super::{Kind, Piece, Shape, Weight, Weights};

const ROPE_BASE: f64 = 1e4;

/// A given row is a patch's values, and then its row of the position table.
pub(super) fn lower(shape: &Shape, weights: &Weights) -> Result<Program, Error> {
    let mut builder = Builder::default();
    let patches = builder.load_embeds(0, shape.patch_values());
    let residual = builder.load_embeds(shape.patch_values(), shape.width);
    let mut lowering = Lowering { shape, weights, builder, residual };
    lowering.linear(patches, &[Piece::Patch.of(None)], Epilogue::Add, residual);
    for layer in (0..shape.layers).map(Some) {
        lowering.attention(layer);
        let normed = lowering.norm(Piece::FeedForwardNorm.of(layer));
        let inner =
            lowering.project(normed, Rows::Tokens, &[Piece::Up.of(layer)], shape.activation);
        lowering.linear(inner, &[Piece::Down.of(layer)], Epilogue::Add, residual);
    }
    let normed = lowering.norm(Piece::FinalNorm.of(None));
    let mut joined =
        lowering.builder.gather_rows(normed, GatherRows::Logits { group: shape.group() });
    if shape.kind == Kind::Qwen {
        joined = lowering.project(joined, Rows::Logits, &[Piece::Merge.of(None)], Epilogue::Gelu);
    }
    let output = lowering.project(joined, Rows::Logits, &[Piece::Output.of(None)], Epilogue::Store);
    lowering.builder.finish(output, shape.output)
}

/// Rows and columns each turn a quarter of a Qwen head's values against another quarter.
fn rope(shape: &Shape) -> Rope {
    let pairs = if shape.kind == Kind::Qwen { shape.head_dim() / 4 } else { 0 };
    let frequencies = (0..pairs).map(|pair| ROPE_BASE.powf(-(pair as f64) / pairs as f64) as f32);
    let frequencies = frequencies.clone().chain(frequencies).collect();
    Rope { frequencies, axes: Axes::Halves, amplitude: 1.0 }
}

struct Lowering<'a> {
    shape: &'a Shape,
    weights: &'a Weights,
    builder: Builder,
    residual: Buffer,
}

impl Lowering<'_> {
    fn attention(&mut self, layer: Option<usize>) {
        let Shape { width, heads, .. } = *self.shape;
        let normed = self.norm(Piece::AttentionNorm.of(layer));
        let weights = Piece::ATTENTION_INPUTS.map(|piece| piece.of(layer));
        let inputs = self.project(normed, Rows::Tokens, &weights, Epilogue::Store);
        let output = self.builder.buffer(Rows::Tokens, width);
        self.builder.push(Op::Attention(Attention {
            query: inputs.columns(0),
            key: inputs.columns(width),
            value: inputs.columns(2 * width),
            gate: None,
            heads,
            kv_heads: heads,
            head_dim: self.shape.head_dim(),
            query_norm: None,
            key_norm: None,
            rope: rope(self.shape),
            mask: AttentionMask::Bidirectional,
            output,
        }));
        self.linear(output, &[Piece::AttentionOutput.of(layer)], Epilogue::Add, self.residual);
    }

    /// The layer norm of the residual.
    fn norm(&mut self, weight: Weight) -> Buffer {
        let output = self.builder.buffer(Rows::Tokens, self.shape.width);
        let factors = self.weights[&weight].to_values().into();
        self.builder.push(Op::Norm(Norm {
            input: self.residual,
            centred: true,
            norm: RmsNorm { weight: factors, epsilon: self.shape.epsilon },
            bias: self.bias(&[weight]),
            output: output.columns(0),
        }));
        output
    }

    fn project(
        &mut self,
        input: Buffer,
        rows: Rows,
        weights: &[Weight],
        finish: Epilogue,
    ) -> Buffer {
        let width = weights.iter().map(|weight| self.weights[weight].rows()).sum();
        let output = self.builder.buffer(rows, width);
        self.linear(input, weights, finish, output);
        output
    }

    fn linear(&mut self, input: Buffer, weights: &[Weight], finish: Epilogue, output: Buffer) {
        let matrices = weights.iter().map(|weight| self.weights[weight].clone()).collect();
        let bias = self.bias(weights);
        self.builder.push(Op::Linear(Linear {
            input,
            norm: None,
            matrices,
            bias,
            epilogue: finish,
            output,
        }));
    }

    fn bias(&self, weights: &[Weight]) -> Option<Vector> {
        let biases = weights.iter().filter_map(|weight| self.weights.get(&weight.with_bias()));
        let bias: Vector = biases.flat_map(Matrix::to_values).collect();
        (!bias.is_empty()).then_some(bias)
    }
}

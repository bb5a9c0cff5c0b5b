//! From a config and its weights to ops.

use ninfer_program::{
    Attention, Buffer, Builder, Columns, DeltaNet, Error, Experts, Finish, Linear, Mlp, Op,
    Program, RmsNorm, Rope, Rows, SharedExpert, Vector,
};
use ninfer_weights::Matrix;

use crate::config::{Config, DeltaNetShape, ExpertsShape, FeedForward};
use crate::parameter::{Parameter, Part, Weights};

/// The program that selects among the first `tokens` rows of the head.
pub(crate) fn lower(
    config: &Config,
    weights: &Weights,
    tokens: usize,
    context: Option<usize>,
) -> Result<Program, Error> {
    let mut builder = Builder::default();
    let residual = builder.embed(weights[&Part::Embedding.into()].clone());
    let rope = config.rotation.rope(context);
    let mut lowering = Lowering { config, weights, builder, residual, rope };
    for (index, layer) in config.layers.iter().enumerate() {
        match &layer.delta_net {
            Some(shape) => lowering.delta_net(index, shape),
            None => lowering.attention(index),
        }
        match layer.feed_forward {
            FeedForward::Dense { width, .. } => lowering.dense(index, width),
            FeedForward::Experts(shape) => lowering.experts(index, &shape),
        }
    }
    let norm = lowering.norm(Part::FinalNorm.into());
    let head = lowering.matrix(if config.tied { Part::Embedding } else { Part::Head }.into());
    let mut builder = lowering.builder;
    let picked = builder.gather(residual);
    let logits = builder.project(picked, Some(norm), vec![head], Finish::Store);
    builder.finish(logits, tokens)
}

struct Lowering<'a> {
    config: &'a Config,
    weights: &'a Weights,
    builder: Builder,
    residual: Buffer,
    rope: Rope,
}

impl Lowering<'_> {
    fn attention(&mut self, layer: usize) {
        let shape = self.config.attention;
        let parts = [Part::Query, Part::Key, Part::AttentionGate, Part::Value];
        let [query, key, gate, value] = self.mixer_inputs(layer, parts);
        let head_norm = |part: Part| shape.head_norms.then(|| self.norm(part.of(layer)));
        let (query_norm, key_norm) = (head_norm(Part::QueryNorm), head_norm(Part::KeyNorm));
        let output = self.builder.buffer(Rows::Tokens, shape.query_width());
        self.builder.push(Op::Attention(Attention {
            query,
            key,
            value,
            gate: shape.gated.then_some(gate),
            heads: shape.heads,
            kv_heads: shape.kv_heads,
            head_dim: shape.head_dim,
            query_norm,
            key_norm,
            rope: self.rope.clone(),
            output,
        }));
        self.add_to_residual(output, Part::AttentionOutput.of(layer));
    }

    fn delta_net(&mut self, layer: usize, shape: &DeltaNetShape) {
        use Part::*;
        let parts = [DeltaQuery, DeltaKey, DeltaValue, DeltaZ, DeltaA, DeltaB];
        let [qkv, _, _, z, a, b] = self.mixer_inputs(layer, parts);
        let output = self.builder.buffer(Rows::Tokens, shape.value_width());
        self.builder.push(Op::DeltaNet(DeltaNet {
            qkv,
            z,
            a,
            b,
            key_heads: shape.key_heads,
            value_heads: shape.value_heads,
            key_dim: shape.key_dim,
            value_dim: shape.value_dim,
            head_order: shape.head_order,
            convolution: self.values(Convolution.of(layer)).into(),
            decay: self.values(ALog.of(layer)).into_iter().map(|a_log| -a_log.exp()).collect(),
            dt_bias: self.values(DtBias.of(layer)).into(),
            norm: self.norm(DeltaNorm.of(layer)),
            output,
        }));
        self.add_to_residual(output, DeltaOutput.of(layer));
    }

    fn dense(&mut self, layer: usize, width: usize) {
        let output = self.builder.buffer(Rows::Tokens, width);
        let norm = self.norm(Part::FeedForwardNorm.of(layer));
        let halves = [Part::Gate.of(layer), Part::Up.of(layer)];
        self.linear(self.residual, Some(norm), &halves, Finish::SwiGlu, output);
        self.add_to_residual(output, Part::Down.of(layer));
    }

    fn experts(&mut self, layer: usize, shape: &ExpertsShape) {
        let matrix = |part: Part| self.matrix(part.of(layer));
        let mlp = |gate, up, down| Mlp { gate: matrix(gate), up: matrix(up), down: matrix(down) };
        let experts = Experts {
            residual: self.residual,
            norm: self.norm(Part::FeedForwardNorm.of(layer)),
            router: matrix(Part::Router),
            chosen: shape.chosen,
            routed: mlp(Part::ExpertGate, Part::ExpertUp, Part::ExpertDown),
            shared: shape.shared_width.map(|_| SharedExpert {
                score: matrix(Part::SharedScore),
                mlp: mlp(Part::SharedGate, Part::SharedUp, Part::SharedDown),
            }),
        };
        self.builder.push(Op::Experts(experts));
    }

    /// Projects the normalised residual by those of `parts` that the layer has, side by side, and
    /// returns where each begins.
    fn mixer_inputs<const N: usize>(&mut self, layer: usize, parts: [Part; N]) -> [Columns; N] {
        let (mut present, mut width) = (Vec::new(), 0);
        let starts = parts.map(|part| {
            let start = width;
            if let Some(matrix) = self.weights.get(&part.of(layer)) {
                present.push(part.of(layer));
                width += matrix.rows();
            }
            start
        });
        let output = self.builder.buffer(Rows::Tokens, width);
        let norm = self.norm(Part::InputNorm.of(layer));
        self.linear(self.residual, Some(norm), &present, Finish::Store, output);
        starts.map(|start| output.columns(start))
    }

    fn add_to_residual(&mut self, input: Buffer, parameter: Parameter) {
        self.linear(input, None, &[parameter], Finish::Add, self.residual);
    }

    fn linear(
        &mut self,
        input: Buffer,
        norm: Option<RmsNorm>,
        parameters: &[Parameter],
        finish: Finish,
        output: Buffer,
    ) {
        let matrices = parameters.iter().map(|&parameter| self.matrix(parameter)).collect();
        let biases = parameters.iter().filter_map(|one| self.weights.get(&one.with_bias()));
        let bias: Vector = biases.flat_map(Matrix::to_values).collect();
        let bias = (!bias.is_empty()).then_some(bias);
        self.builder.push(Op::Linear(Linear { input, norm, matrices, bias, finish, output }));
    }

    fn norm(&self, parameter: Parameter) -> RmsNorm {
        let offset = if parameter.part.is_offset_norm() { self.config.norm_offset } else { 0.0 };
        let weight = self.values(parameter).into_iter().map(|weight| weight + offset).collect();
        RmsNorm { weight, epsilon: self.config.epsilon }
    }

    fn matrix(&self, parameter: Parameter) -> Matrix {
        self.weights[&parameter].clone()
    }

    fn values(&self, parameter: Parameter) -> Vec<f32> {
        self.weights[&parameter].to_values()
    }
}

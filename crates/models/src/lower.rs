//! From a config and its weights to ops.

use ninfer_program::{
    Attention, AttentionMask, Buffer, Builder, Columns, DeltaNet, Epilogue, Error, Experts,
    GatherRows, Linear, LoadEmbeds, Mlp, Norm, Op, Program, RmsNorm, Rope, Rows, SharedExpert,
    Vector,
};
use ninfer_weights::Matrix;

use crate::ProgramOptions;
use crate::config::{Config, DeltaNetShape, ExpertsShape, FeedForward, Layer};
use crate::draft::Proposal;
use crate::parameter::{Parameter, Part, Weights};

/// The program that selects among the first `tokens` rows of the head. Its draft pass, if it has
/// one, scores with `proposal` or else with that same head.
pub(crate) fn lower(
    config: &Config,
    weights: &Weights,
    proposal: Option<Proposal>,
    tokens: usize,
    options: &ProgramOptions,
) -> Result<Program, Error> {
    let mut builder = Builder::default();
    let residual = embed(&mut builder, weights, options.pictures);
    let rope = config.rotation.rope(options.context);
    let mut lowering = Lowering { config, weights, builder, residual, rope, draft: false };
    for (index, layer) in config.layers.iter().enumerate() {
        lowering.layer(index, layer);
    }
    let hidden = options.draft.map(|_| lowering.builder.buffer(Rows::Tokens, config.hidden));
    if let Some(hidden) = hidden {
        lowering.normalise(residual, Part::FinalNorm, hidden.columns(0));
    }
    // The head keeps a norm of its own, so that drafting changes no logit.
    let norm = lowering.norm(Part::FinalNorm.into());
    let head = lowering.matrix(config.head());
    let picked = lowering.builder.gather(residual);
    let logits = lowering.builder.project(picked, Some(norm), vec![head.clone()], Epilogue::Store);
    let Some(hidden) = hidden else { return lowering.builder.finish(logits, tokens) };

    let (head, ids) = proposal.map_or((head, None), |it| (it.head, Some(it.tokens)));
    let scored = ids.as_ref().map_or(tokens, Vec::len);
    lowering.builder.begin_mtp_pass(logits, tokens, ids);
    lowering.draft_pass(hidden, options.pictures);
    let picked = lowering.builder.gather(hidden);
    let logits = lowering.builder.project(picked, None, vec![head], Epilogue::Store);
    lowering.builder.finish(logits, scored)
}

/// With `pictures`, a tower's rows take the place of their placeholders' embeddings.
fn embed(builder: &mut Builder, weights: &Weights, pictures: bool) -> Buffer {
    let output = builder.embed(weights[&Part::Embedding.into()].clone());
    if pictures {
        builder.push(Op::LoadEmbeds(LoadEmbeds { start: 0, partial: true, output }));
    }
    output
}

struct Lowering<'a> {
    config: &'a Config,
    weights: &'a Weights,
    builder: Builder,
    residual: Buffer,
    rope: Rope,
    /// Whether parameters are the drafting head's.
    draft: bool,
}

impl Lowering<'_> {
    /// Replaces the previous step's rows in `hidden` by the head's, each one token further on.
    fn draft_pass(&mut self, hidden: Buffer, pictures: bool) {
        self.draft = true;
        let width = self.config.hidden;
        let recalled = self.builder.gather_rows(hidden, GatherRows::PreviousHidden);
        let embedded = embed(&mut self.builder, self.weights, pictures);
        let joined = self.builder.buffer(Rows::Tokens, 2 * width);
        self.normalise(embedded, Part::EmbeddingNorm, joined.columns(0));
        self.normalise(recalled, Part::HiddenNorm, joined.columns(width));
        let projection = self.matrix(Part::DraftProjection.into());
        self.residual = self.builder.project(joined, None, vec![projection], Epilogue::Store);
        self.layer(0, &self.config.draft_layer());
        self.normalise(self.residual, Part::FinalNorm, hidden.columns(0));
    }

    fn layer(&mut self, index: usize, layer: &Layer) {
        match &layer.delta_net {
            Some(shape) => self.delta_net(index, shape),
            None => self.attention(index),
        }
        match layer.feed_forward {
            FeedForward::Dense { width, .. } => self.dense(index, width),
            FeedForward::Experts(shape) => self.experts(index, &shape),
        }
    }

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
            mask: AttentionMask::Causal,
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
        self.linear(self.residual, Some(norm), &halves, Epilogue::SwiGlu, output);
        self.add_to_residual(output, Part::Down.of(layer));
    }

    fn experts(&mut self, layer: usize, shape: &ExpertsShape) {
        let matrix = |part: Part| self.matrix(part.of(layer));
        let mlp = |gate, up, down| Mlp { gate: matrix(gate), up: matrix(up), down: matrix(down) };
        let experts = Experts {
            residual: self.residual,
            norm: self.norm(Part::FeedForwardNorm.of(layer)),
            router: matrix(Part::Router),
            top_k: shape.chosen,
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
            if let Some(matrix) = self.find(part.of(layer)) {
                present.push(part.of(layer));
                width += matrix.rows();
            }
            start
        });
        let output = self.builder.buffer(Rows::Tokens, width);
        let norm = self.norm(Part::InputNorm.of(layer));
        self.linear(self.residual, Some(norm), &present, Epilogue::Store, output);
        starts.map(|start| output.columns(start))
    }

    fn add_to_residual(&mut self, input: Buffer, parameter: Parameter) {
        self.linear(input, None, &[parameter], Epilogue::Add, self.residual);
    }

    fn linear(
        &mut self,
        input: Buffer,
        norm: Option<RmsNorm>,
        parameters: &[Parameter],
        finish: Epilogue,
        output: Buffer,
    ) {
        let matrices = parameters.iter().map(|&parameter| self.matrix(parameter)).collect();
        let biases = parameters.iter().filter_map(|one| self.find(one.with_bias()));
        let bias: Vector = biases.flat_map(Matrix::to_values).collect();
        let bias = (!bias.is_empty()).then_some(bias);
        self.builder.push(Op::Linear(Linear {
            input,
            norm,
            matrices,
            bias,
            epilogue: finish,
            output,
        }));
    }

    fn normalise(&mut self, input: Buffer, part: Part, output: Columns) {
        let norm = self.norm(part.into());
        self.builder.push(Op::Norm(Norm { input, centred: false, norm, bias: None, output }));
    }

    fn norm(&self, parameter: Parameter) -> RmsNorm {
        let offset = if parameter.part.is_offset_norm() { self.config.norm_offset } else { 0.0 };
        let weight = self.values(parameter).into_iter().map(|weight| weight + offset).collect();
        RmsNorm { weight, epsilon: self.config.epsilon }
    }

    fn find(&self, parameter: Parameter) -> Option<&Matrix> {
        self.weights.get(&Parameter { draft: self.draft, ..parameter })
    }

    fn matrix(&self, parameter: Parameter) -> Matrix {
        self.find(parameter).expect("every slot has been filled").clone()
    }

    fn values(&self, parameter: Parameter) -> Vec<f32> {
        self.matrix(parameter).to_values()
    }
}

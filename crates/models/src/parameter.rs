//! The weights that a config calls for, with the names and shapes of `.ninfer` version 3.

use std::collections::BTreeMap;
use std::fmt;

use ninfer_weights::Matrix;

use crate::config::{Config, DeltaNetShape, ExpertsShape, FeedForward, Layer};

/// What a weight does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Part {
    Embedding,
    Head,
    FinalNorm,
    InputNorm,
    FeedForwardNorm,
    Query,
    Key,
    AttentionGate,
    Value,
    QueryNorm,
    KeyNorm,
    AttentionOutput,
    DeltaQuery,
    DeltaKey,
    DeltaValue,
    DeltaZ,
    DeltaA,
    DeltaB,
    ALog,
    DtBias,
    Convolution,
    DeltaNorm,
    DeltaOutput,
    Gate,
    Up,
    Down,
    Router,
    SharedScore,
    /// The routed experts' matrices are stacked, expert after expert.
    ExpertGate,
    ExpertUp,
    ExpertDown,
    SharedGate,
    SharedUp,
    SharedDown,
    /// The drafting head's own: it joins a normalised embedding and hidden state.
    DraftProjection,
    EmbeddingNorm,
    HiddenNorm,
}

impl Part {
    /// The name under `text/`, under `mtp/` or under a layer.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Embedding => "token_embedding",
            Self::Head => "output_head",
            Self::FinalNorm => "final_norm",
            Self::InputNorm => "input_norm",
            Self::FeedForwardNorm => "post_attention_norm",
            Self::Query => "attention/query",
            Self::Key => "attention/key",
            Self::AttentionGate => "attention/gate",
            Self::Value => "attention/value",
            Self::QueryNorm => "attention/query_norm",
            Self::KeyNorm => "attention/key_norm",
            Self::AttentionOutput => "attention/output",
            Self::DeltaQuery => "gdn/query",
            Self::DeltaKey => "gdn/key",
            Self::DeltaValue => "gdn/value",
            Self::DeltaZ => "gdn/z",
            Self::DeltaA => "gdn/a_projection",
            Self::DeltaB => "gdn/b_projection",
            Self::ALog => "gdn/a_log",
            Self::DtBias => "gdn/dt_bias",
            Self::Convolution => "gdn/convolution",
            Self::DeltaNorm => "gdn/norm",
            Self::DeltaOutput => "gdn/output",
            Self::Gate => "mlp/gate",
            Self::Up => "mlp/up",
            Self::Down => "mlp/down",
            Self::Router => "moe/router",
            Self::SharedScore => "moe/shared_score",
            Self::ExpertGate => "moe/experts/*/gate",
            Self::ExpertUp => "moe/experts/*/up",
            Self::ExpertDown => "moe/experts/*/down",
            Self::SharedGate => "moe/shared/gate",
            Self::SharedUp => "moe/shared/up",
            Self::SharedDown => "moe/shared/down",
            Self::DraftProjection => "input_projection",
            Self::EmbeddingNorm => "embedding_norm",
            Self::HiddenNorm => "hidden_norm",
        }
    }

    /// Whether the family's `norm_offset` applies.
    pub(crate) fn is_offset_norm(self) -> bool {
        use Part::*;
        matches!(
            self,
            FinalNorm
                | InputNorm
                | FeedForwardNorm
                | QueryNorm
                | KeyNorm
                | EmbeddingNorm
                | HiddenNorm
        )
    }

    pub(crate) fn is_routed(self) -> bool {
        matches!(self, Self::ExpertGate | Self::ExpertUp | Self::ExpertDown)
    }

    /// This part of one layer.
    pub(crate) fn of(self, layer: usize) -> Parameter {
        Parameter { layer: Some(layer), ..self.into() }
    }

    /// This part of the drafting head, outside its layer.
    pub(crate) fn of_draft(self) -> Parameter {
        Parameter { draft: true, ..self.into() }
    }
}

/// Names one weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Parameter {
    /// Of the drafting head, in place of the text model.
    pub(crate) draft: bool,
    pub(crate) layer: Option<usize>,
    pub(crate) part: Part,
    /// The part's bias, in place of its matrix.
    pub(crate) bias: bool,
}

/// A model's weights. A vector is held as a column, so that a bias's rows are its matrix's rows.
pub(crate) type Weights = BTreeMap<Parameter, Matrix>;

impl Parameter {
    pub(crate) fn with_bias(self) -> Self {
        Self { bias: true, ..self }
    }

    /// Whether it has one dimension in files.
    pub(crate) fn is_vector(self) -> bool {
        self.bias
            || self.part.is_offset_norm()
            || matches!(self.part, Part::ALog | Part::DtBias | Part::DeltaNorm)
    }

    /// Whether back ends keep it packed, and so whether it can be quantised.
    pub(crate) fn is_packed(self) -> bool {
        !self.is_vector() && self.part != Part::Convolution
    }

    /// Checkpoints that are converted to Llama's form have every attention bias but this one.
    pub(crate) fn is_optional(self) -> bool {
        self.bias && self.part == Part::AttentionOutput
    }

    /// The name of one routed expert's share.
    pub(crate) fn of_expert(self, expert: usize) -> String {
        self.to_string().replace('*', &expert.to_string())
    }
}

impl From<Part> for Parameter {
    fn from(part: Part) -> Self {
        Self { draft: false, layer: None, part, bias: false }
    }
}

impl fmt::Display for Parameter {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let layer = self.layer.map(|layer| format!("layers/{layer}/")).unwrap_or_default();
        let bias = if self.bias { "_bias" } else { "" };
        let component = if self.draft { "mtp" } else { "text" };
        write!(formatter, "{component}/{layer}{}{bias}", self.part.name())
    }
}

/// A parameter with the shape that the config gives it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slot {
    pub(crate) parameter: Parameter,
    pub(crate) rows: usize,
    pub(crate) cols: usize,
}

impl Config {
    /// Every weight of the text model, in the order of use. A tied head is left out.
    pub(crate) fn slots(&self) -> Vec<Slot> {
        let mut list = List::default();
        let hidden = self.hidden;
        list.add(&[Part::Embedding], self.vocab, hidden, false);
        for (index, layer) in self.layers.iter().enumerate() {
            list.layer(self, index, layer);
        }
        list.add(&[Part::FinalNorm], hidden, 1, false);
        if !self.tied {
            list.add(&[Part::Head], self.vocab, hidden, false);
        }
        list.slots
    }

    /// Every weight of a drafting head.
    pub(crate) fn draft_slots(&self) -> Vec<Slot> {
        let mut list = List { draft: true, ..List::default() };
        list.add(&[Part::EmbeddingNorm, Part::HiddenNorm, Part::FinalNorm], self.hidden, 1, false);
        list.add(&[Part::DraftProjection], self.hidden, 2 * self.hidden, false);
        list.layer(self, 0, &self.draft_layer());
        list.slots
    }

    /// A drafting head's one layer: attention, and the text model's kind of feed-forward.
    pub(crate) fn draft_layer(&self) -> Layer {
        Layer { delta_net: None, ..self.layers[self.layers.len() - 1] }
    }

    /// The matrix that scores tokens.
    pub(crate) fn head(&self) -> Parameter {
        if self.tied { Part::Embedding } else { Part::Head }.into()
    }

    /// The layer that `parameter` belongs to.
    pub(crate) fn layer(&self, parameter: Parameter) -> Option<Layer> {
        let index = parameter.layer?;
        Some(if parameter.draft { self.draft_layer() } else { self.layers[index] })
    }

    /// The delta net that `parameter` belongs to.
    pub(crate) fn delta_net(&self, parameter: Parameter) -> DeltaNetShape {
        let shape = self.layer(parameter).and_then(|layer| layer.delta_net);
        shape.expect("only a delta net has this part")
    }

    /// The number of experts that `parameter` stacks; 1 unless it is routed.
    pub(crate) fn stacked(&self, parameter: Parameter) -> usize {
        match self.layer(parameter).map(|layer| layer.feed_forward) {
            Some(FeedForward::Experts(shape)) if parameter.part.is_routed() => shape.count,
            _ => 1,
        }
    }
}

#[derive(Default)]
struct List {
    slots: Vec<Slot>,
    draft: bool,
    layer: Option<usize>,
}

impl List {
    fn add(&mut self, parts: &[Part], rows: usize, cols: usize, biased: bool) {
        for &part in parts {
            let parameter = Parameter { draft: self.draft, layer: self.layer, part, bias: false };
            self.slots.push(Slot { parameter, rows, cols });
            if biased {
                self.slots.push(Slot { parameter: parameter.with_bias(), rows, cols: 1 });
            }
        }
    }

    fn layer(&mut self, config: &Config, index: usize, layer: &Layer) {
        let hidden = config.hidden;
        self.layer = Some(index);
        self.add(&[Part::InputNorm, Part::FeedForwardNorm], hidden, 1, false);
        match &layer.delta_net {
            Some(shape) => self.delta_net(shape, hidden),
            None => self.attention(config),
        }
        match layer.feed_forward {
            FeedForward::Dense { width, biased } => {
                self.add(&[Part::Gate, Part::Up], width, hidden, biased);
                self.add(&[Part::Down], hidden, width, biased);
            }
            FeedForward::Experts(shape) => self.experts(&shape, hidden),
        }
        self.layer = None;
    }

    fn attention(&mut self, Config { attention: shape, hidden, .. }: &Config) {
        self.add(&[Part::Query], shape.query_width(), *hidden, shape.biased);
        self.add(&[Part::Key, Part::Value], shape.kv_width(), *hidden, shape.biased);
        if shape.gated {
            self.add(&[Part::AttentionGate], shape.query_width(), *hidden, shape.biased);
        }
        if shape.head_norms {
            self.add(&[Part::QueryNorm, Part::KeyNorm], shape.head_dim, 1, false);
        }
        self.add(&[Part::AttentionOutput], *hidden, shape.query_width(), shape.biased);
    }

    fn delta_net(&mut self, shape: &DeltaNetShape, hidden: usize) {
        self.add(&[Part::DeltaQuery, Part::DeltaKey], shape.key_width(), hidden, false);
        self.add(&[Part::DeltaValue, Part::DeltaZ], shape.value_width(), hidden, false);
        self.add(&[Part::DeltaA, Part::DeltaB], shape.value_heads, hidden, false);
        self.add(&[Part::ALog, Part::DtBias], shape.value_heads, 1, false);
        self.add(&[Part::Convolution], shape.taps, shape.channels(), false);
        self.add(&[Part::DeltaNorm], shape.value_dim, 1, false);
        self.add(&[Part::DeltaOutput], hidden, shape.value_width(), false);
    }

    fn experts(&mut self, shape: &ExpertsShape, hidden: usize) {
        self.add(&[Part::Router], shape.count, hidden, false);
        self.add(&[Part::ExpertGate, Part::ExpertUp], shape.count * shape.width, hidden, false);
        self.add(&[Part::ExpertDown], shape.count * hidden, shape.width, false);
        if let Some(width) = shape.shared_width {
            self.add(&[Part::SharedScore], 1, hidden, false);
            self.add(&[Part::SharedGate, Part::SharedUp], width, hidden, false);
            self.add(&[Part::SharedDown], hidden, width, false);
        }
    }
}

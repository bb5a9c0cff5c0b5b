//! The weights that a tower's shape calls for, with the names of `.ninfer` version 3.

use std::fmt;

use super::{Kind, Shape};

/// What a weight does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Piece {
    Patch,
    Positions,
    AttentionNorm,
    Query,
    Key,
    Value,
    AttentionOutput,
    FeedForwardNorm,
    Up,
    Down,
    FinalNorm,
    /// The first of Qwen's two projections of a token's patches.
    Merge,
    /// To the text model's width.
    Output,
}

impl Piece {
    pub(crate) const ATTENTION_INPUTS: [Self; 3] = [Self::Query, Self::Key, Self::Value];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Patch => "patch_embedding",
            Self::Positions => "position_embedding",
            Self::AttentionNorm => "norm1",
            Self::Query => "attention/query",
            Self::Key => "attention/key",
            Self::Value => "attention/value",
            Self::AttentionOutput => "attention/output",
            Self::FeedForwardNorm => "norm2",
            Self::Up => "mlp/fc1",
            Self::Down => "mlp/fc2",
            Self::FinalNorm => "merger/norm",
            Self::Merge => "merger/fc1",
            Self::Output => "merger/fc2",
        }
    }

    pub(crate) fn is_norm(self) -> bool {
        matches!(self, Self::AttentionNorm | Self::FeedForwardNorm | Self::FinalNorm)
    }

    pub(crate) fn is_attention_input(self) -> bool {
        Self::ATTENTION_INPUTS.contains(&self)
    }

    pub(crate) fn of(self, layer: Option<usize>) -> Weight {
        Weight { layer, bias: false, piece: self }
    }
}

/// Names one weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Weight {
    pub(crate) layer: Option<usize>,
    /// The piece's bias, in place of its matrix or its factors.
    pub(crate) bias: bool,
    pub(crate) piece: Piece,
}

impl Weight {
    pub(crate) fn with_bias(self) -> Self {
        Self { bias: true, ..self }
    }

    /// Whether back ends keep it packed, and so whether it can be quantised.
    pub(crate) fn is_packed(self) -> bool {
        self.input().is_some()
    }

    /// The container's name for the activation that a projection multiplies.
    pub(crate) fn input(self) -> Option<String> {
        let name = match self.piece {
            _ if self.bias => return None,
            Piece::Patch => "patch_input",
            Piece::Query | Piece::Key | Piece::Value => "attention_input",
            Piece::AttentionOutput => "attention_output",
            Piece::Up => "mlp_input",
            Piece::Down => "mlp_activation",
            Piece::Merge => "merger/input",
            Piece::Output => "merger/activation",
            _ => return None,
        };
        Some(self.beside(name))
    }

    /// `name` in the same layer.
    pub(crate) fn beside(self, name: &str) -> String {
        let layer = self.layer.map(|layer| format!("layers/{layer}/")).unwrap_or_default();
        format!("vision/{layer}{name}")
    }
}

impl fmt::Display for Weight {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let suffix = match self.bias {
            true => "_bias",
            false if self.piece.is_norm() => "_weight",
            false => "",
        };
        write!(formatter, "{}{suffix}", self.beside(self.piece.name()))
    }
}

/// A weight with the shape that the config gives it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slot {
    pub(crate) weight: Weight,
    pub(crate) rows: usize,
    pub(crate) cols: usize,
}

impl Shape {
    pub(crate) fn slots(&self) -> Vec<Slot> {
        use Piece::*;
        let Self { width, inner, .. } = *self;
        let (mut slots, joined) = (Vec::new(), width * self.group());
        let mut add = |layer, pieces: &[Piece], rows, cols| {
            for &piece in pieces {
                let weight = piece.of(layer);
                slots.push(Slot { weight, rows, cols });
                if piece != Positions && (piece, self.kind) != (Output, Kind::Idefics) {
                    slots.push(Slot { weight: weight.with_bias(), rows, cols: 1 });
                }
            }
        };
        add(None, &[Patch], width, self.patch_values());
        add(None, &[Positions], self.side().pow(2), width);
        for layer in (0..self.layers).map(Some) {
            add(layer, &[AttentionNorm, FeedForwardNorm], width, 1);
            add(layer, &[Query, Key, Value, AttentionOutput], width, width);
            add(layer, &[Up], inner, width);
            add(layer, &[Down], width, inner);
        }
        add(None, &[FinalNorm], width, 1);
        if self.kind == Kind::Qwen {
            add(None, &[Merge], joined, joined);
        }
        add(None, &[Output], self.output, joined);
        slots
    }
}

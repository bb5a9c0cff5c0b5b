//! A tower's dimensions, checked, and their spellings in configs.

use ninfer_program::{Epilogue, limits};
use serde_json::{Value, json};

use crate::Error;
use crate::config::{Fields, MAX_HEADS, MAX_LAYERS};
use crate::error::quoted;
use crate::families::Family;

const MAX_WIDTH: usize = 1 << 14;
const MAX_INNER: usize = 1 << 16;
const MAX_PATCH: usize = 64;
const MAX_FRAMES: usize = 4;
const MAX_MERGE: usize = 8;
const MAX_SIDE: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Qwen3.5's: pictures of any size and pairs of frames, with RoPE and a two-layer merger.
    Qwen,
    /// Idefics3's and SmolVLM's: square tiles, and one projection after the pixel shuffle.
    Idefics,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub(crate) kind: Kind,
    pub(crate) layers: usize,
    pub(crate) width: usize,
    /// The width inside a block's feed-forward.
    pub(crate) inner: usize,
    pub(crate) heads: usize,
    /// Pixels along a patch's side.
    pub(crate) patch: usize,
    /// Frames in a patch.
    pub(crate) frames: usize,
    /// Patches along a token's side.
    pub(crate) merge: usize,
    /// Pixels along the side of the square that the position table covers.
    pub(crate) image: usize,
    pub(crate) epsilon: f32,
    /// In the blocks.
    pub(crate) activation: Epilogue,
    /// The text model's width.
    pub(crate) output: usize,
}

impl Shape {
    /// From `vision_config`. Idefics3 keeps its `scale_factor` one level up, in `whole`.
    pub(crate) fn read(
        kind: Kind,
        fields: Fields<'_>,
        whole: Fields<'_>,
        output: usize,
    ) -> Result<Self, Error> {
        let activation = match fields.text("hidden_act")? {
            None | Some("gelu_pytorch_tanh" | "gelu_new") => Epilogue::GeluTanh,
            Some("gelu") => Epilogue::Gelu,
            Some(other) => {
                return Err(
                    fields.unsupported(format!("the activation {} in its tower", quoted(other)))
                );
            }
        };
        let width = fields.count_or("hidden_size", MAX_WIDTH, 1152)?;
        let epsilon = fields.real_or("layer_norm_eps", 1e-20..=1.0, 1e-6)?;
        let shape = match kind {
            Kind::Qwen => {
                let patch = fields.count_or("patch_size", MAX_PATCH, 16)?;
                let key = "num_position_embeddings";
                let positions = fields.count_or(key, MAX_SIDE * MAX_SIDE, 2304)?;
                if positions.isqrt().pow(2) != positions {
                    return Err(fields.wrong(key, "a square"));
                }
                Self {
                    kind,
                    layers: fields.count_or("depth", MAX_LAYERS, 27)?,
                    width,
                    inner: fields.count_or("intermediate_size", MAX_INNER, 4304)?,
                    heads: fields.count_or("num_heads", MAX_HEADS, 16)?,
                    patch,
                    frames: fields.count_or("temporal_patch_size", MAX_FRAMES, 2)?,
                    merge: fields.count_or("spatial_merge_size", MAX_MERGE, 2)?,
                    image: positions.isqrt() * patch,
                    epsilon,
                    activation,
                    output,
                }
            }
            Kind::Idefics => {
                let patch = fields.count_or("patch_size", MAX_PATCH, 32)?;
                Self {
                    kind,
                    layers: fields.count_or("num_hidden_layers", MAX_LAYERS, 12)?,
                    width,
                    inner: fields.count_or("intermediate_size", MAX_INNER, 3072)?,
                    heads: fields.count_or("num_attention_heads", MAX_HEADS, 16)?,
                    patch,
                    frames: 1,
                    merge: whole.count_or("scale_factor", MAX_MERGE, 2)?,
                    image: fields.count_or("image_size", MAX_SIDE * patch, 224)?,
                    epsilon,
                    activation,
                    output,
                }
            }
        };
        shape.check(fields)
    }

    fn check(self, fields: Fields<'_>) -> Result<Self, Error> {
        let Self { width, heads, merge, .. } = self;
        // RoPE deals a head's pairs evenly to rows and columns.
        let step = if self.kind == Kind::Qwen { 4 } else { 1 };
        if !width.is_multiple_of(heads * step) || self.head_dim() > limits::HEAD_DIM {
            return Err(fields.unsupported(format!("a tower {width} wide with {heads} heads")));
        }
        if self.kind == Kind::Idefics && (self.side() == 0 || !self.side().is_multiple_of(merge)) {
            let expected = format!("a multiple of {merge} patches");
            return Err(fields.wrong("image_size", expected));
        }
        Ok(self)
    }

    /// The JSON that [`read`](Self::read) takes back, as both its objects. For Qwen3.5 as published,
    /// it has exactly the members that version 3 lists.
    pub(crate) fn save(&self, family: &Family) -> Value {
        let mut saved = match self.kind {
            Kind::Qwen => json!({
                "model_type": family.model_types[0].replace("_text", "_vision"),
                "depth": self.layers,
                "num_heads": self.heads,
                "temporal_patch_size": self.frames,
                "spatial_merge_size": self.merge,
                "num_position_embeddings": self.side().pow(2),
            }),
            Kind::Idefics => json!({
                "model_type": "idefics3_vision",
                "num_hidden_layers": self.layers,
                "num_attention_heads": self.heads,
                "scale_factor": self.merge,
                "image_size": self.image,
            }),
        };
        saved["hidden_size"] = self.width.into();
        saved["intermediate_size"] = self.inner.into();
        saved["patch_size"] = self.patch.into();
        if self.epsilon != 1e-6 {
            saved["layer_norm_eps"] = self.epsilon.into();
        }
        if self.activation == Epilogue::Gelu {
            saved["hidden_act"] = "gelu".into();
        }
        saved
    }

    pub(crate) fn head_dim(&self) -> usize {
        self.width / self.heads
    }

    /// Entries along the position table's side.
    pub(crate) fn side(&self) -> usize {
        self.image / self.patch
    }

    /// Patches in a token.
    pub(crate) fn group(&self) -> usize {
        self.merge * self.merge
    }

    /// Values in a patch, by channel, frame, row and column.
    pub(crate) fn patch_values(&self) -> usize {
        3 * self.frames * self.patch * self.patch
    }
}

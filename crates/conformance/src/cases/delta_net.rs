//! `DeltaNet`, over head shapes and convolution lengths.

use ninfer_program::{Builder, DeltaNet, Error, HeadOrder, Op, Rows};

use super::{drafts, sequences};
use crate::compare::noise;
use crate::data::{Data, expose};
use crate::script::Script;
use crate::{Case, Trial};

#[derive(Clone, Copy)]
struct Shape {
    /// Key heads and value heads.
    heads: [usize; 2],
    /// Key size and value size.
    dims: [usize; 2],
    taps: usize,
    head_order: HeadOrder,
}

pub(super) fn cases() -> Vec<Case> {
    use HeadOrder::{Grouped, Tiled};
    let shapes = [
        Shape { heads: [2, 6], dims: [128, 128], taps: 4, head_order: Grouped },
        Shape { heads: [2, 4], dims: [128, 128], taps: 4, head_order: Tiled },
        Shape { heads: [3, 6], dims: [21, 35], taps: 3, head_order: Tiled },
        Shape { heads: [2, 2], dims: [64, 32], taps: 1, head_order: Grouped },
        Shape { heads: [1, 1], dims: [256, 200], taps: 8, head_order: Grouped },
    ];
    let case = |shape: Shape, kind: &str, script: fn() -> Script| {
        let Shape { heads: [key_heads, heads], dims: [key_dim, value_dim], .. } = shape;
        let name = format!("delta-net/{key_heads}x{key_dim}-{heads}x{value_dim}{kind}");
        Case::new(name, move || shape.trial(script()))
    };
    let long = Shape { heads: [1, 3], ..shapes[0] };
    let long = Case::new("delta-net/long", move || {
        long.trial(Script::default().picking(&[(0, 1100, 150)]).decode(1, 2))
    });
    let plain = shapes.map(|shape| case(shape, "", sequences));
    let drafted = shapes.map(|shape| case(shape, "/drafts", drafts));
    plain.into_iter().chain(drafted).chain([long]).collect()
}

impl Shape {
    fn trial(self, script: Script) -> Result<Trial, Error> {
        let (mut data, mut builder) = (Data::new(), Builder::default());
        let Self { heads: [key_heads, value_heads], dims: [key_dim, value_dim], .. } = self;
        let width = value_heads * value_dim;
        let channels = 2 * key_heads * key_dim + width;
        let input = builder.embed(data.inputs(channels + width, 1.7));
        let gates = builder.embed(data.inputs(2 * value_heads, 3.0));
        let output = builder.buffer(Rows::Tokens, width);
        // Trained heads range from remembering thousands of tokens to forgetting each at once.
        let decay = [-0.002, -0.1, -16.0].into_iter().cycle().take(value_heads);
        builder.push(Op::DeltaNet(DeltaNet {
            qkv: input.columns(0),
            z: input.columns(channels),
            a: gates.columns(0),
            b: gates.columns(value_heads),
            key_heads,
            value_heads,
            key_dim,
            value_dim,
            head_order: self.head_order,
            convolution: data.vector(self.taps * channels, -1.0, 1.0),
            decay: decay.collect(),
            dt_bias: data.vector(value_heads, -1.0, 1.0),
            norm: data.norm(value_dim, 1e-4),
            output,
        }));
        Ok(Trial::new(expose(builder, output, width)?, script, noise::DELTA_NET))
    }
}

//! `DeltaNet`, over head shapes and convolution lengths.

use ninfer_program::{Buffer, Builder, DeltaNet, Error, HeadOrder, Op, Rows};

use super::{drafts, sequences};
use crate::compare::noise;
use crate::data::{Data, expose};
use crate::script::{Script, span};
use crate::{Case, Trial};

#[derive(Clone, Copy)]
struct DeltaNetCase {
    key_heads: usize,
    key_dim: usize,
    value_heads: usize,
    value_dim: usize,
    taps: usize,
    head_order: HeadOrder,
}

pub(super) fn cases() -> Vec<Case> {
    let qwen = DeltaNetCase {
        key_heads: 2,
        key_dim: 128,
        value_heads: 6,
        value_dim: 128,
        taps: 4,
        head_order: HeadOrder::Grouped,
    };
    let gguf = DeltaNetCase { head_order: HeadOrder::Tiled, ..qwen };
    let shapes = [
        qwen,
        DeltaNetCase { value_heads: 4, ..gguf },
        DeltaNetCase { key_heads: 3, key_dim: 21, value_dim: 35, taps: 3, ..gguf },
        DeltaNetCase { key_dim: 64, value_heads: 2, value_dim: 32, taps: 1, ..qwen },
        DeltaNetCase {
            key_heads: 1,
            key_dim: 256,
            value_heads: 1,
            value_dim: 200,
            taps: 8,
            ..qwen
        },
    ];
    let case = |shape: DeltaNetCase, kind: &str, script: fn() -> Script| {
        let DeltaNetCase { key_heads, key_dim, value_heads, value_dim, .. } = shape;
        let name = format!("delta-net/{key_heads}x{key_dim}-{value_heads}x{value_dim}{kind}");
        Case::new(name, move || shape.trial(script()))
    };
    let mut cases = Vec::new();
    cases.extend(shapes.map(|shape| case(shape, "", sequences)));
    cases.extend(shapes.map(|shape| case(shape, "/drafts", drafts)));
    cases.extend(shapes.map(|shape| case(shape, "/backlog", backlog)));
    cases.push(Case::new("delta-net/long", move || {
        let script = Script::default().step(&[span(0, 1100).logits(150)]).decode(1, 2);
        DeltaNetCase { key_heads: 1, value_heads: 3, ..qwen }.trial(script)
    }));
    cases
}

/// A back end may put off storing the state for a few decode steps. Whatever comes next must see them.
fn backlog() -> Script {
    let mut script = Script::default().step(&[span(0, 3), span(1, 20)]).decode(2, 9);
    for steps in 1..=4 {
        script =
            script.decode(2, steps).step(&[span(0, 19).logits(2), span(1, 1).drafts(2).keep(1)]);
        script = script.decode(2, steps).swap(0).restart(1);
        script = script.step(&[span(0, 2), span(1, 18).logits(1)]);
    }
    script.decode(2, 3).restart(0).decode(2, 2)
}

/// Appends a small one for other ops' cases, and returns its output and the width of that.
pub(super) fn small(data: &mut Data, builder: &mut Builder) -> (Buffer, usize) {
    let shape = DeltaNetCase {
        key_heads: 1,
        key_dim: 32,
        value_heads: 2,
        value_dim: 32,
        taps: 4,
        head_order: HeadOrder::Grouped,
    };
    shape.push(data, builder)
}

impl DeltaNetCase {
    fn trial(self, script: Script) -> Result<Trial, Error> {
        let mut builder = Builder::default();
        let (output, width) = self.push(&mut Data::new(), &mut builder);
        Ok(Trial::new(expose(builder, output, width)?, script, noise::DELTA_NET))
    }

    fn push(self, data: &mut Data, builder: &mut Builder) -> (Buffer, usize) {
        let Self { key_heads, key_dim, value_heads, value_dim, .. } = self;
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
        (output, width)
    }
}

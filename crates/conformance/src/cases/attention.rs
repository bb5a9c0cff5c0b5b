//! `Attention`, over head shapes and KV types.

use ninfer_program::{
    Attention, AttentionMask, Axes, Builder, Error, KvDtype, KvFormat, Op, Rope, Rows,
};

use super::{drafts, sequences};
use crate::compare::noise;
use crate::data::{Data, expose};
use crate::script::Script;
use crate::{Case, Trial};

#[derive(Clone, Copy)]
struct Shape {
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    pairs: usize,
    /// Query and key norms, an output gate and three-axis positions.
    qwen: bool,
    /// Unused columns before each part, which take away its alignment.
    gap: usize,
    reach: AttentionMask,
}

const fn shape(heads: usize, kv_heads: usize, head_dim: usize, pairs: usize, qwen: bool) -> Shape {
    Shape { heads, kv_heads, head_dim, pairs, qwen, gap: 0, reach: AttentionMask::Causal }
}

pub(super) fn cases() -> Vec<Case> {
    let (small, large) = (shape(9, 3, 64, 32, false), shape(6, 1, 256, 32, true));
    let odd = Shape { gap: 1, ..shape(2, 2, 75, 17, true) };
    let others =
        [shape(4, 2, 128, 64, true), shape(37, 1, 16, 8, false), shape(8, 1, 200, 0, false)];

    let mut cases = Vec::new();
    let mut add = |shape: Shape, kv: KvDtype, kind: &str, script: fn() -> Script| {
        let Shape { heads, kv_heads, head_dim, .. } = shape;
        let name = format!("attention/{kv}/{heads}x{kv_heads}x{head_dim}{kind}");
        cases.push(Case::new(name, move || shape.trial(kv, script())));
    };
    for kv in KvDtype::ALL {
        [small, large, odd].into_iter().for_each(|shape| add(shape, kv, "", sequences));
    }
    others.into_iter().for_each(|shape| add(shape, KvDtype::Bf16, "", sequences));
    add(shape(2, 1, 64, 32, false), KvDtype::Bf16, "/deep", || deep(4100));
    add(shape(2, 1, 256, 32, true), KvDtype::Fp8, "/deep", || deep(1500));
    add(large, KvDtype::Bf16, "/drafts", drafts);
    add(odd, KvDtype::Fp8, "/drafts", drafts);
    for (heads, head_dim, pairs) in [(3, 72, 36), (2, 64, 0), (2, 20, 10)] {
        let tower = Shape {
            reach: AttentionMask::Bidirectional,
            ..shape(heads, heads, head_dim, pairs, false)
        };
        add(tower, KvDtype::Bf16, "/whole", sheets);
    }
    cases
}

/// Spans that each see all of themselves, over what earlier ones left in their pages.
fn sheets() -> Script {
    let steps: [&[_]; 6] = [
        &[(0, 1)],
        &[(0, 4)],
        &[(0, 700)],
        &[(0, 64), (1, 3), (2, 130)],
        &[(0, 1), (1, 1)],
        &[(1, 256)],
    ];
    steps
        .into_iter()
        .fold(Script::default(), |script, step| (0..3).fold(script, Script::restart).step(step))
}

/// One long sequence beside short ones, so that its keys are split among workers.
fn deep(depth: usize) -> Script {
    Script::default()
        .picking(&[(0, depth - 700, 3)])
        .picking(&[(1, 100, 1), (0, 700, 40)])
        .decode(1, 2)
        .decode(3, 2)
        .step(&[(0, 4)])
        .verify(&[(0, 1, 3, 1), (1, 1, 5, 5), (2, 1, 0, 0)])
}

impl Shape {
    fn trial(self, kv: KvDtype, script: Script) -> Result<Trial, Error> {
        let (mut data, mut builder) = (Data::new(), Builder::default());
        let Self { heads, kv_heads, head_dim, qwen, gap, .. } = self;
        // A last-bit difference before a 4-bit rounding becomes a whole level, so such keys are
        // stored as they come.
        let exact_keys = kv.keys() == KvFormat::Nvfp4;
        let pairs = if exact_keys { 0 } else { self.pairs };

        let (width, kv_width) = (heads * head_dim, kv_heads * head_dim);
        let input = builder.embed(data.inputs(2 * width + 2 * kv_width + 4 * gap, 2.4));
        let output = builder.buffer(Rows::Tokens, width);
        let frequencies = (0..pairs).map(|pair| 1e4f32.powf(-(pair as f32) / pairs as f32));
        let op = Attention {
            query: input.columns(gap),
            key: input.columns(width + 2 * gap),
            gate: qwen.then_some(input.columns(width + kv_width + 3 * gap)),
            value: input.columns(2 * width + kv_width + 4 * gap),
            heads,
            kv_heads,
            head_dim,
            query_norm: qwen.then(|| data.norm(head_dim, 0.2)),
            key_norm: (qwen && !exact_keys).then(|| data.norm(head_dim, 0.3)),
            rope: Rope {
                frequencies: frequencies.collect(),
                axes: match self.reach {
                    AttentionMask::Bidirectional => Axes::Halves,
                    AttentionMask::Causal if qwen => {
                        Axes::Interleaved([pairs.div_ceil(3), pairs / 3])
                    }
                    AttentionMask::Causal => Axes::TIME,
                },
                amplitude: if qwen { 1.25 } else { 1.0 },
            },
            mask: self.reach,
            output,
        };
        if self.reach == AttentionMask::Bidirectional {
            // An earlier op leaves other values in the pages that the two share.
            let output = builder.buffer(Rows::Tokens, width);
            builder.push(Op::Attention(Attention {
                key: op.value,
                value: op.key,
                output,
                ..op.clone()
            }));
        }
        builder.push(Op::Attention(op));
        let program = expose(builder, output, width)?;
        Ok(Trial {
            program,
            kv,
            script: script.spatial(qwen || self.reach == AttentionMask::Bidirectional),
            noise: noise::ATTENTION,
        })
    }
}

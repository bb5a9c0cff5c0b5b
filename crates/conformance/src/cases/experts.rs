//! `Experts`, in every format and with even, sparse and lopsided routing.

use ninfer_program::{Builder, Error, Experts, Mlp, Op, RmsNorm, SharedExpert};
use ninfer_weights::{Format, Matrix};

use super::product_noise;
use crate::data::{Data, INPUT_ROWS, expose};
use crate::script::Script;
use crate::{Case, Trial};

/// Inputs are small, so that the experts' sum stands out from the residual that it is added to.
const INPUT_PEAK: f32 = 0.05;
/// The last chosen expert leads the next by this much, so that rounding cannot change the choice.
const ROUTING_MARGIN: f32 = 0.06;

#[derive(Clone, Copy)]
struct Shape {
    experts: usize,
    chosen: usize,
    hidden: usize,
    /// The inner width, and the formats of gate, up and down.
    routed: (usize, [Format; 3]),
    shared: Option<(usize, [Format; 3])>,
    /// Without one, the router is all zeros and every expert ties.
    router: Option<Format>,
}

pub(super) fn cases() -> Vec<Case> {
    use Format::{Bf16, F32, Q4, Q4K, Q5, Q5K, Q6K, Q8};
    let uniform = |format| Shape {
        experts: 6,
        chosen: 2,
        hidden: 256,
        routed: (64, [format; 3]),
        shared: Some((64, [format; 3])),
        router: Some(Bf16),
    };
    let official = Shape { routed: (64, [Q4, Q4, Q5]), shared: Some((64, [Q8; 3])), ..uniform(Q4) };
    let ragged =
        Shape { routed: (37, [Q4K, Q5K, Q6K]), shared: Some((50, [Q8, Q4, Bf16])), ..official };
    let special = [
        ("many", Shape { experts: 256, chosen: 8, ..official }),
        ("ragged", Shape { experts: 11, chosen: 3, hidden: 203, router: Some(F32), ..ragged }),
        ("unshared", Shape { chosen: 1, routed: (512, [Q4; 3]), shared: None, ..official }),
        ("all-chosen", Shape { experts: 32, chosen: 32, router: Some(Q8), ..official }),
        ("most", Shape { experts: 1000, hidden: 64, routed: (8, [Q4; 3]), ..official }),
        ("deep", Shape { hidden: 4300, routed: (16, [Q4; 3]), shared: None, ..official }),
        ("tied", Shape { experts: 40, router: None, ..official }),
    ];
    let uniform = Format::ALL.map(|format| (format.name(), uniform(format)));
    let case =
        |(name, shape): (&str, Shape)| Case::new(format!("experts/{name}"), move || shape.trial());
    uniform.into_iter().chain(special).map(case).collect()
}

impl Shape {
    fn trial(self) -> Result<Trial, Error> {
        let (mut data, mut builder) = (Data::new(), Builder::default());
        let Self { experts, chosen, hidden, .. } = self;
        let norm = data.norm(hidden, 1e-4);
        let (router, inputs) = match self.router {
            Some(format) => {
                let router = data.matrix(format, experts, hidden);
                let inputs = self.clearly_routed(&mut data, &norm, &router);
                (router, inputs)
            }
            None => {
                let zeros = Matrix::from_values(hidden, vec![0.0; experts * hidden]);
                (zeros, data.inputs(hidden, INPUT_PEAK))
            }
        };
        let score = data.matrix(router.format(), 1, hidden);
        let mut mlp = |count, (width, [gate, up, down]): (usize, [Format; 3])| Mlp {
            gate: data.matrix(gate, count * width, hidden),
            up: data.matrix(up, count * width, hidden),
            down: data.matrix(down, count * hidden, width),
        };
        let routed = mlp(experts, self.routed);
        let shared = self.shared.map(|shape| SharedExpert { score, mlp: mlp(1, shape) });
        let residual = builder.embed(inputs);
        builder.push(Op::Experts(Experts {
            residual,
            norm,
            router,
            top_k: chosen,
            routed,
            shared,
        }));

        // The errors of gate, up and down products add up.
        let noise = 3.0 * product_noise(&self.routed.1);
        let script = Script::rows(&[1, 3, 17, 40, 203], &[1, 8]);
        Ok(Trial::new(expose(builder, residual, hidden)?, script, noise))
    }

    fn clearly_routed(self, data: &mut Data, norm: &RmsNorm, router: &Matrix) -> Matrix {
        let router = router.to_values();
        let is_clear = |input: &Vec<f32>| {
            let square = input.iter().map(|x| x * x).sum::<f32>() / self.hidden as f32;
            let logit = |row: &[f32]| -> f32 {
                row.iter().zip(input).zip(norm.weight.iter()).map(|((r, x), w)| r * x * w).sum()
            };
            let mut logits: Vec<f32> = router.chunks(self.hidden).map(logit).collect();
            logits.sort_by(|a, b| b.total_cmp(a));
            let margin = ROUTING_MARGIN * (square + norm.epsilon).sqrt();
            logits.get(self.chosen).is_none_or(|next| logits[self.chosen - 1] - next > margin)
        };
        let rows = std::iter::repeat_with(|| data.values(self.hidden, -INPUT_PEAK, INPUT_PEAK));
        Matrix::from_values(self.hidden, rows.filter(is_clear).take(INPUT_ROWS).flatten().collect())
    }
}

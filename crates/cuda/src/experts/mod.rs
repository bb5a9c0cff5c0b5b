//! The mixture of experts: launches kernels/cuda/experts. The choices never leave the card.

mod banks;
mod launch;
mod parameters;
mod tiling;

use ninfer_program::Experts;

use self::banks::{Activations, MlpBanks, Packer, padded};
use self::launch::{DeviceExperts, Kernels};
use self::parameters::{Bank, CHOICE_BYTES, Finish, GROUP_BYTES, Parameters};
use crate::CudaError;
use crate::loader::Loader;
use crate::matmul::Weights;
use crate::step::DeviceOp;

pub(crate) fn experts(
    loader: &mut Loader,
    op: &Experts,
    weights: &mut Weights,
) -> Result<Box<dyn DeviceOp>, CudaError> {
    let (count, hidden, chosen) = (op.count(), op.hidden(), op.top_k);
    let per_token = |bytes: usize| bytes.saturating_mul(loader.capacity.tokens);
    let rows = |count: usize, width: usize| per_token(count * 2 * padded(width));
    let shared_width = op.shared.as_ref().map_or(0, |shared| shared.mlp.width());
    // A group has at least 16 tokens, unless it is its expert's last.
    let most_groups = per_token(chosen) / 16 + count;
    let [normalised, logits, choices, lists, groups, first_rows, activations @ ..] = loader
        .scratch_parts([
            rows(1, hidden),
            per_token(4 * (count + 1)),
            per_token(chosen * CHOICE_BYTES),
            per_token(4 * count),
            most_groups.saturating_mul(GROUP_BYTES),
            4 * (count + 1),
            rows(chosen, op.routed.width()),
            rows(chosen, hidden),
            rows(1, shared_width),
            rows(usize::from(op.shared.is_some()), hidden),
        ]);
    let [routed_at, shared_at] = [0, 2].map(|first| Activations {
        normalised,
        inner: activations[first],
        results: activations[first + 1],
    });

    let mut norm = op.norm.weight.to_vec();
    norm.resize(padded(hidden), 0.0);
    let parameters = Parameters {
        residual: loader.view(op.residual.columns(0)),
        norm: loader.constant(&norm)?,
        normalised,
        logits,
        choices,
        lists,
        groups,
        first_rows,
        counters: loader.alloc(4 * (count + 1)),
        hidden: hidden as u32,
        experts: count as u32,
        chosen: chosen as u32,
        epsilon: op.norm.epsilon,
        ..Parameters::default()
    };

    let mut packer = Packer { weights, loader };
    let router = packer.bank(&[&op.router], count, Finish::Logit, [normalised, logits])?;
    let routed = packer.mlp(&op.routed, routed_at)?;
    let (score, shared) = match &op.shared {
        Some(shared) => (
            packer.bank(
                &[&shared.score],
                1,
                Finish::Logit,
                [normalised, logits.offset(4 * count)],
            )?,
            packer.mlp(&shared.mlp, shared_at)?,
        ),
        None => (Bank::default(), MlpBanks::default()),
    };
    let mut inner = vec![[routed.gate, shared.gate], [routed.up, shared.up]];
    inner.retain(|banks| banks.iter().any(|bank| bank.strips > 0));
    Ok(Box::new(DeviceExperts {
        kernels: Kernels::find(loader)?,
        card: *loader.card,
        parameters,
        router: [router, score].map(|bank| Bank { output_stride: count as u32 + 1, ..bank }),
        inner,
        down: [routed.down, shared.down],
    }))
}

//! Which of a model's quantisations to take.

use std::cmp::Reverse;

use anyhow::{Context, Result};
use indicatif::HumanBytes;
use ninfer_fetch::{Candidate, ModelId, Stored, Visit};
use ninfer_files::Quantization;
use ninfer_generation::LoadError;
use ninfer_models::Model;
use ninfer_placement::Machine;
use tracing::{info, warn};

use super::preview::{self, Extent, ModelView, Refusal, RefusalKind};
use crate::fit::Workload;

/// More bits than these make a model larger and slower, and no better that can be measured.
const AMPLE_BITS: u32 = 8;
/// Fewer bits than these harm a model more than offloading its experts slows it.
const SOUND_BITS: u32 = 4;
/// What Qwen's tower takes of a card beside its weights, for the largest picture of `chat` and `serve`.
const TOWER_WORKING_BYTES: u64 = 1280 << 20;

pub(super) struct Choice {
    pub(super) model: Candidate,
    /// Whether it was found to fit with a usable context. `None` if there was nothing to choose.
    pub(super) has_room: Option<bool>,
}

#[derive(Clone, Copy)]
enum Fit {
    /// With this context.
    Yes(usize),
    /// With this context, and these bytes of its layers in host memory.
    Offloaded {
        context: usize,
        bytes: u64,
        has_experts: bool,
    },
    /// It needs more bytes than are free.
    Needs(u64),
    Unusable,
}

/// Takes the best of `candidates` that fits, and says why. What the cache has any of comes first.
/// Without a `visit`, all must be whole there.
pub(super) fn best(
    id: &ModelId,
    mut candidates: Vec<Candidate>,
    work: Workload<'_>,
    mut visit: Option<&mut Visit<'_>>,
) -> Result<Choice> {
    let is_held = |model: &Candidate| model.stored != Stored::Absent;
    let from_cache = candidates.iter().any(is_held);
    candidates.retain(|model| is_held(model) || !from_cache);
    let another = format!("name another as {}:QUANTISATION", id.whole());
    if let [only] = &candidates[..] {
        if from_cache && *id == id.whole() && only.id != *id {
            info!("taking {}, since it is the one in the cache", only.id);
        }
        return Ok(Choice { model: candidates.remove(0), has_room: None });
    }

    let among = format!(
        "{} quantisations{}",
        candidates.len(),
        if from_cache { " in the cache" } else { "" }
    );
    let mut choose = || {
        let has_wider = rank(&mut candidates);
        // The choice is for the cards that were named, or the first. It opens no others.
        let machine = Machine { spare_cards: Vec::new(), ..work.machine()? };
        let free = machine.free_bytes();
        let room = format!("the {} free on {}", HumanBytes(free), machine.description());
        let can_offload = machine.can_use_host();
        let (model, fit) = pick(&candidates, can_offload, |model, offloaded| {
            // A file that is larger than the memory needs no closer look, unless it is to be quantised.
            let memory = free + if offloaded { machine.host_bytes } else { 0 };
            let may_fit = work.quantize.is_some() || model.bytes <= memory;
            may_fit.then(|| try_fit(model, &machine, work, visit.as_deref_mut())).transpose()
        })?;
        let (name, size) = (&model.id, HumanBytes(model.bytes));
        match fit {
            Fit::Yes(context) => {
                let is_first = model.id == candidates[0].id;
                let wider =
                    if has_wider && is_first { " (more bits would gain nothing)" } else { "" };
                info!(
                    "taking {name} ({size}): the best of {among}{wider} that fits in {room} with a context of {context} tokens; or {another}"
                );
            }
            Fit::Offloaded { context, bytes, has_experts: true } => info!(
                "taking {name} ({size}) of {among}: with {room} and a context of {context} tokens, {} of its weights, nearly all of them experts, stay in host memory; or {another}",
                HumanBytes(bytes)
            ),
            Fit::Offloaded { context, bytes, has_experts: false } => warn!(
                "none of {among} fits in {room} with a context of {context} tokens; taking the smallest, {name} ({size}), which will be slow with {} of its layers in host memory; choose a smaller model, or {another}",
                HumanBytes(bytes)
            ),
            Fit::Needs(_) | Fit::Unusable => warn!(
                "none of {among} fits in {room} with a usable context; the nearest is {name} ({size}), or {another}"
            ),
        }
        let has_room = matches!(fit, Fit::Yes(_) | Fit::Offloaded { .. });
        anyhow::Ok(Choice { model: model.clone(), has_room: Some(has_room) })
    };
    choose().with_context(|| format!("no quantisation of {id} could be chosen ({another})"))
}

/// Chooses among `ranked`. `try_fit` is told whether host memory counts, and gives `None` for a file
/// that is too large to look at. It looks at no file twice.
fn pick(
    ranked: &[Candidate],
    can_offload: bool,
    mut try_fit: impl FnMut(&Candidate, bool) -> Result<Option<Fit>>,
) -> Result<(&Candidate, Fit)> {
    let mut fits = vec![None; ranked.len()];
    let mut first = |order: &mut dyn Iterator<Item = usize>, offloaded, suits: fn(Fit) -> bool| {
        for index in order {
            if fits[index].is_none() {
                fits[index] = try_fit(&ranked[index], offloaded)?;
            }
            if let Some(fit) = fits[index].filter(|&fit| suits(fit)) {
                return anyhow::Ok(Some((&ranked[index], fit)));
            }
        }
        Ok(None)
    };
    let all = 0..ranked.len();
    let mut chosen = first(&mut all.clone(), false, |fit| matches!(fit, Fit::Yes(_)))?;
    if can_offload && chosen.is_none_or(|(model, _)| bits(model) < SOUND_BITS) {
        // Only the experts of a model are offloaded at little cost.
        let runs = |fit| matches!(fit, Fit::Yes(_) | Fit::Offloaded { .. });
        let whole = chosen
            .map_or(ranked.len(), |(model, _)| ranked.partition_point(|it| it.bytes > model.bytes));
        let mut sound =
            (0..whole).filter(|&index| (1..=SOUND_BITS).contains(&bits(&ranked[index])));
        let offloaded = first(&mut sound, true, runs)?;
        let offloaded = offloaded.filter(|(model, fit)| {
            !matches!(fit, Fit::Offloaded { has_experts: false, .. })
                && chosen.is_none_or(|(whole, _)| bits(model) > bits(whole))
        });
        chosen = match offloaded.or(chosen) {
            None => first(&mut all.rev(), true, runs)?,
            chosen => chosen,
        };
    }
    // The smallest file may not be the smallest in memory, if the back end widens its weights.
    let needs = ranked.iter().zip(fits).filter_map(|(model, fit)| match fit {
        Some(Fit::Needs(bytes)) => Some((bytes, model)),
        _ => None,
    });
    let least = needs.min_by_key(|&(bytes, _)| bytes).map(|(_, model)| model).or(ranked.last());
    chosen.or(least.map(|model| (model, Fit::Unusable))).context("there is no model")
}

/// About how many a weight has, by the file's name; zero if that does not say.
fn bits(model: &Candidate) -> u32 {
    Quantization::of(&model.files.entry).map_or(0, |it| it.bits)
}

/// Puts the best first, and leaves out those with needlessly many bits. Says whether there were any.
fn rank(candidates: &mut Vec<Candidate>) -> bool {
    let enough = candidates.iter().map(bits).filter(|&bits| bits >= AMPLE_BITS).min();
    let count = candidates.len();
    candidates.retain(|model| enough.is_none_or(|enough| bits(model) <= enough));
    candidates.sort_by_key(|model| Reverse((model.bytes, bits(model))));
    candidates.len() < count
}

/// Tries the model with a usable context, beside its tower. It fails if no other would do better.
fn try_fit(
    candidate: &Candidate,
    machine: &Machine,
    work: Workload<'_>,
    visit: Option<&mut Visit<'_>>,
) -> Result<Fit> {
    // The tower goes on the first device, where it would push out weights that seemed to fit.
    let displaces = candidate.vision_bytes > 0 && machine.can_use_host();
    let tower_bytes = candidate.vision_bytes + if displaces { TOWER_WORKING_BYTES } else { 0 };
    let mut devices = machine.devices.clone();
    devices[0].free_bytes = devices[0].free_bytes.saturating_sub(tower_bytes);
    let machine = Machine { stand_in: machine.stand_in.clone(), ..machine.with_only(devices) };
    let look = |view: &ModelView| {
        let model = Model::open(&view.path)?;
        model.resources()?;
        let plan = work.usable_plan(&machine, &model)?;
        let placement = &plan.placement;
        let context = placement.capacity.context;
        Ok::<_, LoadError>(match placement.host_weights().streamed() {
            _ if placement.is_context_short => Fit::Needs(plan.weight_bytes()),
            0 => Fit::Yes(context),
            bytes => Fit::Offloaded { context, bytes, has_experts: plan.has_experts() },
        })
    };
    let outcome = match visit {
        Some(visit) => preview::examine(visit, candidate, Extent::Weights, look),
        None => ModelView::local(candidate.path.clone()).judge(look),
    };
    outcome.or_else(|error| match error.downcast_ref::<Refusal>().map(|it| it.kind) {
        Some(RefusalKind::Memory(needed)) => Ok(Fit::Needs(needed)),
        Some(RefusalKind::File) => {
            warn!("passing over {}: {error}", candidate.id);
            Ok(Fit::Unusable)
        }
        Some(RefusalKind::Model) | None => Err(error),
    })
}

#[cfg(test)]
mod tests {
    use ninfer_fetch::ModelFiles;

    use super::*;

    fn ranked(sizes: &[(&str, u64)]) -> Vec<Candidate> {
        let candidate = |&(label, bytes): &(&str, u64)| Candidate {
            id: ModelId::parse(&format!("hf:o/m:{label}")).unwrap().unwrap(),
            files: ModelFiles { entry: format!("m-{label}.gguf"), ..ModelFiles::default() },
            path: Default::default(),
            bytes,
            vision_bytes: 0,
            drafting_bytes: 0,
            stored: Stored::Absent,
        };
        let mut candidates = sizes.iter().map(candidate).collect();
        rank(&mut candidates);
        candidates
    }

    fn label(model: &Candidate) -> String {
        model.id.to_string().replace("hf:o/m:", "")
    }

    #[test]
    fn larger_is_better_until_a_weight_has_eight_bits() {
        let all = [("Q4_K_M", 48), ("F32", 320), ("BF16", 160), ("UD-Q4_K_XL", 51), ("Q8_0", 85)];
        let labels = |sizes| ranked(sizes).iter().map(label).collect::<Vec<_>>();
        assert_eq!(labels(&all), ["Q8_0", "UD-Q4_K_XL", "Q4_K_M"]);
        assert_eq!(labels(&all[..3]), ["BF16", "Q4_K_M"]);
    }

    #[test]
    fn experts_are_offloaded_up_to_four_bits_and_dense_layers_only_as_a_last_resort() {
        let all =
            ranked(&[("Q8_0", 36), ("Q5_K_M", 25), ("Q4_K_M", 21), ("Q3_K_M", 16), ("Q2_K", 12)]);
        let picked = |card: u64, host: u64, has_experts| {
            let fit = |model: &Candidate, _| {
                Ok(Some(match model.bytes.saturating_sub(card) {
                    0 => Fit::Yes(0),
                    bytes if bytes <= host => Fit::Offloaded { context: 0, bytes, has_experts },
                    _ => Fit::Needs(model.bytes),
                }))
            };
            label(pick(&all, true, fit).unwrap().0)
        };
        for (card, host, experts, dense) in [
            (30, 64, "Q5_K_M", "Q5_K_M"),
            (17, 64, "Q4_K_M", "Q3_K_M"),
            (8, 64, "Q4_K_M", "Q2_K"),
            (8, 10, "Q3_K_M", "Q2_K"),
            (8, 1, "Q2_K", "Q2_K"),
        ] {
            assert_eq!([picked(card, host, true), picked(card, host, false)], [experts, dense]);
        }
    }
}

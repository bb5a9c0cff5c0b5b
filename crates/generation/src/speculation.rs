//! How much speculative decoding a plan has, if it is to cost the model little of its place.

use ninfer_engine::{DraftCount, Drafter};
use ninfer_models::{DraftVocab, Model};
use ninfer_placement::{AGENT_CONTEXT, Machine, Placement};
use ninfer_program::Support;

use crate::load::{LoadError, LoadOptions, LoadPlan, VisionConfig};

/// Draft tokens where memory is short. Each takes room in every state slot, and these gain the most.
const FEW_DRAFTS: usize = 3;

/// How speculative decoding proposes its draft tokens.
#[derive(Clone, Copy, Debug)]
pub struct SpeculationConfig {
    /// What proposes them.
    pub drafter: Drafter,
    /// Which tokens the MTP head chooses among, if the drafter uses it.
    pub mtp_vocab: DraftVocab,
    /// The most for each sequence in a step.
    pub tokens: usize,
    /// How many of those a step has.
    pub count: DraftCount,
    /// The plan may have fewer, no head, or no speculation at all, so that the model loads as well as
    /// it would without.
    pub optional: bool,
}

/// Why [optional](SpeculationConfig::optional) speculation is without the file's MTP head.
#[derive(Debug)]
pub enum HeadLeftOut {
    /// It would cost weights on the card, or too much of the context or the sequences.
    Memory,
    /// It cannot be read, or the back end cannot run it.
    Unusable(Box<LoadError>),
}

/// The plan with the most of `wanted` that is about as good as the `plain` one, if any is.
pub(crate) fn plan_optional(
    plain: &LoadPlan,
    wanted: SpeculationConfig,
    machine: &Machine,
    other_backends: &[Support],
    model: &Model,
    options: &LoadOptions<'_>,
) -> (Option<LoadPlan>, Option<HeadLeftOut>) {
    // Drafts are worth neither another card nor the tower.
    let devices = plain.placement.stages.iter().map(|stage| stage.device.clone()).collect();
    let machine = machine.with_only(devices);
    let vision = options.vision.filter(|_| plain.tower_left_out.is_none());
    let vision = vision.map(|vision| VisionConfig { optional: false, ..vision });
    // Of so few sequences none can be spared, so the drafts' memory must come from the context.
    let mut engine = options.engine;
    if let Some(pool) = engine.pool.as_mut().filter(|_| plain.placement.capacity.spans < 4) {
        pool.sequences = Some(plain.placement.capacity.spans);
    }

    let has_head = wanted.drafter.uses_mtp() && model.has_mtp_head();
    // Plans with host weights are slow to make, so the hopeless ones are not tried.
    let host_weights = plain.placement.host_weights();
    let tries_head = has_head && host_weights.dense() == 0;
    let most =
        if host_weights.streamed() > 0 { wanted.tokens.min(FEW_DRAFTS) } else { wanted.tokens };
    let fewer = (most > FEW_DRAFTS).then_some(FEW_DRAFTS);

    let mut head_left_out = (has_head && !tries_head).then_some(HeadLeftOut::Memory);
    for drafter in tries_head.then_some(wanted.drafter).into_iter().chain([Drafter::Ngram]) {
        let mut reason = HeadLeftOut::Memory;
        for tokens in [most].into_iter().chain(fewer) {
            let speculation = Some(SpeculationConfig { drafter, tokens, ..wanted });
            let options = LoadOptions { engine, speculation, vision, ..*options };
            match LoadPlan::exactly(&machine, other_backends, model, &options, false) {
                Ok(plan) if is_about_as_good(&plan.placement, &plain.placement) => {
                    return (Some(plan), head_left_out);
                }
                Err(error @ (LoadError::Model(_) | LoadError::Unsupported(_))) => {
                    reason = HeadLeftOut::Unusable(Box::new(error));
                    break;
                }
                Ok(_) | Err(LoadError::Engine(_) | LoadError::TooLarge { .. }) => {}
            }
        }
        if drafter.uses_mtp() {
            head_left_out = Some(reason);
        }
    }
    (None, head_left_out)
}

fn is_about_as_good(placement: &Placement, plain: &Placement) -> bool {
    // Each token pays for the weights that no card has, whether or not drafts are accepted.
    let keeps_weights = placement.absent_bytes()
        <= plain.absent_bytes() + plain.absent_bytes() / 100
        && (plain.host_weights().streamed() > 0 || placement.host_weights().streamed() == 0)
        && (plain.host_weights().dense() > 0 || placement.host_weights().dense() == 0);
    let (with, without) = (placement.capacity, plain.capacity);
    let keeps_needed_context = if plain.is_context_short {
        with.context >= without.context - without.context / 64
    } else {
        !placement.is_context_short && with.context >= without.context.min(AGENT_CONTEXT)
    };
    // Without a snapshot a hybrid model runs each turn afresh.
    let keeps_snapshots = with.slots > with.spans || without.slots <= without.spans;
    // Sizes that only fill what is free may each give up a quarter.
    let sizes = [
        (with.context, without.context),
        (with.pages, without.pages),
        (with.window_pages, without.window_pages),
        (with.spans, without.spans),
        (with.slots, without.slots),
    ];
    keeps_weights
        && keeps_needed_context
        && keeps_snapshots
        && with.tokens >= without.tokens - without.tokens / 16
        && sizes.into_iter().all(|(with, without)| with >= without - without / 4)
}

//! Chooses the devices, and whether any weights must leave them.

use std::cmp::Reverse;

use ninfer_engine::{ContextLength, EngineConfig, Room, largest};
use ninfer_program::{Capacity, PAGE_TOKENS, Program};

use crate::error::Error;
use crate::machine::{Device, Machine, describe};
use crate::offloading::Offloading;
use crate::overflowing::Overflowing;
use crate::part::Part;
use crate::plan::{Placement, Stage};

/// The context that an agent can use. It is kept before the last weights.
pub const AGENT_CONTEXT: usize = 32_768;
/// What is kept for the reply to a prompt that nearly fills that, or is longer.
const REPLY_TOKENS: usize = 8192;
/// A long conversation. It is kept instead where no offload makes room for an agent's context.
pub const USABLE_CONTEXT: usize = 8192;
/// What is then kept for the reply to a prompt that nearly fills it, or is longer.
const SHORT_REPLY_TOKENS: usize = 2048;
/// A context is advised in multiples of this, so that it still fits when a little less is free.
const ADVICE_UNIT: usize = 1024;
/// A card with less than this part of another's free memory is busy, or not worth a stage.
const LEAST_SPARE_PART: u64 = 8;

/// What is to be placed.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    /// The model, in formats that the back end has kernels for.
    pub program: &'a Program,
    /// The work. Its tower goes on the first device.
    pub config: EngineConfig,
    /// Host memory that will be set aside afterwards, whatever is left.
    pub swap_bytes: u64,
}

impl Request<'_> {
    /// Decides what lives where. It reads no weight, and asks back ends only for footprints.
    pub fn place(&self, machine: &Machine) -> Result<Placement, Error> {
        let spares = || machine.spare_cards.iter().filter_map(|spare| spare.as_ref());
        let in_order = self.place_with_spares(&machine.devices, spares(), machine);
        let is_on_busy_card = in_order.as_ref().is_ok_and(|placement| {
            let least = |stage: &Stage| stage.device.free_bytes / LEAST_SPARE_PART;
            placement.stages.iter().any(|stage| machine.devices[0].free_bytes < least(stage))
        });
        if machine.spare_cards.is_empty()
            || !is_on_busy_card && in_order.as_ref().is_ok_and(Placement::is_whole)
        {
            return in_order;
        }

        // A busy card may be too full for even one layer, or for the tower. So start from the freest.
        let mut cards: Vec<_> = machine.devices.iter().chain(spares()).cloned().collect();
        if cards.is_sorted_by_key(|card| Reverse(card.free_bytes)) {
            return in_order;
        }
        cards.sort_by_key(|card| Reverse(card.free_bytes));
        let by_room = self.place_with_spares(&cards[..1], cards[1..].iter(), machine);
        match (&in_order, &by_room) {
            (Ok(first), Ok(second)) if self.is_better(first, second) => in_order,
            (Ok(first), Ok(second)) if !is_on_busy_card && !self.is_better(second, first) => {
                in_order
            }
            (Ok(_), Err(_)) => in_order,
            _ => by_room,
        }
    }

    /// If `placement` streams dense weights only for the sake of an automatic context, the longest
    /// context with which none would.
    pub fn unstreamed_context(&self, machine: &Machine, placement: &Placement) -> Option<usize> {
        let is_unstreamed = |units: usize| {
            let context = ContextLength::Exactly(units * ADVICE_UNIT);
            let request = Request { config: EngineConfig { context, ..self.config }, ..*self };
            request.place(machine).is_ok_and(|it| it.host_weights().dense() == 0)
        };
        let least = self.config.contexts().start().div_ceil(ADVICE_UNIT);
        let most = (placement.capacity.context - 1) / ADVICE_UNIT;
        (placement.host_weights().dense() > 0 && least <= most && is_unstreamed(least))
            .then(|| largest(least, most, is_unstreamed) * ADVICE_UNIT)
    }

    /// Adds `spares` in order until the model fits, and looks at none after that.
    fn place_with_spares<'a>(
        &self,
        devices: &[Device],
        mut spares: impl Iterator<Item = &'a Device>,
        machine: &Machine,
    ) -> Result<Placement, Error> {
        let mut devices = devices.to_vec();
        let mut best = self.place_on(&devices, machine);
        let least = devices[0].free_bytes / LEAST_SPARE_PART;
        while !best.as_ref().is_ok_and(Placement::is_whole)
            && let Some(spare) = spares.find(|spare| spare.free_bytes >= least)
        {
            devices.push(spare.clone());
            let wider = self.place_on(&devices, machine);
            match (&best, &wider) {
                (Ok(best), Ok(wider)) if !self.is_better(wider, best) => drop(devices.pop()),
                (Ok(_), Err(_)) => drop(devices.pop()),
                _ => best = wider,
            }
        }
        best
    }

    /// The context that is kept before the last weights.
    pub(crate) fn wanted_context(&self) -> usize {
        let (least, most) = self.config.contexts().into_inner();
        AGENT_CONTEXT.max(least.saturating_add(REPLY_TOKENS)).min(most)
    }

    /// What is kept instead, if that cannot be had.
    pub(crate) fn lesser_context(&self) -> usize {
        let least = *self.config.contexts().start();
        USABLE_CONTEXT.max(least.saturating_add(SHORT_REPLY_TOKENS)).min(self.wanted_context())
    }

    fn is_better(&self, one: &Placement, other: &Placement) -> bool {
        let context = |placement: &Placement| placement.capacity.context.min(self.wanted_context());
        let by_context = context(one).cmp(&context(other));
        by_context.then(other.absent_bytes().cmp(&one.absent_bytes())).is_gt()
    }

    fn place_on(&self, devices: &[Device], machine: &Machine) -> Result<Placement, Error> {
        let resident = self.resident(devices);
        if !machine.can_use_host() || resident.as_ref().is_ok_and(Placement::is_whole) {
            return Ok(resident?);
        }
        let host_bytes = machine.host_bytes;
        let offload = |context| match machine.overflow_backend() {
            Some(processor) if !machine.backend().can_offload() => {
                Overflowing::new(self, devices, processor, host_bytes).place(context)
            }
            _ => Offloading::new(self, devices, host_bytes, context).place(),
        };
        let mut offloaded = offload(self.wanted_context());
        // All the weights that can leave have, for a context that is still short. That is not worth it.
        if let Ok(longest) = &offloaded
            && longest.is_context_short
            && longest.host_weights().streamed() > 0
        {
            let lesser = self.lesser_context();
            if resident.as_ref().is_ok_and(|it| it.capacity.context >= lesser) {
                return Ok(resident?);
            }
            if longest.capacity.context > lesser
                && let Ok(quicker) = offload(lesser)
                && quicker.capacity.context == lesser
            {
                offloaded = Ok(quicker);
            }
        }
        match (offloaded, resident) {
            (Ok(offloaded), Ok(resident)) if self.is_better(&offloaded, &resident) => Ok(offloaded),
            (_, Ok(resident)) => Ok(resident),
            (offloaded, Err(_)) => offloaded.map_err(Error::TooLarge),
        }
    }

    /// With all weights on the devices, and as much context as then fits.
    fn resident(&self, devices: &[Device]) -> Result<Placement, ninfer_engine::Error> {
        let steps = devices.iter().map(|device| device.backend.preferred_step_tokens());
        let step_tokens = steps.min().expect("there is a device");
        let wanted =
            self.config.capacity_with(self.program, self.wanted_context(), step_tokens, 1, 0);
        let first = self.resident_cut_for(devices, step_tokens, &wanted)?;
        if devices.len() == 1 {
            return Ok(first);
        }
        // A larger cache shifts the balance, since the layers have it and the head has none.
        let second = self.resident_cut_for(devices, step_tokens, &first.capacity).ok();
        Ok(second.filter(|it| it.capacity.context >= first.capacity.context).unwrap_or(first))
    }

    fn resident_cut_for(
        &self,
        devices: &[Device],
        step_tokens: usize,
        expected: &Capacity,
    ) -> Result<Placement, ninfer_engine::Error> {
        let parts = Part::split(self.program, 0, devices, self.config.tower_bytes, expected, false);
        let devices = &devices[..parts.len()];
        let free: u64 = devices.iter().map(|device| device.free_bytes).sum();
        let headrooms = devices.iter().filter(|device| !device.is_capped);
        // The devices count as one, which is as full as the fullest of them.
        let scaled = |part: &Part, capacity: &Capacity| {
            let bytes = u128::from(part.bytes(0, capacity)) * u128::from(free.max(1));
            let bytes = bytes.div_ceil(part.device.free_bytes.max(1).into());
            u64::try_from(bytes).unwrap_or(u64::MAX)
        };
        let room = Room {
            device: describe(devices),
            free,
            headroom: (headrooms.map(|device| Room::headroom_on(&*device.backend)))
                .fold(0, u64::saturating_add),
            step_tokens,
            footprint: &|capacity| {
                parts.iter().map(|part| scaled(part, capacity)).fold(0, u64::max)
            },
        };
        // The first part counts the tower.
        let capacity =
            EngineConfig { tower_bytes: 0, ..self.config }.fit_in(&room, self.program)?;
        Ok(Placement {
            capacity,
            stages: parts.iter().map(|part| part.stage(0, 0, &capacity)).collect(),
            overflow: None,
            is_context_short: capacity.context < self.wanted_context(),
        })
    }
}

/// The largest context up to `most` that fits, given that `least` does. Between them it is whole pages.
pub(crate) fn largest_in_pages(least: usize, most: usize, fits: impl Fn(usize) -> bool) -> usize {
    let context = |pages: usize| pages.saturating_mul(PAGE_TOKENS).clamp(least, most);
    context(largest(least / PAGE_TOKENS, most.div_ceil(PAGE_TOKENS), |pages| fits(context(pages))))
}

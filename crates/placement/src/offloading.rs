//! Places a model that its cards cannot hold with the wanted context.
//!
//! It first finds the least capacity that would do, and the lowest rung of each card's ladder with
//! that. Then it spends what can be spared on larger steps, a few more sequences and the expert cache.

use ninfer_engine::largest;
use ninfer_program::{Capacity, PAGE_TOKENS};

use crate::budget;
use crate::error::{Lack, Shortfall};
use crate::ladder::WeightKind;
use crate::machine::{Device, describe};
use crate::part::Part;
use crate::plan::{Placement, Stage, transit_bytes};
use crate::planner::{Request, largest_in_pages};

const MIB: u64 = 1 << 20;

/// The least tokens in a step. Each is tried only if nothing fits with the one before.
const LEAST_STEPS: [usize; 3] = [512, 256, 128];
/// A large step streams all host weights over the link once, so it should have much to compute.
const DENSE_STEP: usize = 2048;
/// A token uses few of the experts, so it takes more tokens to hide their upload.
const EXPERTS_STEP: usize = 4096;
/// Steps grow by this many tokens.
const STEP_UNIT: usize = 128;
/// A step's activations may displace weights from this part of a card.
const STEP_PART: u64 = 8;

/// The sequences and snapshots of a server, as there is room. Without a snapshot a hybrid model would
/// run each turn afresh. Each also stands for a sliding window.
pub(crate) const POOLS: [(usize, usize); 5] = [(1, 1), (2, 1), (3, 1), (4, 1), (4, 2)];
/// Those past the first may displace weights from this part of a card.
const POOL_PART: u64 = 16;

/// Each generated token pays for every dense weight that leaves. So the step and the pool may each add
/// only this part to the weights that must.
const DEFICIT_PART: u64 = 4;

/// Experts that are worth this many times the deficit leave, and the room that they free is their
/// cache. A cache keeps the experts in most use, where a layer on the card keeps its idle ones too.
const DEFICITS: u64 = 4;

pub(crate) struct Offloading<'a> {
    request: &'a Request<'a>,
    parts: Vec<Part>,
    host_free: u64,
    /// The context that weights make way for.
    context: usize,
}

/// The sizes that a capacity is made from.
#[derive(Clone, Copy)]
struct Sizes {
    context: usize,
    step: usize,
    /// A position in [`POOLS`].
    pool: usize,
}

/// What a card can spare for more than the least capacity.
struct Allowance {
    /// The largest step that it pays for.
    step: usize,
    /// The largest pool that it pays for.
    pool: usize,
    /// It grows smoothly with the card, so that a larger card never keeps fewer weights.
    bytes: u64,
}

impl<'a> Offloading<'a> {
    pub(crate) fn new(
        request: &'a Request<'a>,
        devices: &[Device],
        host_free: u64,
        context: usize,
    ) -> Self {
        let Request { program, config, .. } = request;
        let step = config.step_tokens.unwrap_or(LEAST_STEPS[0]);
        let expected = config.capacity_with(program, context, step, 1, 1);
        let parts = Part::split(program, 0, devices, config.tower_bytes, &expected, true);
        Self { request, parts, host_free, context }
    }

    pub(crate) fn place(&self) -> Result<Placement, Shortfall> {
        let (least, lowest) = self.least()?;
        let streams = self.parts.iter().zip(&lowest).any(|(part, &rung)| rung > part.table_rung());
        let (rungs, most) =
            if streams { self.streamed(least, &lowest) } else { self.unstreamed(least, &lowest) };

        let fits = |sizes| {
            let capacity = &self.capacity(sizes);
            let mut parts = self.parts.iter().zip(&rungs);
            parts.all(|(part, &rung)| part.bytes(rung, capacity) <= part.budget())
                && self.host_bytes(&rungs, capacity) <= self.host_budget()
        };
        let stepped = |units| Sizes { step: least.step + units * STEP_UNIT, ..least };
        let units = (most.step - least.step) / STEP_UNIT;
        let sizes = stepped(largest(0, units, |units| fits(stepped(units))));
        let pool = largest(0, most.pool, |pool| fits(Sizes { pool, ..sizes }));
        let capacity = self.capacity(Sizes { pool, ..sizes });

        let stages = self.parts.iter().zip(rungs).map(|(part, rung)| stage(part, rung, &capacity));
        Ok(Placement {
            capacity,
            stages: stages.collect(),
            overflow: None,
            is_context_short: capacity.context < self.request.wanted_context(),
        })
    }

    /// Its context, or else the largest that can be had, with the least of all else, and each
    /// part's lowest rung with that.
    fn least(&self) -> Result<(Sizes, Vec<usize>), Shortfall> {
        let config = &self.request.config;
        let context = *config.contexts().start();
        let mut steps =
            config.step_tokens.map_or(LEAST_STEPS.into(), |step| vec![step]).into_iter();
        let mut sizes = Sizes { context, step: steps.next().expect("there is one"), pool: 0 };
        while let Err(lack) = self.lowest_rungs(sizes) {
            sizes.step = steps.next().ok_or_else(|| self.shortfall(sizes, lack))?;
        }
        sizes.context = self.largest_context(sizes, self.context);
        Ok((sizes, self.lowest_rungs(sizes).expect("it has been found to fit")))
    }

    /// Up to `most`, given that the context of `sizes` fits.
    fn largest_context(&self, sizes: Sizes, most: usize) -> usize {
        largest_in_pages(sizes.context, most, |context| {
            self.lowest_rungs(Sizes { context, ..sizes }).is_ok()
        })
    }

    fn lowest_rungs(&self, sizes: Sizes) -> Result<Vec<usize>, Lack> {
        let capacity = &self.capacity(sizes);
        let lowest = |part: &Part| {
            part.lowest_rung(capacity, part.budget()).ok_or_else(|| {
                let ends = [part.table_rung(), part.ladder.top()];
                let [table, top] = ends.map(|rung| part.bytes(rung, capacity));
                Lack::Card {
                    number: part.device.number,
                    needed: table.min(top),
                    free: part.budget(),
                }
            })
        };
        let rungs = self.parts.iter().map(lowest).collect::<Result<Vec<_>, _>>()?;
        let (needed, free) = (self.host_bytes(&rungs, capacity), self.host_budget());
        if needed <= free { Ok(rungs) } else { Err(Lack::Host { needed, free }) }
    }

    /// The rungs, and the most that the sizes may grow to, if no more than embedding tables must leave.
    fn unstreamed(&self, least: Sizes, lowest: &[usize]) -> (Vec<usize>, Sizes) {
        let steps = self.parts.iter().map(|part| part.device.backend.preferred_step_tokens());
        let most = self.most(least, steps.min().unwrap_or(0));
        let capacity = &self.capacity(most);
        let rung = |part: &Part| {
            if part.bytes(0, capacity) <= part.budget() { 0 } else { part.table_rung() }
        };
        (self.within_host(lowest, self.parts.iter().map(rung), least, most), most)
    }

    /// The same if other weights must leave too.
    fn streamed(&self, least: Sizes, lowest: &[usize]) -> (Vec<usize>, Sizes) {
        let has_experts = self.parts.iter().any(|part| part.ladder.has_experts());
        let ample = self.most(least, if has_experts { EXPERTS_STEP } else { DENSE_STEP });
        let capacity = &self.capacity(least);
        let mut most = ample;
        let mut rungs = Vec::new();
        for part in &self.parts {
            let allowance = self.allowance(part, least, ample);
            most.step = most.step.min(allowance.step);
            most.pool = most.pool.min(allowance.pool);
            let budget = part.budget().saturating_sub(allowance.bytes);
            let mut rung = part.lowest_rung(capacity, budget).unwrap_or(part.ladder.top());
            if part.ladder.has_experts() {
                let deficit = part.bytes(part.table_rung(), capacity).saturating_sub(budget);
                let cached = part.ladder.rung_for_experts(DEFICITS.saturating_mul(deficit));
                // Every token reads all the other weights, so they leave only if they must.
                rung = rung.max(cached).min(part.ladder.top_of(WeightKind::Experts));
            }
            rungs.push(rung);
        }
        (self.within_host(lowest, rungs.into_iter(), least, most), most)
    }

    fn most(&self, least: Sizes, step: usize) -> Sizes {
        let step = self.request.config.step_tokens.unwrap_or(step).max(least.step);
        Sizes { step, pool: POOLS.len() - 1, ..least }
    }

    fn allowance(&self, part: &Part, least: Sizes, ample: Sizes) -> Allowance {
        let bytes = |sizes| part.bytes(part.ladder.top(), &self.capacity(sizes));
        let least_bytes = bytes(least);
        let extra = |sizes| bytes(sizes).saturating_sub(least_bytes);
        let affordable = if part.ladder.has_experts() {
            u64::MAX
        } else {
            let whole = part.bytes(part.table_rung(), &self.capacity(least));
            whole.saturating_sub(part.budget()) / DEFICIT_PART
        };

        // A short context bounds the step too.
        let [fewest, most] = [least, ample].map(|sizes| self.capacity(sizes).tokens as u64);
        let step_bytes = extra(Sizes { step: ample.step, ..least });
        let token_bytes = step_bytes.div_ceil((most - fewest).max(1)).max(1);
        let step_room = (part.budget() / STEP_PART).saturating_sub(fewest * token_bytes);
        let step_room = step_room.min(affordable);
        let step = if step_bytes <= step_room {
            ample.step
        } else {
            least.step + (step_room / token_bytes) as usize
        };

        // A second sequence is worth its price, since without it one reply keeps all others waiting.
        let second = extra(Sizes { pool: 1, ..least });
        let pool_room = (part.budget() / POOL_PART).min(affordable.max(second));
        let pool = largest(0, ample.pool, |pool| extra(Sizes { pool, ..least }) <= pool_room);
        let pool_bytes = extra(Sizes { pool: ample.pool, ..least });
        Allowance { step, pool, bytes: step_bytes.min(step_room) + pool_bytes.min(pool_room) }
    }

    /// Each part's rung, from its `lowest` up to the `wished` one, as far as the host has memory to
    /// spare. A quarter of that is not spared: the system, and a server's swap space, live on it.
    fn within_host(
        &self,
        lowest: &[usize],
        wished: impl Iterator<Item = usize>,
        least: Sizes,
        most: Sizes,
    ) -> Vec<usize> {
        let [least, most] = [least, most].map(|sizes| self.capacity(sizes));
        let usable = (self.host_free - self.host_free / 4).saturating_sub(self.request.swap_bytes);
        let mut spare = usable.saturating_sub(self.host_bytes(lowest, &most));
        let mut weights: u64 = self.parts.iter().map(|part| part.program.weight_bytes()).sum();
        let mut rungs = Vec::new();
        for ((part, &lowest), wished) in self.parts.iter().zip(lowest).zip(wished) {
            let own_weights = part.program.weight_bytes();
            let share = u128::from(spare) * u128::from(own_weights) / u128::from(weights.max(1));
            let lowest_bytes = part.host_bytes(lowest, &most);
            let extra = |rung| part.host_bytes(rung, &most).saturating_sub(lowest_bytes);
            let rung = largest(lowest, wished.max(lowest), |rung| u128::from(extra(rung)) <= share);
            // The first rungs that stream take more of the card than they free.
            let rung = if part.bytes(rung, &least) <= part.budget() { rung } else { lowest };
            spare -= extra(rung);
            weights -= own_weights;
            rungs.push(rung);
        }
        rungs
    }

    fn capacity(&self, Sizes { context, step, pool }: Sizes) -> Capacity {
        let (sequences, snapshots) = POOLS[pool];
        self.request.config.capacity_with(self.request.program, context, step, sequences, snapshots)
    }

    fn host_bytes(&self, rungs: &[usize], capacity: &Capacity) -> u64 {
        let transit = transit_bytes(self.parts.iter().map(|part| &part.program), capacity);
        let parts = self.parts.iter().zip(rungs);
        parts
            .map(|(part, &rung)| part.host_bytes(rung, capacity))
            .fold(transit, u64::saturating_add)
    }

    fn host_budget(&self) -> u64 {
        budget::of_host(self.host_free).saturating_sub(self.request.swap_bytes)
    }

    fn shortfall(&self, sizes: Sizes, lack: Lack) -> Shortfall {
        let capacity = &self.capacity(sizes);
        let shortest = Sizes { context: PAGE_TOKENS, ..sizes };
        let has_any = sizes.context > PAGE_TOKENS && self.lowest_rungs(shortest).is_ok();
        let whole = self.parts.iter().map(|part| part.bytes(0, capacity));
        Shortfall {
            devices: describe(self.parts.iter().map(|part| &part.device)),
            context: sizes.context,
            lack,
            total_bytes: whole.fold(0, u64::saturating_add),
            largest_context: has_any.then(|| self.largest_context(shortest, sizes.context)),
        }
    }
}

/// Gives all that is left of the card to the expert cache.
fn stage(part: &Part, rung: usize, capacity: &Capacity) -> Stage {
    let most = if part.ladder.weights(rung).experts > 0 { part.budget() / MIB } else { 0 };
    let fits = |mib| part.bytes_with_cache(rung, mib as u64 * MIB, capacity) <= part.budget();
    part.stage(rung, largest(0, most as usize, fits) as u64 * MIB, capacity)
}

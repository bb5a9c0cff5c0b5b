//! Places a model that is too large for devices which cannot offload: the processor runs its first
//! layers, as a stage of their own.
//!
//! They are the first because the embedding table then leaves too, which costs no speed, and the output
//! head, which every token reads in full, stays.

use std::sync::Arc;

use ninfer_engine::largest;
use ninfer_program::{Backend, Capacity, PAGE_TOKENS};

use crate::budget;
use crate::error::{Lack, Shortfall};
use crate::machine::{Device, describe, pinned_bytes};
use crate::offloading::POOLS;
use crate::part::Part;
use crate::plan::{Overflow, Placement, transit_bytes};
use crate::planner::{Request, largest_in_pages};

/// The processor's stage sets the pace of a prompt, and it gains nothing from longer steps.
const MOST_STEP: usize = 512;
/// Tried only if nothing fits with the usual step.
const LEAST_STEP: usize = 128;

pub(crate) struct Overflowing<'a> {
    request: &'a Request<'a>,
    devices: &'a [Device],
    /// Its free memory is the host's.
    processor: Device,
}

/// What decides how much memory a plan takes.
#[derive(Clone, Copy)]
struct Sizes {
    context: usize,
    step: usize,
    /// A position in [`POOLS`].
    pool: usize,
    /// The most [pieces](Part::new) that the processor may have.
    most_pieces: usize,
}

/// A model, cut between the processor and the devices.
struct Cut {
    /// The number of pieces that the processor has.
    pieces: usize,
    overflow: Option<Part>,
    parts: Vec<Part>,
}

impl<'a> Overflowing<'a> {
    pub(crate) fn new(
        request: &'a Request<'a>,
        devices: &'a [Device],
        processor: &Arc<dyn Backend>,
        host_bytes: u64,
    ) -> Self {
        let backend = processor.clone();
        let processor = Device { backend, number: 0, free_bytes: host_bytes, is_capped: false };
        Self { request, devices, processor }
    }

    /// With `context`, or else the largest that can be had.
    pub(crate) fn place(&self, context: usize) -> Result<Placement, Shortfall> {
        let mut sizes = self.least()?;
        // Devices with only the output head are of little use, so a usable context is enough to give
        // them a layer. That decides for a model whose layers cannot be parted.
        let with_a_layer = Sizes { most_pieces: sizes.most_pieces.saturating_sub(1), ..sizes };
        let usable = self.request.lesser_context();
        if self.shortest_overflow(Sizes { context: usable, ..with_a_layer }).is_ok() {
            sizes = with_a_layer;
        }
        sizes.context = self.largest_context(sizes, context);

        let mut cut = self.shortest_overflow(sizes).expect("it has been found to fit");
        // Without a second sequence, one of these slow replies would keep all others waiting.
        if cut.pieces > 0
            && let Ok(with_second) = self.shortest_overflow(Sizes { pool: 1, ..sizes })
        {
            (cut, sizes.pool) = (with_second, 1);
        }
        let fits = |pool| self.check(&cut, &self.capacity(Sizes { pool, ..sizes })).is_ok();
        let pool = largest(sizes.pool, POOLS.len() - 1, fits);
        let capacity = self.capacity(Sizes { pool, ..sizes });

        let overflow = cut.overflow.map(|part| Overflow {
            bytes: part.bytes(0, &capacity),
            weights: part.ladder.weights(part.ladder.top()),
            layers: part.layers.len(),
            backend: part.device.backend,
            program: part.program,
        });
        Ok(Placement {
            capacity,
            stages: cut.parts.iter().map(|part| part.stage(0, 0, &capacity)).collect(),
            overflow,
            is_context_short: capacity.context < self.request.wanted_context(),
        })
    }

    /// The least context that would do, with the usual step if that fits.
    fn least(&self) -> Result<Sizes, Shortfall> {
        let Request { program, config, .. } = self.request;
        let steps = self.devices.iter().map(|device| device.backend.preferred_step_tokens());
        let usual = Sizes {
            context: *config.contexts().start(),
            step: config.step_tokens.unwrap_or(steps.fold(MOST_STEP, usize::min)),
            pool: 0,
            most_pieces: program.cuts().len(),
        };
        if self.shortest_overflow(usual).is_ok() {
            return Ok(usual);
        }
        let small = Sizes { step: config.step_tokens.unwrap_or(LEAST_STEP), ..usual };
        self.shortest_overflow(small).map(|_| small).map_err(|lack| self.shortfall(small, lack))
    }

    /// Up to `most`, given that the context of `sizes` fits.
    fn largest_context(&self, sizes: Sizes, most: usize) -> usize {
        largest_in_pages(sizes.context, most, |context| {
            self.shortest_overflow(Sizes { context, ..sizes }).is_ok()
        })
    }

    /// The cut that gives the processor the fewest layers.
    fn shortest_overflow(&self, sizes: Sizes) -> Result<Cut, Lack> {
        let capacity = &self.capacity(sizes);
        let is_too_few = |pieces| check_devices(&self.cut(pieces, capacity), capacity).is_err();
        let pieces = if is_too_few(0) { 1 + largest(0, sizes.most_pieces, is_too_few) } else { 0 };
        let cut = self.cut(pieces.min(sizes.most_pieces), capacity);
        self.check(&cut, capacity).map(|()| cut)
    }

    fn cut(&self, pieces: usize, capacity: &Capacity) -> Cut {
        let Request { program, config, .. } = self.request;
        Cut {
            pieces,
            overflow: (pieces > 0).then(|| Part::new(program, 0..pieces, &self.processor)),
            parts: Part::split(program, pieces, self.devices, config.tower_bytes, capacity, false),
        }
    }

    fn check(&self, cut: &Cut, capacity: &Capacity) -> Result<(), Lack> {
        check_devices(cut, capacity)?;
        let programs = cut.overflow.iter().chain(&cut.parts).map(|part| &part.program);
        let own = cut.overflow.as_ref().map_or(0, |part| part.bytes(0, capacity));
        let needed = own.saturating_add(transit_bytes(programs, capacity));
        let pinned = pinned_bytes(cut.parts.iter().map(|it| (&it.device, it.bytes(0, capacity))));
        let free = budget::of_host(self.processor.free_bytes).saturating_sub(pinned);
        if needed <= free { Ok(()) } else { Err(Lack::Host { needed, free }) }
    }

    fn capacity(&self, Sizes { context, step, pool, .. }: Sizes) -> Capacity {
        let (sequences, snapshots) = POOLS[pool];
        self.request.config.capacity_with(self.request.program, context, step, sequences, snapshots)
    }

    fn shortfall(&self, sizes: Sizes, lack: Lack) -> Shortfall {
        let capacity = &self.capacity(sizes);
        let shortest = Sizes { context: PAGE_TOKENS, ..sizes };
        let has_any = sizes.context > PAGE_TOKENS && self.shortest_overflow(shortest).is_ok();
        let whole = self.cut(0, capacity).parts.into_iter().map(|part| part.bytes(0, capacity));
        Shortfall {
            devices: describe(self.devices),
            context: sizes.context,
            lack,
            total_bytes: whole.fold(0, u64::saturating_add),
            largest_context: has_any.then(|| self.largest_context(shortest, sizes.context)),
        }
    }
}

fn check_devices(cut: &Cut, capacity: &Capacity) -> Result<(), Lack> {
    cut.parts.iter().try_for_each(|part| {
        let (number, needed, free) = (part.device.number, part.bytes(0, capacity), part.budget());
        if needed <= free { Ok(()) } else { Err(Lack::Card { number, needed, free }) }
    })
}

//! A run of a model's layers on one device, before it is decided which of its weights stay there.

use std::ops::Range;

use ninfer_engine::largest;
use ninfer_program::{Capacity, Op, Program};

use crate::budget;
use crate::ladder::{Ladder, WeightKind};
use crate::machine::Device;
use crate::plan::Stage;

pub(crate) struct Part {
    pub(crate) device: Device,
    pub(crate) program: Program,
    pub(crate) ladder: Ladder,
    pub(crate) layers: Range<usize>,
    /// What else will be loaded on the device.
    tower_bytes: u64,
}

impl Part {
    /// The `pieces` of `program` on `device`. A piece lies between two of its cuts, so it is a layer, or
    /// layers that cannot be parted, or the output head, which is the last.
    pub(crate) fn new(program: &Program, pieces: Range<usize>, device: &Device) -> Self {
        let cuts = program.cuts();
        let layers_before = |piece: usize| {
            let end = cuts[..piece.min(cuts.len())].last().map_or(0, |&cut| cut);
            let is_mixer = |op: &&Op| matches!(op, Op::Attention(_) | Op::DeltaNet(_));
            program.ops()[..end].iter().filter(is_mixer).count()
        };
        let inner = [pieces.start, pieces.end].into_iter().filter(|&at| 0 < at && at <= cuts.len());
        let at: Vec<_> = inner.map(|at| cuts[at - 1]).collect();
        let layers = layers_before(pieces.start)..layers_before(pieces.end);
        let program = program.stages(&at).swap_remove(usize::from(pieces.start > 0));
        Self {
            device: device.clone(),
            ladder: Ladder::new(&program),
            program,
            layers,
            tower_bytes: 0,
        }
    }

    /// Cuts `program`, from piece `start` on, so that each device is as nearly as full as the others,
    /// with `capacity`. The first also holds the tower. With `tables_leave`, embedding tables weigh nothing.
    pub(crate) fn split(
        program: &Program,
        mut start: usize,
        devices: &[Device],
        tower_bytes: u64,
        capacity: &Capacity,
        tables_leave: bool,
    ) -> Vec<Self> {
        let end = program.cuts().len() + 1;
        let part = |index: usize, pieces: Range<usize>| Self {
            tower_bytes: if index == 0 { tower_bytes } else { 0 },
            ..Self::new(program, pieces, &devices[index])
        };
        let devices = &devices[..devices.len().min(end - start)];
        let mut parts = Vec::new();
        for index in 0..devices.len() - 1 {
            let later = &devices[index + 1..];
            // How full this device is, and how full the later ones are together.
            let loads = |cut: usize| {
                let load = |part: Self, free: u64| {
                    let rung = if tables_leave { part.table_rung() } else { 0 };
                    part.bytes(rung, capacity) as f64 / free as f64
                };
                let later_free = later.iter().map(|device| device.free_bytes).sum();
                let own = load(part(index, start..cut), devices[index].free_bytes);
                (own, load(part(index + 1, cut..end), later_free))
            };
            let last = end - later.len();
            let below = largest(start + 1, last, |cut| {
                let (own, others) = loads(cut);
                own <= others
            });
            let above = last.min(below + 1);
            let cut = if loads(above).0 < loads(below).1 { above } else { below };
            parts.push(part(index, start..cut));
            start = cut;
        }
        parts.push(part(devices.len() - 1, start..end));
        parts
    }

    /// What it may take of its device.
    pub(crate) fn budget(&self) -> u64 {
        budget::of_device(&self.device)
    }

    /// The rung on which only the embedding table has left, if it can.
    pub(crate) fn table_rung(&self) -> usize {
        self.ladder.top_of(WeightKind::Embedding)
    }

    /// What it takes of the device on a rung, with the least expert cache.
    pub(crate) fn bytes(&self, rung: usize, capacity: &Capacity) -> u64 {
        self.bytes_with_cache(rung, 0, capacity)
    }

    pub(crate) fn bytes_with_cache(&self, rung: usize, cache: u64, capacity: &Capacity) -> u64 {
        let bytes = self.device.backend.footprint(&self.on_rung(rung, cache), capacity);
        bytes.saturating_add(self.tower_bytes)
    }

    pub(crate) fn host_bytes(&self, rung: usize, capacity: &Capacity) -> u64 {
        self.device.backend.host_footprint(&self.on_rung(rung, 0), capacity)
    }

    /// The lowest rung on which it takes no more than `budget`.
    pub(crate) fn lowest_rung(&self, capacity: &Capacity, budget: u64) -> Option<usize> {
        let fits = |rung| self.bytes(rung, capacity) <= budget;
        let (table, top) = (self.table_rung(), self.ladder.top());
        // The next few rungs take more than these two, for the buffers that weights stream through.
        let unstreamed = [0, table].into_iter().find(|&rung| fits(rung));
        unstreamed.or_else(|| fits(top).then(|| 1 + largest(table, top - 1, |rung| !fits(rung))))
    }

    pub(crate) fn stage(&self, rung: usize, expert_cache: u64, capacity: &Capacity) -> Stage {
        let host_weights = self.ladder.weights(rung);
        Stage {
            device: self.device.clone(),
            program: self.on_rung(rung, expert_cache),
            layers: self.layers.clone(),
            bytes: self.bytes_with_cache(rung, expert_cache, capacity),
            tower_bytes: self.tower_bytes,
            host_bytes: self.host_bytes(rung, capacity),
            host_weights,
            expert_cache_bytes: expert_cache.min(host_weights.experts),
        }
    }

    fn on_rung(&self, rung: usize, expert_cache_bytes: u64) -> Program {
        self.program.with_offload(self.ladder.offload(rung, expert_cache_bytes))
    }
}

//! What the planner has chosen: how to say it, and how to load it.

use std::ops::Range;
use std::sync::Arc;

use indicatif::HumanBytes;
use ninfer_program::{Backend, Capacity, Error, Executor, Program};

use crate::Pipeline;
use crate::ladder::HostWeights;
use crate::machine::{Device, describe};

/// Where each part of a model lives.
#[derive(Clone)]
pub struct Placement {
    /// What every stage is loaded with.
    pub capacity: Capacity,
    /// One for each device that is used, in the order of the layers.
    pub stages: Vec<Stage>,
    /// The layers before those, if the processor runs any.
    pub overflow: Option<Overflow>,
    /// Whether the context falls short of the one that is kept before the last weights.
    pub is_context_short: bool,
}

/// What one device holds.
#[derive(Clone)]
pub struct Stage {
    /// The device.
    pub device: Device,
    /// Its ops, with their [offload](Program::offload).
    pub program: Program,
    /// The layers that those make up. The last stage also has the output head.
    pub layers: Range<usize>,
    /// What it takes of the device in all.
    pub bytes: u64,
    /// The vision tower's part of that.
    pub tower_bytes: u64,
    /// The expert cache's part of that.
    pub expert_cache_bytes: u64,
    /// What it takes of the host beside.
    pub host_bytes: u64,
    /// The weights that are there.
    pub host_weights: HostWeights,
}

/// A model's first layers, as a stage on the processor.
#[derive(Clone)]
pub struct Overflow {
    /// What runs them.
    pub backend: Arc<dyn Backend>,
    /// Their ops, and the embedding's.
    pub program: Program,
    /// How many they are.
    pub layers: usize,
    /// What they take of the host, with their KV cache and state.
    pub bytes: u64,
    /// Their weights.
    pub weights: HostWeights,
}

impl Placement {
    /// The devices, and the processor if it runs layers, for people.
    pub fn description(&self) -> String {
        let devices = describe(self.stages.iter().map(|stage| &stage.device));
        match &self.overflow {
            Some(overflow) => format!("{devices} and {}", overflow.backend.description()),
            None => devices,
        }
    }

    /// Every stage's program with its back end, in the order that they run.
    pub fn programs(&self) -> impl Iterator<Item = (&dyn Backend, &Program)> {
        let overflow = self.overflow.iter().map(|it| (&*it.backend, &it.program));
        overflow.chain(self.stages.iter().map(|stage| (&*stage.device.backend, &stage.program)))
    }

    /// What it takes of all devices.
    pub fn bytes(&self) -> u64 {
        self.sum(|stage| stage.bytes)
    }

    /// What it takes of the host beside.
    pub fn host_bytes(&self) -> u64 {
        let transit = transit_bytes(self.programs().map(|(_, program)| program), &self.capacity);
        let overflow = self.overflow.as_ref().map_or(0, |overflow| overflow.bytes);
        self.sum(|stage| stage.host_bytes) + overflow + transit
    }

    /// The weights in host memory, of all stages.
    pub fn host_weights(&self) -> HostWeights {
        // Only devices that cannot offload have an overflow.
        if let Some(overflow) = &self.overflow {
            return overflow.weights;
        }
        HostWeights {
            embedding: self.sum(|stage| stage.host_weights.embedding),
            experts: self.sum(|stage| stage.host_weights.experts),
            expert_layers: self.stages.iter().map(|stage| stage.host_weights.expert_layers).sum(),
            mlps: self.sum(|stage| stage.host_weights.mlps),
            projections: self.sum(|stage| stage.host_weights.projections),
        }
    }

    /// Whether the devices hold all the weights that matter to speed, and the wanted context.
    pub fn is_whole(&self) -> bool {
        !self.is_context_short && self.host_weights().streamed() == 0
    }

    /// Whether one device holds everything, so that there was nothing to decide.
    pub fn is_plain(&self) -> bool {
        self.stages.len() == 1 && self.host_weights() == HostWeights::default()
    }

    /// One line on what the devices hold, and one on what the host does.
    pub fn summary(&self) -> [String; 2] {
        let Capacity { context, tokens, .. } = self.capacity;
        let is_split = self.programs().count() > 1;
        let stages: Vec<_> = self.stages.iter().map(|stage| stage.summary(is_split)).collect();
        let devices = stages.join("; ");
        [format!("{devices}; {context} tokens of context, {tokens} in a step"), self.host_summary()]
    }

    /// Reads the weights. `progress` is given the bytes of each stage's matrices as they are done.
    pub fn load(&self, progress: &(dyn Fn(u64) + Sync)) -> Result<Box<dyn Executor>, Error> {
        let stages: Vec<_> = self.programs().collect();
        match stages[..] {
            [(backend, program)] => backend.load(program, &self.capacity, progress),
            _ => Ok(Box::new(Pipeline::load(&stages, &self.capacity, progress)?)),
        }
    }

    /// The weights that no card has room for, even in a cache.
    pub fn absent_bytes(&self) -> u64 {
        self.host_weights().streamed() - self.sum(|stage| stage.expert_cache_bytes)
    }

    fn host_summary(&self) -> String {
        let HostWeights { embedding, experts, expert_layers, mlps, projections } =
            self.host_weights();
        let layers = self.stages.last().map_or(0, |stage| stage.layers.end);
        if let Some(overflow) = &self.overflow {
            return format!(
                "host memory: {} for the embedding table and {} of {layers} layers, which the \
                 processor runs",
                HumanBytes(self.host_bytes()),
                overflow.layers
            );
        }
        let kinds = [
            (embedding, "the embedding table".into()),
            (experts, format!("the experts of {expert_layers} of {layers} layers")),
            (mlps, format!("{} of MLPs", HumanBytes(mlps))),
            (projections, format!("{} of other projections", HumanBytes(projections))),
        ];
        match list(kinds) {
            Some(weights) => {
                format!("host memory: {} for {weights}", HumanBytes(self.host_bytes()))
            }
            None => "host memory: no weights are offloaded".into(),
        }
    }

    fn sum(&self, bytes: impl Fn(&Stage) -> u64) -> u64 {
        self.stages.iter().map(bytes).sum()
    }
}

impl Stage {
    /// The packed size of the weights that stay on the device.
    pub fn resident_bytes(&self) -> u64 {
        self.program.weight_bytes() - self.host_weights.embedding - self.host_weights.streamed()
    }

    fn summary(&self, is_split: bool) -> String {
        let layers = match self.layers.len() {
            _ if !is_split => String::new(),
            0 => " (the output head)".into(),
            1 => " (1 layer)".into(),
            count => format!(" ({count} layers)"),
        };
        let parts = [
            (self.resident_bytes(), "of weights"),
            (self.expert_cache_bytes, "of cached experts"),
            (self.tower_bytes, "for the vision tower"),
        ];
        let parts =
            list(parts.map(|(bytes, what)| (bytes, format!("{} {what}", HumanBytes(bytes)))));
        let parts = parts.map(|parts| format!(", with {parts}")).unwrap_or_default();
        format!("device {}{layers}: {}{parts}", self.device.number, HumanBytes(self.bytes))
    }
}

/// The host memory for the rows that pass from stage to stage.
pub(crate) fn transit_bytes<'a>(
    stages: impl Iterator<Item = &'a Program>,
    capacity: &Capacity,
) -> u64 {
    let stages: Vec<_> = stages.collect();
    if stages.len() > 1 { Pipeline::host_footprint(&stages, capacity) } else { 0 }
}

/// `a, b and c`, of the items that have any bytes.
fn list<const N: usize>(items: [(u64, String); N]) -> Option<String> {
    let mut items: Vec<_> = items.into_iter().filter(|item| item.0 > 0).map(|it| it.1).collect();
    let last = items.pop()?;
    Some(if items.is_empty() { last } else { format!("{} and {last}", items.join(", ")) })
}

//! The memory that a model may be placed in.

use std::cell::LazyCell;
use std::sync::Arc;

use ninfer_program::{Backend, Error};

use crate::budget;

/// A device, and what a model may take of it.
#[derive(Clone)]
pub struct Device {
    /// Gives the footprints, and later loads.
    pub backend: Arc<dyn Backend>,
    /// Its number among the cards, for messages.
    pub number: usize,
    /// Its free memory. A card that is listed twice must give each entry a share.
    pub free_bytes: u64,
    /// Whether the user has said how much may be taken, so that none of it need be left.
    pub is_capped: bool,
}

/// A card that is opened when a plan first wants it; `None` if it turns out to be unusable.
pub type SpareCard = LazyCell<Option<Device>, Box<dyn FnOnce() -> Option<Device>>>;

/// All that a plan knows of a machine.
pub struct Machine {
    /// The model is split over these, in order. There is at least one, and all are of one back end.
    pub devices: Vec<Device>,
    /// These are added in order, for as long as the model does not fit. If there are any, a plan may
    /// also reorder all the cards, and leave out a busy one.
    pub spare_cards: Vec<SpareCard>,
    /// Takes the place of all those for a model that they cannot run or have no room for.
    pub stand_in: Option<Device>,
    /// Computes from host memory, and runs the layers that devices which cannot offload have no room for.
    pub processor: Option<Arc<dyn Backend>>,
    /// The host's free memory.
    pub host_bytes: u64,
}

impl Device {
    /// Device number 0, with all that is free on it now.
    pub fn new(backend: Arc<dyn Backend>) -> Result<Self, Error> {
        Ok(Self { free_bytes: backend.free_memory()?, backend, number: 0, is_capped: false })
    }
}

impl Machine {
    /// One without spare cards, a stand-in or a processor.
    pub fn new(devices: Vec<Device>, host_bytes: u64) -> Self {
        Self { devices, spare_cards: Vec::new(), stand_in: None, processor: None, host_bytes }
    }

    /// The same host and processor with only `devices`.
    #[must_use]
    pub fn with_only(&self, devices: Vec<Device>) -> Self {
        Self { processor: self.processor.clone(), ..Self::new(devices, self.host_bytes) }
    }

    /// Whether a model that is too large for its devices can have weights in host memory.
    pub fn can_use_host(&self) -> bool {
        self.backend().can_offload() || self.overflow_backend().is_some()
    }

    /// The processor, unless the devices can have all the host's memory themselves.
    pub(crate) fn overflow_backend(&self) -> Option<&Arc<dyn Backend>> {
        let has_more = pinned_bytes(self.devices.iter().map(|it| (it, it.free_bytes)))
            < budget::of_host(self.host_bytes);
        self.processor.as_ref().filter(|_| has_more)
    }

    /// The back end of its first device.
    pub fn backend(&self) -> &dyn Backend {
        &*self.devices[0].backend
    }

    /// Its devices, for people.
    pub fn description(&self) -> String {
        describe(&self.devices)
    }

    /// The free memory of all its devices.
    pub fn free_bytes(&self) -> u64 {
        self.devices.iter().map(|device| device.free_bytes).sum()
    }
}

/// Of so many bytes on each device, those that are the host's memory too.
pub(crate) fn pinned_bytes<'a>(taken: impl Iterator<Item = (&'a Device, u64)>) -> u64 {
    let pinned = taken.filter(|(device, _)| device.backend.pins_host_memory());
    pinned.map(|(_, bytes)| bytes).fold(0, u64::saturating_add)
}

pub(crate) fn describe<'a>(devices: impl IntoIterator<Item = &'a Device>) -> String {
    let names: Vec<_> = devices.into_iter().map(|device| device.backend.description()).collect();
    names.join(" and ")
}

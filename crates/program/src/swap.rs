//! Host memory for cached pages and state slots that the device has no room for.

/// Numbers of places in host memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SwapSpace {
    /// Places for a KV page.
    pub pages: usize,
    /// Places for a state slot, with its journal.
    pub slots: usize,
}

/// The host memory that one place takes, the back end's padding included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SwapBytes {
    /// A place for a KV page.
    pub page: u64,
    /// A place for a state slot; zero unless the model is recurrent.
    pub slot: u64,
}

/// What a [`Transfer`] copies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Stored {
    /// One page number's part of every attention op.
    Page,
    /// One slot number's part of every delta-net op.
    Slot,
}

/// Which way a [`Transfer`] copies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the device to the host.
    Out,
    /// From the host to the device.
    In,
}

/// A copy between a page or slot and a place in host memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transfer {
    /// A page or a slot.
    pub stored: Stored,
    /// Which way.
    pub direction: Direction,
    /// The page or slot number.
    pub device: u32,
    /// The place's number, among those of its kind.
    pub host: u32,
}

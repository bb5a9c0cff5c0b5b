//! Addresses on the card.

use bytemuck::{Pod, Zeroable};

/// An address on the card.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Ptr(pub(crate) u64);

impl Ptr {
    pub(crate) const NULL: Self = Self(0);

    pub(crate) fn offset(self, bytes: usize) -> Self {
        Self(self.0.saturating_add(bytes as u64))
    }
}

/// `View` of common.cuh: the single-precision rows of a buffer, from some column on.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct View {
    pub(crate) first: Ptr,
    /// Values from one row to the next.
    pub(crate) stride: u64,
}

impl View {
    pub(crate) fn starting_at_row(self, row: usize) -> Self {
        Self { first: self.first.offset(4 * row * self.stride as usize), ..self }
    }
}

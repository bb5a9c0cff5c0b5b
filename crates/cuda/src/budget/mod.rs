//! How much of a card, and of pinned memory, the process may take.
//!
//! `account` gathers the figures. What follows from them is decided by pure functions in the rest.

mod account;
mod paging;
mod pinning;
mod room;
mod usage;

pub(crate) use account::{CardAccount, DriverShare};
pub(crate) use paging::{SINK_BYTES, check_paging};
pub(crate) use pinning::PinGrant;
pub(crate) use usage::estimated_context_bytes;

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

//! The ops that read no weight matrix.

mod attention;
mod delta_net;
mod gather;
mod rotor;
mod select;

pub(crate) use attention::{attention, parts_wanted};
pub(crate) use delta_net::{Slots, delta_net};
pub(crate) use gather::gather;
pub(crate) use select::Selector;

//! The ops that read no weight matrix.

mod attention;
mod delta_net;
mod feed;
mod gather;
mod gelu;
mod norm;
mod rotor;
mod select;

pub(crate) use attention::{attention, cache, parts_wanted};
pub(crate) use delta_net::{Slots, delta_net};
pub(crate) use feed::feed;
pub(crate) use gather::gather;
pub(crate) use gelu::gelu;
pub(crate) use norm::norm;
pub(crate) use select::Selector;

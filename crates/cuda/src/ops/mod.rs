//! The ops that read no weight matrix.

mod attention;
mod delta_net;
mod gather;
mod gelu;
mod host_rows;
mod load_embeds;
mod norm;
mod permute;
mod rope;

pub(crate) use attention::{attention, kv_cache, split_targets};
pub(crate) use delta_net::{StateSlots, delta_net};
pub(crate) use gather::gather;
pub(crate) use gelu::gelu;
pub(crate) use host_rows::HostRows;
pub(crate) use load_embeds::load_embeds;
pub(crate) use norm::norm;
pub(crate) use permute::permute;

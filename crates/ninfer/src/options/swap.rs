//! Swap space: host memory for what the card's cache has no room for.

use clap::Args;
use indicatif::HumanBytes;
use ninfer_engine::{Engine, SwapConfig, SwapReservation};
use ninfer_host::free_host_memory;
use ninfer_program::{PAGE_TOKENS, SwapSpace};
use tracing::{info, warn};

use super::parse::within;

#[derive(Args)]
#[command(next_help_heading = "Context")]
pub(crate) struct SwapOptions {
    /// Host memory for cached tokens that the card has no room for [default: 8192, or a quarter of what is free]
    #[arg(long, value_name = "N", value_parser = within(0..=1u64 << 22))]
    host_kv_mib: Option<u64>,
    /// Snapshots of a hybrid model's state in host memory [default: 8, or what an eighth of it holds]
    #[arg(long, value_name = "N", value_parser = within(0..=4096usize))]
    host_state_slots: Option<usize>,
}

impl SwapOptions {
    /// What the flags ask for.
    pub(crate) fn config(&self) -> SwapConfig {
        let kv_bytes = self.host_kv_mib.map(|mib| mib << 20);
        SwapConfig { kv_bytes, snapshots: self.host_state_slots, free_host_bytes: 0 }
    }

    /// Without `reuses_prefixes`, only what the flags ask for is set aside, and it serves
    /// pre-empted replies. The defaults are shares of what offloaded weights have left.
    pub(crate) fn reserve(&self, engine: &mut Engine, reuses_prefixes: bool) {
        let free_host_bytes = if reuses_prefixes { free_host_memory() } else { 0 };
        let config = SwapConfig { free_host_bytes, ..self.config() };
        match config.reserve(engine) {
            Some(reservation) => announce(&reservation),
            None if self.host_kv_mib > Some(0) || self.host_state_slots > Some(0) => {
                warn!(
                    "the cache, or a part of it, is in host memory already; --kv-capacity sets its size"
                );
            }
            None => {}
        }
    }
}

fn announce(reservation: &SwapReservation) {
    let SwapReservation { wanted, granted, unit } = *reservation;
    let describe = |space: SwapSpace| {
        let bytes = HumanBytes(reservation.bytes(space));
        let snapshots = (unit.slot > 0).then(|| format!(" and {} snapshots", space.slots));
        let window_tokens = space.window_pages * PAGE_TOKENS;
        let windows = (unit.window_page > 0)
            .then(|| format!(", {window_tokens} in the sliding-window layers"));
        let others: String = windows.into_iter().chain(snapshots).collect();
        format!("{} tokens{others} ({bytes})", space.pages * PAGE_TOKENS)
    };
    if granted != wanted {
        warn!(
            "host memory could be had for only {} of {}; see --host-kv-mib",
            describe(granted),
            describe(wanted)
        );
    } else if granted != SwapSpace::default() {
        info!("host memory keeps {}", describe(granted));
    }
}

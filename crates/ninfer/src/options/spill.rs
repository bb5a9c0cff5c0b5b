//! Host memory for what the card's cache has no room for.

use anyhow::Result;
use clap::Args;
use indicatif::HumanBytes;
use ninfer_host::free_host_memory;
use ninfer_program::{PAGE_TOKENS, SwapSpace};
use tracing::{info, warn};

use super::parse::within;
use crate::load::Loaded;

const DEFAULT_BYTES: u64 = 8 << 30;
const DEFAULT_SLOTS: u64 = 8;
/// By default the host keeps at most this many times the device's pool.
const DEFAULT_POOLS: u64 = 16;

#[derive(Args)]
#[command(next_help_heading = "Context")]
pub(crate) struct SpillOptions {
    /// Host memory for cached tokens that the card has no room for [default: 8192, or a quarter of what is free]
    #[arg(long, value_name = "N", value_parser = within(0..=1u64 << 22))]
    host_kv_mib: Option<u64>,
    /// Snapshots of a hybrid model's state in host memory [default: 8, or what an eighth of it holds]
    #[arg(long, value_name = "N", value_parser = within(0..=4096u64))]
    host_state_slots: Option<u64>,
}

impl SpillOptions {
    /// Without `reuse`, only what the flags ask for is set aside, and it serves pre-empted replies.
    pub(crate) fn reserve(&self, loaded: &mut Loaded, reuse: bool) -> Result<()> {
        let (capacity, slot_bytes) = (*loaded.engine.capacity(), loaded.program.slot_bytes());
        let page_bytes = (loaded.program.kv_token_bytes(capacity.kv) * PAGE_TOKENS as u64).max(1);
        // Pinned memory is lost to other programs, so the defaults leave them most of it.
        let free = if reuse { free_host_memory() } else { 0 };
        let pages = match self.host_kv_mib {
            Some(mib) => (mib << 20) / page_bytes,
            None => (DEFAULT_BYTES.min(free / 4) / page_bytes)
                .min(DEFAULT_POOLS * capacity.pages as u64),
        };
        let slots = match (free / 8).checked_div(slot_bytes) {
            Some(fitting) => self.host_state_slots.unwrap_or(DEFAULT_SLOTS.min(fitting)),
            None => 0,
        };
        let wanted = SwapSpace { pages: pages as usize, slots: slots as usize };
        if wanted == SwapSpace::default() {
            return Ok(());
        }

        let describe = |SwapSpace { pages, slots }| {
            let bytes = HumanBytes(pages as u64 * page_bytes + slots as u64 * slot_bytes);
            let snapshots = (slot_bytes > 0).then(|| format!(" and {slots} snapshots"));
            format!("{} tokens{} ({bytes})", pages * PAGE_TOKENS, snapshots.unwrap_or_default())
        };
        match loaded.engine.reserve_swap(wanted) {
            Some(granted) if granted == wanted => info!("host memory keeps {}", describe(granted)),
            Some(granted) => warn!(
                "host memory could be had for only {} of {}; see --host-kv-mib",
                describe(granted),
                describe(wanted)
            ),
            None if self.host_kv_mib.or(self.host_state_slots).is_some() => {
                warn!("this device's cache is in host memory already; --kv-capacity sets its size");
            }
            None => {}
        }
        Ok(())
    }
}

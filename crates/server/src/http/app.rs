//! What every route can reach.

use std::sync::Arc;

use tokio::sync::Semaphore;

use super::blocking::BlockingPools;
use crate::dialects::responses::ResponseStore;
use crate::metrics::Metrics;
use crate::prepare::Preparer;
use crate::settings::ServerSettings;
use crate::worker::EngineWorker;

pub(super) struct App {
    pub(super) preparer: Arc<Preparer>,
    pub(super) worker: EngineWorker,
    pub(super) metrics: Arc<Metrics>,
    pub(super) store: Arc<ResponseStore>,
    /// A permit for each request that may run or wait.
    pub(super) request_permits: Arc<Semaphore>,
    /// As many again for requests that download, so that stalled sites cannot fill the queue.
    pub(super) download_permits: Arc<Semaphore>,
    /// A permit for each byte of bodies and media files that may be in memory.
    pub(super) body_bytes: Arc<Semaphore>,
    /// The same for decoded pictures.
    pub(super) pixel_bytes: Arc<Semaphore>,
    pub(super) pools: BlockingPools,
    /// The replies that can run at once.
    pub(super) concurrency: usize,
    /// When the server started, in seconds since 1970.
    pub(super) created: u64,
}

impl App {
    pub(super) fn settings(&self) -> &ServerSettings {
        &self.preparer.settings
    }
}

//! What every route can reach.

use std::sync::Arc;

use tokio::sync::Semaphore;

use super::lanes::Lanes;
use crate::dialects::responses::Store;
use crate::metrics::Metrics;
use crate::prepare::Preparer;
use crate::settings::Settings;
use crate::worker::EngineWorker;

pub(super) struct App {
    pub(super) preparer: Arc<Preparer>,
    pub(super) worker: EngineWorker,
    pub(super) metrics: Arc<Metrics>,
    pub(super) store: Arc<Store>,
    /// One for each request that may run or wait.
    pub(super) places: Arc<Semaphore>,
    /// As many again for requests that download, so that stalled sites cannot fill the queue.
    pub(super) download_places: Arc<Semaphore>,
    /// One for each byte of bodies and media files that may be in memory.
    pub(super) body_bytes: Arc<Semaphore>,
    /// The same for decoded pictures.
    pub(super) pixel_bytes: Arc<Semaphore>,
    pub(super) lanes: Lanes,
    /// The replies that can run at once.
    pub(super) concurrency: usize,
    pub(super) created: u64,
}

impl App {
    pub(super) fn settings(&self) -> &Settings {
        &self.preparer.settings
    }
}

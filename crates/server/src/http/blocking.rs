//! Blocking work, away from the thread that carries tokens. Each kind has its own threads, so that
//! a stalled download or a long video never delays a request that has none.

use std::sync::Arc;

use tokio::sync::{Semaphore, oneshot};

use crate::error::{ApiError, Result};
use crate::request::Cancelled;

/// Threads that parse, render and tokenise. They bound the memory that this takes, too.
const TEXT_THREADS: usize = 4;
const DOWNLOAD_THREADS: usize = 16;

pub(super) struct BlockingPools {
    pub(super) text: BlockingPool,
    pub(super) downloads: BlockingPool,
    /// Reads inline media, and decodes pictures.
    pub(super) media: BlockingPool,
}

impl BlockingPools {
    pub(super) fn new(media_threads: usize) -> Self {
        Self {
            text: BlockingPool::new(TEXT_THREADS),
            downloads: BlockingPool::new(DOWNLOAD_THREADS),
            media: BlockingPool::new(media_threads),
        }
    }
}

/// A bounded share of the runtime's blocking threads.
pub(super) struct BlockingPool(Arc<Semaphore>);

impl BlockingPool {
    fn new(threads: usize) -> Self {
        Self(Arc::new(Semaphore::new(threads)))
    }

    /// Runs `work` in its turn. Its argument tells whether the caller has stopped waiting.
    pub(super) async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(Cancelled<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let permit = self.0.clone().acquire_owned().await.expect("it is never closed");
        let (sender, receiver) = oneshot::channel();
        tokio::task::spawn_blocking(move || {
            let result = work(&|| sender.is_closed());
            let _ = sender.send(result);
            drop(permit);
        });
        receiver
            .await
            .map_err(|_| ApiError::Internal("the request could not be prepared".into()))?
    }
}

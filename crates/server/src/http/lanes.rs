//! Blocking work, away from the thread that carries tokens. Each kind has its own threads, so that
//! a stalled download or a long video never delays a request that has none.

use std::sync::Arc;

use tokio::sync::{Semaphore, oneshot};

use crate::error::{ApiError, Result};

/// Threads that parse, render and tokenise. They bound the memory that this takes, too.
const TEXT_THREADS: usize = 4;
const DOWNLOAD_THREADS: usize = 16;

pub(super) struct Lanes {
    pub(super) text: Lane,
    pub(super) downloads: Lane,
    pub(super) decoding: Lane,
}

impl Lanes {
    pub(super) fn new(decoders: usize) -> Self {
        let [text, downloads, decoding] = [TEXT_THREADS, DOWNLOAD_THREADS, decoders]
            .map(|threads| Lane(Semaphore::new(threads).into()));
        Self { text, downloads, decoding }
    }
}

pub(super) struct Lane(Arc<Semaphore>);

impl Lane {
    /// Runs `work` in its turn. Its argument tells whether the caller has stopped waiting.
    pub(super) async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&dyn Fn() -> bool) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let thread = self.0.clone().acquire_owned().await.expect("it is never closed");
        let (sender, receiver) = oneshot::channel();
        tokio::task::spawn_blocking(move || {
            let result = work(&|| sender.is_closed());
            let _ = sender.send(result);
            drop(thread);
        });
        receiver
            .await
            .map_err(|_| ApiError::Internal("the request could not be prepared".into()))?
    }
}

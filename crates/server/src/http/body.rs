//! A request's body, read within limits.

use axum::body::{Body, HttpBody};
use futures_util::StreamExt;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

use super::app::App;
use crate::error::{ApiError, Result};

/// Bodies of the largest size that may be in memory at once.
pub(super) const LARGEST_BODIES: usize = 16;

/// A request's share of the memory for bodies. It is taken as bytes arrive, so that a client that
/// only promises them holds nothing.
#[derive(Default)]
pub(super) struct Room(Option<OwnedSemaphorePermit>);

impl Room {
    /// One request never takes more than half of it all, so that it can be served and others too.
    pub(super) fn grow(&mut self, app: &App, bytes: usize) -> Result<()> {
        let most = (LARGEST_BODIES / 2 * app.settings().max_request_bytes).min(u32::MAX as usize);
        let bytes = bytes.min(most - self.bytes());
        let more = app.body_bytes.clone().try_acquire_many_owned(bytes as u32);
        match (&mut self.0, more.or(Err(ApiError::Overloaded))?) {
            (Some(held), more) => held.merge(more),
            (none, more) => *none = Some(more),
        }
        Ok(())
    }

    /// Gives back all but `bytes`.
    pub(super) fn shrink_to(&mut self, bytes: usize) {
        let spare = self.bytes().saturating_sub(bytes);
        drop(self.0.as_mut().and_then(|held| held.split(spare)));
    }

    fn bytes(&self) -> usize {
        self.0.as_ref().map_or(0, OwnedSemaphorePermit::num_permits)
    }
}

pub(super) async fn read(app: &App, body: Body) -> Result<(Vec<u8>, Room)> {
    let limit = app.settings().max_request_bytes;
    if body.size_hint().lower() > limit as u64 {
        return Err(ApiError::TooLarge(limit));
    }
    let (mut bytes, mut room) = (Vec::new(), Room::default());
    let mut chunks = body.into_data_stream();
    let patience = app.settings().client_timeout;
    while let Some(chunk) = timeout(patience, chunks.next()).await.or(Err(ApiError::SlowBody))? {
        let chunk =
            chunk.map_err(|_| ApiError::invalid("invalid_json", "the body was cut short"))?;
        if bytes.len() + chunk.len() > limit {
            return Err(ApiError::TooLarge(limit));
        }
        room.grow(app, chunk.len())?;
        bytes.extend_from_slice(&chunk);
    }
    Ok((bytes, room))
}

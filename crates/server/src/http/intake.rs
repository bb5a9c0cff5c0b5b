//! From a request's body to work for the engine, a stage at a time.

use std::sync::Arc;

use axum::body::Body;
use ninfer_chat::Media;
use ninfer_vision::{File, Pending, SourceKind};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

use super::App;
use super::body::{self, Room};
use crate::dialects::{Context, Dialect, Presenter};
use crate::error::{ApiError, Result};
use crate::generation::{Pictures, Plan};
use crate::prepare::{Cancelled, Preparer};
use crate::request::Request;

/// A request that is ready for the queue.
pub(super) struct Accepted {
    pub(super) plans: Vec<Plan>,
    pub(super) stream: bool,
    pub(super) presenter: Box<dyn Presenter>,
    pub(super) place: OwnedSemaphorePermit,
}

/// A request that has been parsed, and what it holds meanwhile.
struct Parsed {
    request: Request,
    presenter: Box<dyn Presenter>,
    held: Held,
}

struct Held {
    place: OwnedSemaphorePermit,
    room: Room,
}

pub(super) async fn count(app: &Arc<App>, body: Body, dialect: Dialect) -> Result<usize> {
    let Parsed { request, mut held, .. } = parse(app, body, dialect).await?;
    in_time(app, prepare(app, request, &mut held, Preparer::count)).await
}

pub(super) async fn accept(app: &Arc<App>, body: Body, dialect: Dialect) -> Result<Accepted> {
    let Parsed { request, presenter, mut held } = parse(app, body, dialect).await?;
    let stream = request.stream;
    let plans = in_time(app, async {
        let (mut plans, pending) = prepare(app, request, &mut held, Preparer::plans).await?;
        if let Some(pending) = pending {
            let pictures = Arc::new(decode(app, pending).await?);
            plans.iter_mut().for_each(|plan| plan.pictures = Some(pictures.clone()));
        }
        Ok(plans)
    });
    Ok(Accepted { plans: plans.await?, stream, presenter, place: held.place })
}

async fn in_time<T>(app: &App, work: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(app.settings().preparing_timeout, work).await.or(Err(ApiError::QueueTimeout))?
}

async fn parse(app: &Arc<App>, body: Body, dialect: Dialect) -> Result<Parsed> {
    let (bytes, room) = body::read(app, body).await?;
    let place = app.places.clone().try_acquire_owned().or(Err(ApiError::Overloaded))?;
    let shared = app.clone();
    let work = move |_: Cancelled<'_>| {
        let context = Context { model: &shared.preparer.model.id, store: &shared.store };
        let (request, presenter) = dialect(&body::parse(bytes)?, &context)?;
        Ok(Parsed { request, presenter, held: Held { place, room } })
    };
    app.lanes.text.run(work).await
}

/// Reads the request's files, and then does `work`.
async fn prepare<T: Send + 'static>(
    app: &Arc<App>,
    request: Request,
    held: &mut Held,
    work: fn(&Preparer, Request, &[File], Cancelled<'_>) -> Result<T>,
) -> Result<T> {
    let (media, preparer) = (request.input.media(), app.preparer.clone());
    let lane = if media.is_empty() { &app.lanes.text } else { &app.lanes.decoding };
    let files = read(app, media, held).await?;
    lane.run(move |cancelled| work(&preparer, request, &files, cancelled)).await
}

async fn read(app: &Arc<App>, media: Vec<Media>, held: &mut Held) -> Result<Vec<File>> {
    if media.is_empty() {
        return Ok(Vec::new());
    }
    let preparer = app.preparer.clone();
    preparer.model.vision.admit(&media)?;
    let downloads = media.iter().any(|item| SourceKind::of(&item.source) == SourceKind::Url);
    let lane = if downloads { &app.lanes.downloads } else { &app.lanes.decoding };
    if downloads {
        held.place =
            app.download_places.clone().try_acquire_owned().or(Err(ApiError::Overloaded))?;
    }
    let files =
        lane.run(move |cancelled| Ok(preparer.model.vision.read(&media, cancelled)?)).await?;
    // A short body may name large files, or a stored conversation that has them.
    held.room.grow(app, files.iter().map(File::size).sum())?;
    if downloads {
        // It was admitted before, so it waits for a place, ahead of new requests.
        held.place = app.places.clone().acquire_owned().await.expect("it is never closed");
    }
    Ok(files)
}

async fn decode(app: &App, pending: Pending) -> Result<Pictures> {
    let (bytes, most) = (pending.pixel_bytes(), app.settings().media_live_bytes);
    if bytes > most {
        let limit = format!("the pictures need {bytes} bytes, past --media-live-mib; send less");
        return Err(ApiError::invalid("media_budget_exceeded", limit));
    }
    // The limit on vision tokens keeps this far within a `u32`.
    let room = app.pixel_bytes.clone().acquire_many_owned(bytes as u32);
    let _room = room.await.expect("it is never closed");
    let work =
        move |cancelled: Cancelled<'_>| Ok(Pictures { input: pending.decode(cancelled)?, _room });
    app.lanes.decoding.run(work).await
}

//! From a request's body to work for the engine, a stage at a time.

use std::sync::Arc;

use axum::body::Body;
use ninfer_generation::GenerationRequest;
use ninfer_program::Prompt;
use ninfer_vision::{File, PendingPrompt, SourceKind};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

use super::app::App;
use super::body::{self, Room};
use crate::dialects::{Context, Dialect, Presenter};
use crate::error::{ApiError, Result};
use crate::json::Extent;
use crate::prepare::Preparer;
use crate::request::{Cancelled, KeyId, Request};
use crate::{attachments, json};

/// A body may have a JSON value for each of this many bytes of the largest one.
const BYTES_PER_VALUE: usize = 32;

/// A request that is ready for the queue.
pub(super) struct Accepted {
    pub(super) request: GenerationRequest,
    pub(super) stream: bool,
    pub(super) presenter: Box<dyn Presenter>,
    pub(super) held: Held,
}

/// A request that has been parsed, and what it holds meanwhile.
struct Parsed {
    request: Request,
    presenter: Box<dyn Presenter>,
    held: Held,
}

pub(super) struct Held {
    pub(super) place: OwnedSemaphorePermit,
    pub(super) room: Room,
    /// Its share of the memory for decoded pictures.
    pub(super) pixel_bytes: Option<OwnedSemaphorePermit>,
}

pub(super) async fn count(
    app: &Arc<App>,
    key: KeyId,
    body: Body,
    dialect: Dialect,
) -> Result<usize> {
    let Parsed { request, mut held, .. } = parse(app, key, body, dialect).await?;
    in_time(app, async {
        let (request, files) = read_media(app, request, &mut held).await?;
        prepare(app, request, files, Preparer::count).await
    })
    .await
}

pub(super) async fn accept(
    app: &Arc<App>,
    key: KeyId,
    body: Body,
    dialect: Dialect,
) -> Result<Accepted> {
    let Parsed { request, presenter, mut held } = parse(app, key, body, dialect).await?;
    let stream = request.stream;
    let request = in_time(app, generation_request(app, key, request, &mut held)).await?;
    let prompts = request.sequences.chunk_by(|a, b| Arc::ptr_eq(&a.prompt, &b.prompt));
    let prompt_bytes: usize = prompts.map(|same| size_of_val(&same[0].prompt.tokens[..])).sum();
    held.room.shrink_to(prompt_bytes + presenter.held_bytes());
    Ok(Accepted { request, stream, presenter, held })
}

async fn in_time<T>(app: &App, work: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(app.settings().preparing_timeout, work).await.or(Err(ApiError::QueueTimeout))?
}

async fn parse(app: &Arc<App>, key: KeyId, body: Body, dialect: Dialect) -> Result<Parsed> {
    let (bytes, mut room) = body::read(app, body).await?;
    let place = app.places.clone().try_acquire_owned().or(Err(ApiError::Overloaded))?;
    let shared = app.clone();
    let work = move |_: Cancelled<'_>| {
        let app = &*shared;
        let most_values =
            (app.settings().max_request_bytes / BYTES_PER_VALUE).max(4 * app.preparer.context);
        let extent = Extent::of(&bytes);
        extent.check(most_values)?;
        room.grow(app, extent.parsed_bytes() - bytes.len())?;
        let value = json::parse(bytes).map_err(|error| {
            ApiError::invalid("invalid_json", format!("the body is not valid JSON: {error}"))
        })?;
        let context =
            Context { model: &app.preparer.model.id, store: &app.store, key, most_values };
        let (request, presenter) = dialect(&value, &context)?;
        room.grow(app, request.recalled_bytes)?;
        Ok(Parsed { request, presenter, held: Held { place, room, pixel_bytes: None } })
    };
    app.lanes.text.run(work).await
}

async fn generation_request(
    app: &Arc<App>,
    key: KeyId,
    request: Request,
    held: &mut Held,
) -> Result<GenerationRequest> {
    let (mut request, mut files) = read_media(app, request, held).await?;
    let work = move |preparer: &Preparer, request, files: &[File], cancelled: Cancelled<'_>| {
        preparer.prepare(request, key, files, cancelled)
    };
    if files.is_empty() {
        let (prepared, _) = prepare(app, request, files, work).await?;
        return Ok(prepared);
    }
    // A second round is needed only if a file with a sound header turns out to be damaged.
    loop {
        let (mut prepared, pending) = prepare(app, request.clone(), files.clone(), work).await?;
        let Some(pending) = pending else { return Ok(prepared) };
        match decode(app, pending, held).await? {
            Ok(prompt) => {
                let prompt = Arc::new(prompt);
                for sequence in &mut prepared.sequences {
                    sequence.prompt = prompt.clone();
                }
                return Ok(prepared);
            }
            Err(errors) => files = attachments::drop_damaged(&mut request, files, errors)?,
        }
    }
}

/// Does `work` on the threads that suit the request.
async fn prepare<T: Send + 'static>(
    app: &Arc<App>,
    request: Request,
    files: Vec<File>,
    work: impl FnOnce(&Preparer, Request, &[File], Cancelled<'_>) -> Result<T> + Send + 'static,
) -> Result<T> {
    let preparer = app.preparer.clone();
    let lane = if files.is_empty() { &app.lanes.text } else { &app.lanes.decoding };
    lane.run(move |cancelled| work(&preparer, request, &files, cancelled)).await
}

async fn read_media(
    app: &Arc<App>,
    mut request: Request,
    held: &mut Held,
) -> Result<(Request, Vec<File>)> {
    let media = request.input.media();
    if media.is_empty() {
        return Ok((request, Vec::new()));
    }
    let downloads = media.iter().any(|item| SourceKind::of(&item.source) == SourceKind::Url);
    let lane = if downloads { &app.lanes.downloads } else { &app.lanes.decoding };
    if downloads {
        held.place =
            app.download_places.clone().try_acquire_owned().or(Err(ApiError::Overloaded))?;
    }
    let preparer = app.preparer.clone();
    let work = move |cancelled: Cancelled<'_>| {
        // The rest of the time is for the new turn's downloads, and for decoding.
        let patience = preparer.settings.preparing_timeout / 3;
        let files = attachments::read(&preparer.model.vision, &mut request, patience, cancelled)?;
        Ok((request, files))
    };
    let (request, files) = lane.run(work).await?;
    // A short body may name large files.
    held.room.grow(app, files.iter().map(File::size).sum())?;
    if downloads {
        // It was admitted before, so it waits for a place, ahead of new requests.
        held.place = app.places.clone().acquire_owned().await.expect("it is never closed");
    }
    Ok((request, files))
}

/// The prompt with its pictures, or the errors of the files that did not decode.
async fn decode(
    app: &App,
    mut pending: PendingPrompt,
    held: &mut Held,
) -> Result<Result<Prompt, Vec<ninfer_vision::Error>>> {
    let bytes = pending.pixel_bytes();
    if bytes > app.settings().media_live_bytes {
        let limit = format!("the pictures need {bytes} bytes, past --media-live-mib; send less");
        return Err(ApiError::invalid("media_budget_exceeded", limit));
    }
    // The limit on vision tokens keeps this far within a `u32`.
    let room = app.pixel_bytes.clone().acquire_many_owned(bytes as u32);
    let room = room.await.expect("it is never closed");
    // The work holds the room meanwhile, since it may outlast a client that leaves.
    let work = move |cancelled: Cancelled<'_>| {
        let errors = pending.decode_each(cancelled);
        if !errors.is_empty() {
            return Ok(Err(errors));
        }
        Ok(Ok((pending.decode(cancelled)?, room)))
    };
    match app.lanes.decoding.run(work).await? {
        Ok((prompt, room)) => {
            held.pixel_bytes = Some(room);
            Ok(Ok(prompt))
        }
        Err(errors) => Ok(Err(errors)),
    }
}

//! What becomes of an attachment that the model cannot read.
//!
//! One that the user has just attached is refused, so that they learn of it. Any other becomes a note
//! in the prompt: clients send their whole history with each turn, so refusing it would end the
//! conversation for good.

use std::collections::HashMap;
use std::fmt::Display;

use ninfer_vision::{Error, ErrorKind, File, Vision};

use crate::error::Result;
use crate::prepare::Cancelled;
use crate::request::{Input, Request};

/// Tells the model that `what` stood here.
pub(crate) fn note(what: impl Display, reason: impl Display) -> String {
    format!("[Attachment left out ({what}): {reason}.]\n")
}

/// Reads the request's images and videos, and gives the files of those that stay in it.
pub(crate) fn read(
    vision: &Vision,
    request: &mut Request,
    cancelled: Cancelled<'_>,
) -> Result<Vec<File>> {
    let media = request.input.media();
    let earlier = earlier_media(request);
    // Before anything is downloaded.
    vision.admit(&media[earlier..])?;
    let mut files = Vec::new();
    let mut unreadable = HashMap::new();
    for (index, file) in vision.read_each(&media, cancelled).enumerate() {
        if index >= earlier {
            files.push(file?);
            continue;
        }
        match file.and_then(|file| vision.check(&file).map(|()| file)) {
            Ok(file) => files.push(file),
            Err(error) => _ = unreadable.insert(index, reason(error)?),
        }
    }
    replace(request, &unreadable);
    Ok(files)
}

/// Takes the files that did not decode out of the request and out of `files`.
pub(crate) fn drop_damaged(
    request: &mut Request,
    files: Vec<File>,
    errors: Vec<Error>,
) -> Result<Vec<File>> {
    let earlier = earlier_media(request);
    let mut unreadable = HashMap::new();
    for error in errors {
        match error.item().filter(|&index| index < earlier) {
            Some(index) => unreadable.insert(index, reason(error)?),
            None => return Err(error.into()),
        };
    }
    replace(request, &unreadable);
    let kept = files.into_iter().enumerate().filter(|(index, _)| !unreadable.contains_key(index));
    Ok(kept.map(|(_, file)| file).collect())
}

/// How many of the images and videos come before those that the user has just attached.
fn earlier_media(request: &Request) -> usize {
    let Input::Chat(chat) = &request.input else { return 0 };
    chat.messages.iter().flat_map(|turn| turn.media()).count() - chat.new_media
}

/// It must be the same in every turn, or the cached prefix would end there.
fn reason(error: Error) -> Result<&'static str> {
    match error.kind() {
        ErrorKind::Unavailable => Ok("this model cannot see it"),
        ErrorKind::Invalid => Ok("the file is damaged, or of a kind that cannot be read"),
        ErrorKind::OverLimit => Ok("it is too large"),
        ErrorKind::Download | ErrorKind::TimedOut => Ok("it could not be downloaded"),
        ErrorKind::TooMany | ErrorKind::Cancelled => Err(error.into()),
    }
}

/// `reasons` is keyed by the index among all of the request's media.
fn replace(request: &mut Request, reasons: &HashMap<usize, &str>) {
    let Input::Chat(chat) = &mut request.input else { return };
    let mut indices = 0..;
    for turn in &mut chat.messages {
        turn.replace_media(|media| Some(note(media.kind, reasons.get(&indices.next()?)?)));
    }
}

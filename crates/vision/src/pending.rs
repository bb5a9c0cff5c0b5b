//! A prompt that has been counted, and whose pictures are yet to be decoded.

use std::sync::Arc;

use ninfer_models::{Layout, Plan, Prepared};
use ninfer_program::Prompt;

use crate::cache::Cache;
use crate::error::{Cause, Place};
use crate::{Error, File, decoder};

/// A prompt whose length is known.
pub struct Pending {
    pub(crate) layout: Layout,
    pub(crate) items: Vec<Item>,
    pub(crate) cache: Arc<Cache>,
}

pub(crate) struct Item {
    pub(crate) file: File,
    pub(crate) place: Place,
    pub(crate) plan: Plan,
    /// Held from the cache, so that decoding an earlier item cannot push it out.
    pub(crate) picture: Option<Prepared>,
}

impl Pending {
    /// The rows of the largest sheet, which a tower must have room for. Zero without media.
    pub fn sheet_patches(&self) -> usize {
        self.items.iter().map(|item| item.plan.sheet_patches()).max().unwrap_or(0)
    }

    /// The bytes of scaled pixels that the decoded prompt will hold.
    pub fn pixel_bytes(&self) -> usize {
        self.items.iter().map(|item| item.plan.pixel_bytes()).sum()
    }

    /// Decodes every file that can be, and gives the errors of the others.
    pub fn decode_each(&mut self, cancelled: &dyn Fn() -> bool) -> Vec<Error> {
        let mut errors = Vec::new();
        for index in 0..self.items.len() {
            match self.picture(&self.items[index], cancelled) {
                Ok(picture) => self.items[index].picture = Some(picture),
                Err(cause) => errors.push(Error::at(self.items[index].place, cause)),
            }
        }
        errors
    }

    /// The model's input. Files are decoded one at a time, and only their scaled pixels are kept.
    pub fn decode(self, cancelled: &dyn Fn() -> bool) -> Result<Prompt, Error> {
        let pictures = self.items.iter().map(|item| {
            self.picture(item, cancelled).map_err(|cause| Error::at(item.place, cause))
        });
        let pictures = pictures.collect::<Result<_, _>>()?;
        Ok(self.layout.prompt(pictures))
    }

    fn picture(&self, item: &Item, cancelled: &dyn Fn() -> bool) -> Result<Prepared, Cause> {
        let key = item.file.key();
        if let Some(picture) = item.picture.clone().or_else(|| Some(self.cache.get(key)?.1)) {
            return Ok(picture);
        }
        if cancelled() {
            return Err(Cause::Cancelled);
        }
        let picture = decoder::prepare(&item.plan, &item.file, cancelled)?;
        self.cache.insert(key, &item.plan, &picture);
        Ok(picture)
    }
}

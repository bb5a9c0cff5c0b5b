//! A prompt that has been counted, and whose pictures are yet to be decoded.

use std::sync::Arc;

use ninfer_models::{MediaPlan, Prepared, PromptLayout};
use ninfer_program::Prompt;

use crate::cache::PictureCache;
use crate::error::{MediaFault, MediaPosition};
use crate::{Error, File, decoder};

/// A prompt whose length is known.
pub struct PendingPrompt {
    pub(crate) layout: PromptLayout,
    pub(crate) items: Vec<PendingItem>,
    pub(crate) cache: Arc<PictureCache>,
}

pub(crate) struct PendingItem {
    pub(crate) file: File,
    pub(crate) position: MediaPosition,
    pub(crate) plan: MediaPlan,
    /// Held from the cache, so that decoding an earlier item cannot push it out.
    pub(crate) picture: Option<Prepared>,
}

impl PendingPrompt {
    /// The patches of the largest image tile, which a tower must have room for. Zero without media.
    pub fn most_tile_patches(&self) -> usize {
        self.items.iter().map(|item| item.plan.tile_patches()).max().unwrap_or(0)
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
                Err(cause) => errors.push(Error::at(self.items[index].position, cause)),
            }
        }
        errors
    }

    /// The model's input. Files are decoded one at a time, and only their scaled pixels are kept.
    pub fn decode(self, cancelled: &dyn Fn() -> bool) -> Result<Prompt, Error> {
        let pictures = self.items.iter().map(|item| {
            self.picture(item, cancelled).map_err(|cause| Error::at(item.position, cause))
        });
        let pictures = pictures.collect::<Result<_, _>>()?;
        Ok(self.layout.prompt(pictures))
    }

    fn picture(
        &self,
        item: &PendingItem,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<Prepared, MediaFault> {
        let key = item.file.key();
        let cached = || self.cache.get(key).map(|(_, picture)| picture);
        if let Some(picture) = item.picture.clone().or_else(cached) {
            return Ok(picture);
        }
        if cancelled() {
            return Err(MediaFault::Cancelled);
        }
        let picture = decoder::prepare(&item.plan, &item.file, cancelled)?;
        self.cache.insert(key, &item.plan, &picture);
        Ok(picture)
    }
}

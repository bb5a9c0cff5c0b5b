//! The stages up to a prompt's length.

use std::fmt;
use std::sync::Arc;

use ninfer_chat::{Media, MediaKind, Prompt, Tokenizer};
use ninfer_fetch::{MAX_MEDIA_BYTES, Sources};
use ninfer_models::{Layout, MAX_VISION_TOKENS, MediaError, Processor};

use crate::cache::Cache;
use crate::error::{Cause, Place, places};
use crate::pending::Item;
use crate::{DECODES, Error, File, Pending, decoder};

/// The default size of the cache: about 170 screenshots of 1920x1080.
pub const CACHE_BYTES: usize = 1 << 30;

/// Prepares media for one model. Threads can share it.
pub struct Vision {
    processor: Option<Processor>,
    sources: Sources,
    max_bytes: usize,
    cache: Arc<Cache>,
}

impl Vision {
    /// Without a processor, as for a model that has no tower, all media is refused.
    pub fn new(processor: Option<Processor>, sources: Sources) -> Self {
        let cache = Arc::new(Cache::new(CACHE_BYTES));
        Self { processor, sources, max_bytes: MAX_MEDIA_BYTES, cache }
    }

    /// Lowers the bytes that one prompt's files may come to, from [`MAX_MEDIA_BYTES`].
    pub fn with_max_bytes(self, bytes: usize) -> Self {
        Self { max_bytes: bytes.min(MAX_MEDIA_BYTES), ..self }
    }

    /// Sets the memory for pictures that were decoded before, and are known by their files' hashes.
    pub fn with_cache_bytes(self, bytes: usize) -> Self {
        Self { cache: Arc::new(Cache::new(bytes)), ..self }
    }

    /// Refuses media of a kind that the model or the build cannot take, without any I/O. This
    /// comes before the template, which would refuse it less clearly or leave it out.
    pub fn admit(&self, media: &[Media]) -> Result<(), Error> {
        for item in media {
            if !self.processor()?.takes_video() && item.kind == MediaKind::Video {
                return Err(Error::general(MediaError::NoVideo));
            }
        }
        Ok(())
    }

    /// Reads each source, after [`admit`](Self::admit), up to the first that fails.
    pub fn read(&self, media: &[Media], cancelled: &dyn Fn() -> bool) -> Result<Vec<File>, Error> {
        self.admit(media)?;
        let mut reader = self.reader(media);
        (0..media.len()).map(|index| reader.read(index, cancelled)).collect()
    }

    /// Reads sources one by one, in any order, whether or not others have failed.
    pub fn reader<'a>(&'a self, media: &'a [Media]) -> Reader<'a> {
        let places = places(media.iter().map(|item| item.kind)).collect();
        Reader { vision: self, media, places, bytes_left: self.max_bytes }
    }

    /// Refuses a file for what its own header shows, as [`lay_out`](Self::lay_out) would.
    pub fn check(&self, file: &File) -> Result<(), Error> {
        if self.cache.get(file.key()).is_none() {
            decoder::plan(self.processor()?, file).map_err(Error::general)?;
        }
        Ok(())
    }

    /// Checks the files' headers against the limits, and gives each its tokens in `prompt`, where
    /// the template has left a placeholder. A refusal leaves `prompt` as it was.
    pub fn lay_out(
        &self,
        files: &[File],
        tokenizer: &Tokenizer,
        prompt: &mut Prompt,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<Pending, Error> {
        let (cache, mut items) = (self.cache.clone(), Vec::new());
        if files.is_empty() {
            return Ok(Pending { layout: Layout::of_text(prompt.tokens.clone()), items, cache });
        }
        let (processor, mut tokens) = (self.processor()?, 0);
        for (file, place) in files.iter().zip(places(files.iter().map(|file| file.kind))) {
            let fault = |cause| Error::at(place, cause);
            let (plan, picture) = match cache.get(file.key()) {
                Some((plan, picture)) => (plan, Some(picture)),
                None if cancelled() => return Err(fault(Cause::Cancelled)),
                None => (decoder::plan(processor, file).map_err(fault)?, None),
            };
            tokens += plan.tokens();
            if tokens > MAX_VISION_TOKENS {
                return Err(fault(Cause::Tokens));
            }
            items.push(Item { file: file.clone(), place, plan, picture });
        }
        let plans: Vec<_> = items.iter().map(|item| item.plan.clone()).collect();
        let layout =
            processor.lay_out(tokenizer, &prompt.tokens, &plans).map_err(Error::general)?;
        prompt.tokens = layout.tokens().to_vec();
        prompt.history_tokens = layout.moved(prompt.history_tokens);
        prompt.preamble_tokens = layout.moved(prompt.preamble_tokens);
        Ok(Pending { layout, items, cache })
    }

    fn processor(&self) -> Result<&Processor, Error> {
        if !DECODES {
            return Err(Error::general(Cause::NoDecoder));
        }
        self.processor.as_ref().ok_or_else(|| Error::general(Cause::NoTower))
    }
}

/// One prompt's sources, which share a limit on their bytes.
pub struct Reader<'a> {
    vision: &'a Vision,
    media: &'a [Media],
    places: Vec<Place>,
    bytes_left: usize,
}

impl Reader<'_> {
    /// Reads the source with this index.
    pub fn read(&mut self, index: usize, cancelled: &dyn Fn() -> bool) -> Result<File, Error> {
        let item = &self.media[index];
        let fault = |cause| Error::at(self.places[index], cause);
        self.vision.admit(std::slice::from_ref(item))?;
        if cancelled() {
            return Err(fault(Cause::Cancelled));
        }
        let bytes = match self.vision.sources.read(&item.source, self.bytes_left, cancelled) {
            Err(error) if error.is_over_limit() => Err(Cause::Bytes(self.vision.max_bytes)),
            read => read.map_err(Cause::from),
        };
        let bytes = bytes.map_err(fault)?;
        self.bytes_left -= bytes.len();
        Ok(File::new(item.kind, bytes))
    }
}

impl fmt::Debug for Vision {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.processor.fmt(formatter)
    }
}

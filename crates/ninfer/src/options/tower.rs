//! Which vision tower is loaded, and how much of a picture it is shown.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use ninfer_generation::VisionConfig;
use ninfer_models::{Model, Tower};
use ninfer_vision::{DECODES, Processor};
use tracing::warn;

use super::parse::within;
use crate::logging::explain;

/// The default of `--image-max-tokens` in `chat` and `serve`, which reserve memory for the largest
/// picture at the start. It takes a screenshot of 2560x1600 unscaled.
const RESERVED_IMAGE_TOKENS: usize = 4096;

#[derive(Args)]
#[command(next_help_heading = "Images and video")]
pub(crate) struct TowerOptions {
    /// Fail if the model has a vision tower that cannot be loaded, rather than go on with text alone
    #[arg(long, overrides_with = "no_vision")]
    vision: bool,
    /// Leave the tower out, and refuse images and video
    #[arg(long, conflicts_with = "mmproj")]
    no_vision: bool,
    /// A GGUF model's tower [default: the mmproj file beside it]
    #[arg(long, value_name = "FILE")]
    mmproj: Option<PathBuf>,
    /// Scale an image or a frame down to about this many tokens [default: the model's own limit; in chat and serve, 4096]
    #[arg(long, value_name = "N", value_parser = within(1..=16_384usize))]
    image_max_tokens: Option<usize>,
}

/// A tower whose weights are yet to be read.
pub(crate) struct OpenedTower {
    tower: Tower,
    pub(crate) processor: Processor,
    optional: bool,
}

impl OpenedTower {
    /// To be loaded for image tiles of up to `patches` patches.
    pub(crate) fn for_patches(&self, patches: usize) -> VisionConfig<'_> {
        VisionConfig { tower: &self.tower, patches, optional: self.optional }
    }

    /// To be loaded for any picture.
    pub(crate) fn for_any_picture(&self) -> VisionConfig<'_> {
        self.for_patches(self.processor.max_tile_patches())
    }
}

impl TowerOptions {
    /// For a request that has media.
    pub(crate) fn for_request(&self, model: &Model) -> Result<Option<OpenedTower>> {
        self.open(model, usize::MAX, false)
    }

    /// For requests that are yet to come. Unless it was asked for, a tower never keeps a model from
    /// serving text.
    pub(crate) fn for_later_requests(&self, model: &Model) -> Result<Option<OpenedTower>> {
        let asked = self.vision || self.mmproj.is_some();
        match self.open(model, RESERVED_IMAGE_TOKENS, !asked) {
            Err(error) if !asked => warn!("images and video are off: {}", explain(&error)),
            Ok(None) if asked => warn!("images and video are off: no tower or no FFmpeg is here"),
            opened => return opened,
        }
        Ok(None)
    }

    fn open(
        &self,
        model: &Model,
        default_tokens: usize,
        optional: bool,
    ) -> Result<Option<OpenedTower>> {
        if self.no_vision || !DECODES {
            return Ok(None);
        }
        let Some(tower) = model.tower(self.mmproj.as_deref())? else { return Ok(None) };
        let processor =
            tower.processor().with_tile_tokens(self.image_max_tokens.unwrap_or(default_tokens));
        Ok(Some(OpenedTower { tower, processor, optional }))
    }
}

//! From pixels to a tower's input and a prompt's tokens, as each model's own processor has it.
//!
//! A [`Plan`] follows from a size alone and a [`Layout`] from plans, so a prompt can be counted and
//! refused before anything is decoded.

mod idefics;
mod layout;
mod pixels;
mod plan;
mod qwen;
mod sheets;

use std::sync::Arc;

use ninfer_chat::Tokenizer;
use ninfer_picture::{Clip, Size};

pub use self::layout::Layout;
pub use self::plan::{Plan, Prepared};
pub(crate) use self::qwen::published as published_qwen;
use self::sheets::Cutter;
use crate::Error;
use crate::config::Fields;
use crate::sources::json_object;
use crate::tower::{Kind, Parts};

/// The vision tokens that one prompt can have.
pub const MAX_VISION_TOKENS: usize = 32_768;
/// The vision tokens that one image or video can have.
const MAX_ITEM_TOKENS: usize = 16_384;
/// How many times longer than the other a side of a Qwen picture can be.
const MAX_ASPECT: u32 = 200;
/// The settings for images, and for video.
pub(crate) const FILES: [&str; 2] = ["preprocessor_config.json", "video_preprocessor_config.json"];

/// Why some media cannot be given to a model.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum MediaError {
    /// The picture is a sliver.
    #[error("a picture of {0} has one side over {MAX_ASPECT} times the other; crop it")]
    Aspect(Size),
    /// One item, or all together, would take too much of a prompt.
    #[error("{what} would take {tokens} vision tokens, and the limit is {most}; send less")]
    Tokens {
        /// What is too large.
        what: &'static str,
        /// What it needs.
        tokens: usize,
        /// What it can have.
        most: usize,
    },
    /// The model was not made for video.
    #[error("this model takes images but no video")]
    NoVideo,
    /// The template and the tokenizer have not given each item a placeholder.
    #[error(
        "the chat template does not write one {0} for each image or video; use the template and the tokenizer that came with the model"
    )]
    Placeholders(&'static str),
    /// The tokenizer has failed on a label.
    #[error(transparent)]
    Tokenizer(#[from] ninfer_chat::Error),
}

impl MediaError {
    /// Whether the media is sound, but too large.
    pub fn is_over_limit(&self) -> bool {
        matches!(self, Self::Tokens { .. })
    }
}

/// A model's rules for sizing and cutting media.
#[derive(Clone, Debug)]
pub struct Processor {
    cutter: Arc<Cutter>,
    rules: Rules,
}

#[derive(Clone, Copy, Debug)]
enum Rules {
    Qwen(qwen::Rules),
    Idefics(idefics::Rules),
}

impl Processor {
    pub(crate) fn new(tower: &Parts) -> Result<Self, Error> {
        let read = |name: &str| {
            let path = tower.path.join(name);
            let json = tower.files.get(name).map(|bytes| json_object(&path, bytes)).transpose()?;
            Ok::<_, Error>(json.map(|json| (path, json)))
        };
        let Some(image) = read(FILES[0])? else {
            let reason = format!(
                "its {} is missing; copy it from the model's repository, or for an `hf:` model run `ninfer pull`",
                FILES[0]
            );
            return Err(Error::model(&tower.path, reason));
        };
        let video = read(FILES[1])?;
        let [image, video] =
            [&image, video.as_ref().unwrap_or(&image)].map(|(path, json)| Fields::new(path, json));
        let rules = match tower.shape.kind {
            Kind::Qwen => Rules::Qwen(qwen::Rules::read(image, video, &tower.shape)?),
            Kind::Idefics => Rules::Idefics(idefics::Rules::read(image, &tower.shape)?),
        };
        Ok(Self { cutter: Arc::new(Cutter::new(tower)), rules })
    }

    /// This processor, scaling media down so that an image, or a pair of frames, takes about
    /// `tokens` at most. That bounds the tower's memory. Tiles keep their one size.
    pub fn with_sheet_tokens(&self, tokens: usize) -> Self {
        let mut limited = self.clone();
        if let Rules::Qwen(rules) = &mut limited.rules {
            rules.limit(tokens);
        }
        limited
    }

    /// Whether the model was made for video too.
    pub fn takes_video(&self) -> bool {
        matches!(self.rules, Rules::Qwen(_))
    }

    /// The rows of a sheet that make one token.
    pub fn group(&self) -> usize {
        self.cutter.shape.group()
    }

    /// The most rows that a sheet can have.
    pub fn max_sheet_patches(&self) -> usize {
        match &self.rules {
            Rules::Qwen(rules) => rules.max_sheet_tokens() * self.group(),
            Rules::Idefics(_) => self.cutter.shape.side().pow(2),
        }
    }

    /// What becomes of an image of `size`.
    pub fn plan_image(&self, size: Size) -> Result<Plan, MediaError> {
        match &self.rules {
            Rules::Qwen(rules) => rules.plan_image(&self.cutter, size)?,
            Rules::Idefics(rules) => rules.plan(&self.cutter, size),
        }
        .within("the image", MAX_ITEM_TOKENS)
    }

    /// What becomes of a video.
    pub fn plan_video(&self, clip: &Clip) -> Result<Plan, MediaError> {
        let Rules::Qwen(rules) = &self.rules else { return Err(MediaError::NoVideo) };
        rules.plan_video(&self.cutter, clip)?.within("the video", MAX_ITEM_TOKENS)
    }

    /// Expands the placeholders in a template's `tokens`: one for each of `plans`, in order.
    pub fn lay_out(
        &self,
        tokenizer: &Tokenizer,
        tokens: &[u32],
        plans: &[Plan],
    ) -> Result<Layout, MediaError> {
        let total = plans.iter().map(Plan::tokens).sum();
        if total > MAX_VISION_TOKENS {
            let what = "the prompt's media";
            return Err(MediaError::Tokens { what, tokens: total, most: MAX_VISION_TOKENS });
        }
        Layout::new(tokenizer, tokens, plans, self.cutter.shape.kind == Kind::Qwen)
    }
}

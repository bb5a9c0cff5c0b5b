//! Qwen3.5's processor: a picture keeps its shape within a range of areas, and a video becomes
//! pairs of frames, each after its time.

use std::sync::Arc;

use ninfer_chat::Resources;
use ninfer_picture::{Clip, Filter, Sampling, Size};
use serde_json::{Value, json};

use super::pixels::Pixels;
use super::plan::{Plan, Segment};
use super::sheets::Cutter;
use super::{FILES, MAX_ASPECT, MAX_ITEM_TOKENS, MediaError};
use crate::Error;
use crate::config::Fields;
use crate::tower::Shape;

const IMAGE: &str = "<|image_pad|>";
const VIDEO: &str = "<|video_pad|>";
const WRAPPER: [&str; 2] = ["<|vision_start|>", "<|vision_end|>"];
const MAX_PIXELS: usize = 1 << 40;
const MAX_FRAMES: usize = 1 << 16;

#[derive(Clone, Copy, Debug)]
pub(super) struct Rules {
    image: Sizing,
    video: Sizing,
    sampling: Sampling,
    /// The tokens that one sheet is scaled down to, if nothing else does it.
    sheet_tokens: usize,
}

#[derive(Clone, Copy, Debug)]
struct Sizing {
    pixels: Pixels,
    /// Bounds on the pixels of all frames together.
    least: f64,
    most: f64,
}

/// The processor files of the published models, for a tower that comes without any.
pub(crate) fn published(shape: &Shape, mean: &Value, deviation: &Value) -> Resources {
    let file = |name: &str, class: [&str; 2], least: usize, most: usize| {
        let settings = json!({
            class[0]: class[1],
            "size": { "shortest_edge": least, "longest_edge": most },
            "patch_size": shape.patch,
            "temporal_patch_size": shape.frames,
            "merge_size": shape.merge,
            "image_mean": mean,
            "image_std": deviation,
        });
        (name.to_owned(), settings.to_string().into_bytes())
    };
    let token = (shape.patch * shape.merge).pow(2);
    let image = ["image_processor_type", "Qwen2VLImageProcessorFast"];
    let video = ["video_processor_type", "Qwen3VLVideoProcessor"];
    let image = file(FILES[0], image, 64 * token, 16_384 * token);
    [image, file(FILES[1], video, 4 * token, 24_576 * token)].into_iter().collect()
}

impl Rules {
    pub(super) fn read(image: Fields<'_>, video: Fields<'_>, shape: &Shape) -> Result<Self, Error> {
        let sampling = Sampling {
            rate: video.real_or("fps", 1e-3..=1e3, 2.0)?.into(),
            least: video.count_or("min_frames", MAX_FRAMES, 4)?,
            most: video.count_or("max_frames", MAX_FRAMES, 768)?,
        };
        let (image, video) =
            (Sizing::read(image, shape, 1)?, Sizing::read(video, shape, shape.frames)?);
        let largest = image.most.max(video.most / shape.frames as f64) / token_pixels(shape);
        Ok(Self { image, video, sampling, sheet_tokens: largest.ceil() as usize })
    }

    pub(super) fn limit(&mut self, tokens: usize) {
        self.sheet_tokens = self.sheet_tokens.min(tokens);
    }

    /// No side is under a token, so the longest sliver may pass a low limit.
    pub(super) fn max_sheet_tokens(&self) -> usize {
        self.sheet_tokens.max(MAX_ASPECT as usize)
    }

    pub(super) fn plan_image(&self, cutter: &Arc<Cutter>, size: Size) -> Result<Plan, MediaError> {
        let mut plan = Plan::new(cutter, self.image.pixels, IMAGE);
        plan.sizes.push(self.fit(&self.image, size, 1, 1, &cutter.shape)?);
        plan.segments.push(plan.whole(0));
        Ok(plan)
    }

    pub(super) fn plan_video(&self, cutter: &Arc<Cutter>, clip: &Clip) -> Result<Plan, MediaError> {
        let (shape, frames) = (&cutter.shape, self.sampling.pick(clip));
        let mut plan = Plan::new(cutter, self.video.pixels, VIDEO);
        let Size { width, height } = clip.size;
        let enlargement = (side(shape) / f64::from(width.min(height))).max(1.0);
        let [width, height] = [width, height].map(|it| (f64::from(it) * enlargement) as u32);
        let sheets = frames.len().div_ceil(shape.frames);
        plan.sizes.push(self.fit(
            &self.video,
            Size::new(width, height),
            sheets,
            shape.frames,
            shape,
        )?);
        for (index, pair) in frames.chunks(shape.frames).enumerate() {
            let time = (clip.time(pair[0]) + clip.time(pair[pair.len() - 1])) / 2.0;
            let before = Segment::Text(format!("<{time:.1} seconds>{}", WRAPPER[0]));
            let sheet = plan.whole(index * shape.frames);
            plan.segments.extend([before, sheet, Segment::Text(WRAPPER[1].into())]);
        }
        Ok(Plan { frames, wrapper: Some(WRAPPER), ..plan })
    }

    /// The nearest size in whole tokens at which `sheets` of `depth` frames are within `sizing`.
    /// The arithmetic is in transformers' order, since a last bit can decide a row of tokens.
    fn fit(
        &self,
        sizing: &Sizing,
        size: Size,
        sheets: usize,
        depth: usize,
        shape: &Shape,
    ) -> Result<Size, MediaError> {
        let sides = [size.width, size.height].map(f64::from);
        if sides[0].max(sides[1]) / sides[0].min(sides[1]) > f64::from(MAX_ASPECT) {
            return Err(MediaError::Aspect(size));
        }
        let (step, frames) = (side(shape), (sheets * depth) as f64);
        let area = |[width, height]: [f64; 2]| frames * height * width;
        let shrunk = |most: f64| {
            let factor = (area(sides) / most).sqrt();
            sides.map(|side| (side / factor / step).floor().max(1.0) * step)
        };
        let mut fitted = sides.map(|side| (side / step).round_ties_even() * step);
        if area(fitted) > sizing.most {
            fitted = shrunk(sizing.most);
        } else if area(fitted) < sizing.least {
            let factor = (sizing.least / area(sides)).sqrt();
            fitted = sides.map(|side| (side * factor / step).ceil() * step);
        }
        let limit = frames * self.sheet_tokens as f64 * token_pixels(shape);
        if area(fitted) > limit {
            fitted = shrunk(limit);
        }
        Ok(Size::new(fitted[0] as u32, fitted[1] as u32))
    }
}

impl Sizing {
    /// `depth` frames share a token.
    fn read(fields: Fields<'_>, shape: &Shape, depth: usize) -> Result<Self, Error> {
        let cuts = [shape.patch, shape.frames, shape.merge];
        for (key, tower) in
            ["patch_size", "temporal_patch_size", "merge_size"].into_iter().zip(cuts)
        {
            if fields.count_or(key, MAX_PIXELS, tower)? != tower {
                return Err(fields.wrong(key, format!("the tower's {tower}")));
            }
        }
        // Despite their names, the edges are areas.
        let size = fields.object("size")?.unwrap_or(fields);
        let area = |old: &str, new: &str| match [fields, size].into_iter().find(|it| it.has(old)) {
            Some(home) => home.count(old, MAX_PIXELS),
            None => size.count(new, MAX_PIXELS),
        };
        let limit = (MAX_ITEM_TOKENS * depth) as f64 * token_pixels(shape);
        let most = (area("max_pixels", "longest_edge")? as f64).min(limit);
        let least = (area("min_pixels", "shortest_edge")? as f64).min(most);
        Ok(Self { pixels: Pixels::read(fields, Filter::Bicubic)?, least, most })
    }
}

/// Pixels along a token's side.
fn side(shape: &Shape) -> f64 {
    (shape.patch * shape.merge) as f64
}

fn token_pixels(shape: &Shape) -> f64 {
    side(shape).powi(2)
}

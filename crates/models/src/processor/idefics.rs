//! The processor of Idefics3 and SmolVLM: a picture becomes labelled square tiles, and then one
//! more that shows all of it.

use std::sync::Arc;

use ninfer_chat::Resources;
use ninfer_picture::{Filter, Size};
use serde_json::json;

use super::pixels::PixelSettings;
use super::plan::{MediaPlan, PlanSegment};
use super::tiles::{Crop, Patchifier};
use super::{FILES, KnownSettings};
use crate::Error;
use crate::config::{ConfigFields, TowerConfig};

const IMAGE: &str = "<image>";
const BORDER: &str = "<fake_token_around_image>";
const OVERVIEW: &str = "<global-img>";
/// Past this, transformers scales a picture down again.
const MAX_EDGE: usize = 4096;

#[derive(Clone, Copy, Debug)]
pub(super) struct IdeficsRules {
    pixels: PixelSettings,
    /// What the longer side is first scaled to.
    longest: u32,
    /// Whether an image is cut into tiles at all.
    splits: bool,
}

pub(super) fn published_files(tower: &TowerConfig, known: &KnownSettings<'_>) -> Resources {
    let longest_edge = known.longest_edge.cloned().unwrap_or(json!(4 * tower.image));
    let settings = json!({
        "image_processor_type": "Idefics3ImageProcessor",
        "image_mean": known.mean,
        "image_std": known.deviation,
        "size": { "longest_edge": longest_edge },
        "max_image_size": { "longest_edge": tower.image },
    });
    [(FILES[0].to_owned(), settings.to_string().into_bytes())].into_iter().collect()
}

impl IdeficsRules {
    pub(super) fn read(fields: ConfigFields<'_>, tower: &TowerConfig) -> Result<Self, Error> {
        let edge = |key: &str, usual: usize| match fields.object(key)? {
            Some(size) => size.count("longest_edge", MAX_EDGE),
            None => Ok(usual),
        };
        if edge("max_image_size", tower.image)? != tower.image {
            return Err(fields.wrong("max_image_size", format!("the tower's {}", tower.image)));
        }
        Ok(Self {
            pixels: PixelSettings::read(fields, Filter::Lanczos)?,
            longest: edge("size", 4 * tower.image)? as u32,
            splits: fields.flag_or("do_image_splitting", true)?,
        })
    }

    pub(super) fn plan(&self, patchifier: &Arc<Patchifier>, size: Size) -> MediaPlan {
        let tile = patchifier.tower.image as u32;
        let square = Size::new(tile, tile);
        let mut plan = MediaPlan::new(patchifier, self.pixels, IMAGE);
        let scaled = rescale(size, |_| self.longest, |shorter| shorter.next_multiple_of(2));
        let whole_tiles = |side: u32| side.max(1).next_multiple_of(tile);
        let tiled = rescale(scaled, whole_tiles, whole_tiles);
        let mut label = String::new();
        if self.splits && tiled != square {
            plan.sizes = vec![tiled, square];
            for row in 0..tiled.height / tile {
                for column in 0..tiled.width / tile {
                    label += &format!("{BORDER}<row_{}_col_{}>", row + 1, column + 1);
                    let crop =
                        Crop { first: 0, left: column * tile, top: row * tile, size: square };
                    plan.segments.extend([
                        PlanSegment::Text(std::mem::take(&mut label)),
                        PlanSegment::ImageTile(crop),
                    ]);
                }
                label += "\n";
            }
            label += "\n";
        } else {
            plan.sizes = vec![square];
        }
        let overview = Crop { first: plan.sizes.len() - 1, left: 0, top: 0, size: square };
        plan.segments.extend([
            PlanSegment::Text(format!("{label}{BORDER}{OVERVIEW}")),
            PlanSegment::ImageTile(overview),
            PlanSegment::Text(BORDER.into()),
        ]);
        MediaPlan { first_scaled: Some(scaled), ..plan }
    }
}

/// Gives the longer side a new length. The shorter follows, rounded down to a pixel and then by
/// `round`, with transformers' order of operations.
fn rescale(size: Size, longer: impl Fn(u32) -> u32, round: impl Fn(u32) -> u32) -> Size {
    let aspect = f64::from(size.width) / f64::from(size.height);
    let shorter = |exact: f64| round(exact as u32).max(1);
    if size.width >= size.height {
        let width = longer(size.width);
        Size::new(width, shorter(f64::from(width) / aspect))
    } else {
        let height = longer(size.height);
        Size::new(shorter(f64::from(height) * aspect), height)
    }
}

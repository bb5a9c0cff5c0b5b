//! The processor of Idefics3 and SmolVLM: a picture becomes labelled square tiles, and then one
//! more that shows all of it.

use std::sync::Arc;

use ninfer_picture::{Filter, Size};

use super::pixels::Pixels;
use super::plan::{Plan, Segment};
use super::sheets::{Cutter, Window};
use crate::Error;
use crate::config::Fields;
use crate::tower::Shape;

const IMAGE: &str = "<image>";
const BORDER: &str = "<fake_token_around_image>";
const OVERVIEW: &str = "<global-img>";
/// Past this, transformers scales a picture down again.
const MAX_EDGE: usize = 4096;

#[derive(Clone, Copy, Debug)]
pub(super) struct Rules {
    pixels: Pixels,
    /// What the longer side is first scaled to.
    longest: u32,
    splits: bool,
}

impl Rules {
    pub(super) fn read(fields: Fields<'_>, shape: &Shape) -> Result<Self, Error> {
        let edge = |key: &str, usual: usize| match fields.object(key)? {
            Some(size) => size.count("longest_edge", MAX_EDGE),
            None => Ok(usual),
        };
        if edge("max_image_size", shape.image)? != shape.image {
            return Err(fields.wrong("max_image_size", format!("the tower's {}", shape.image)));
        }
        Ok(Self {
            pixels: Pixels::read(fields, Filter::Lanczos)?,
            longest: edge("size", 4 * shape.image)? as u32,
            splits: fields.flag_or("do_image_splitting", true)?,
        })
    }

    pub(super) fn plan(&self, cutter: &Arc<Cutter>, size: Size) -> Plan {
        let tile = cutter.shape.image as u32;
        let square = Size::new(tile, tile);
        let mut plan = Plan::new(cutter, self.pixels, IMAGE);
        let scaled = rescale(size, |_| self.longest, |shorter| shorter.next_multiple_of(2));
        let whole_tiles = |side: u32| side.max(1).next_multiple_of(tile);
        let tiled = rescale(scaled, whole_tiles, whole_tiles);
        let mut label = String::new();
        if self.splits && tiled != square {
            plan.sizes = vec![tiled, square];
            for row in 0..tiled.height / tile {
                for column in 0..tiled.width / tile {
                    label += &format!("{BORDER}<row_{}_col_{}>", row + 1, column + 1);
                    let window =
                        Window { first: 0, left: column * tile, top: row * tile, size: square };
                    plan.segments.extend([
                        Segment::Text(std::mem::take(&mut label)),
                        Segment::ImageTile(window),
                    ]);
                }
                label += "\n";
            }
            label += "\n";
        } else {
            plan.sizes = vec![square];
        }
        let overview = Window { first: plan.sizes.len() - 1, left: 0, top: 0, size: square };
        plan.segments.extend([
            Segment::Text(format!("{label}{BORDER}{OVERVIEW}")),
            Segment::ImageTile(overview),
            Segment::Text(BORDER.into()),
        ]);
        Plan { first_scaled: Some(scaled), ..plan }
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

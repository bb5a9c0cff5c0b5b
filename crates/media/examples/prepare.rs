//! Prints the seconds from an image's bytes to a Qwen3.5 tower's input, and that input's length.
//! `tests/benches/compare_jpeg.py` runs it beside Pillow.

use std::error::Error;
use std::time::Instant;
use std::{env, fs};

use ninfer_media::{Image, Limits};
use ninfer_models::Model;

fn main() -> Result<(), Box<dyn Error>> {
    let file = fs::read(env::args_os().nth(1).ok_or("name an image")?)?;
    let tower = Model::open("synthetic:tiny-vision".as_ref())?.tower(None)?.ok_or("no tower")?;

    let started = Instant::now();
    let image = Image::open(&file, &Limits::default())?;
    let prepared = tower.processor().plan_image(image.size())?.image(&image.decode()?);
    let image_tile = prepared.picture().tile(0);
    println!("{} {}", started.elapsed().as_secs_f64(), image_tile.coordinates.len());
    Ok(())
}

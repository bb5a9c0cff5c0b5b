//! Transparency, which models do not see.

use rayon::prelude::*;

use super::to_byte;
use crate::ffmpeg::DecodedFrame;

/// A pixel with no channel below this cannot be told from a white page.
const NEARLY_WHITE: u8 = 224;

/// Every pixel's opacity.
pub(super) fn read(frame: &DecodedFrame, component: usize, depth: u32) -> Vec<u8> {
    let step = 1.0 / ((1u32 << depth) - 1) as f32;
    let mut opacity = vec![0; frame.size().pixels() as usize];
    let rows = opacity.par_chunks_mut(frame.size().width as usize).enumerate();
    rows.for_each_init(Vec::new, |samples, (y, row)| {
        frame.read(component, y, samples);
        for (byte, &sample) in row.iter_mut().zip(&*samples) {
            *byte = to_byte(f32::from(sample) * step);
        }
    });
    opacity
}

/// Lays the pixels on white, or on black if white would leave a blank page.
pub(super) fn flatten(pixels: &mut [[u8; 3]], opacity: &[u8], premultiplied: bool) {
    if opacity.iter().all(|&opacity| opacity == u8::MAX) {
        return;
    }
    let lay = |pixel: [u8; 3], opacity: u8, ground: u32| {
        let share = if premultiplied { 255 } else { u32::from(opacity) };
        let behind = ground * u32::from(u8::MAX - opacity);
        pixel.map(|level| ((u32::from(level) * share + behind + 127) / 255).min(255) as u8)
    };
    let shows = |ground: u32, visible: fn(u8) -> bool| {
        (pixels.iter().zip(opacity)).any(|(&p, &a)| lay(p, a, ground).into_iter().any(visible))
    };
    let dark = !shows(255, |level| level < NEARLY_WHITE) && shows(0, |level| level > !NEARLY_WHITE);
    let ground = if dark { 0 } else { 255 };
    let pixels = pixels.par_iter_mut().zip(opacity).with_min_len(1 << 14);
    pixels.for_each(|(pixel, &opacity)| *pixel = lay(*pixel, opacity, ground));
}

//! Bounds on the memory and the time that one file can take.

use crate::Error;

/// Each is checked before the work that it bounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Pixels in an image.
    pub image_pixels: u64,
    /// Pixels in one frame of a video. A decoder holds a few dozen frames.
    pub frame_pixels: u64,
    /// Frames in a video.
    pub frames: u64,
    /// Seconds from a video's first frame to its last.
    pub seconds: u64,
    /// Pixels in all the frames that must be decoded to reach the sampled ones.
    pub decoded_pixels: u64,
    /// Pixels in all the sampled frames, once resized.
    pub sampled_pixels: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            image_pixels: 64 << 20,
            // 8K.
            frame_pixels: 8192 * 4320,
            frames: 100_000,
            seconds: 600,
            // Ten minutes of 4K at 30 frames a second.
            decoded_pixels: 150_000_000_000,
            sampled_pixels: 128 << 20,
        }
    }
}

/// Refuses an `amount` above `limit`.
pub(crate) fn check(
    amount: u64,
    limit: u64,
    unit: &'static str,
    what: impl FnOnce() -> String,
) -> Result<(), Error> {
    if amount > limit { Err(Error::OverLimit { what: what(), limit, unit }) } else { Ok(()) }
}

//! What decoders and models' processors share: RGB pictures, resizing that gives the bytes of
//! Pillow or torchvision, and the choice of a clip's frames.

mod clip;
mod resize;
mod rgb;
mod taps;

pub use clip::{Clip, FrameSampling};
pub use rgb::{Rgb, Size};
pub use taps::{Arithmetic, Filter};

//! A prompt after tokenising, with any pictures in it.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

/// What a tower attends to at once: a picture, a tile of one, or a pair of frames.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ImageTile {
    /// One row of [input embeddings](crate::InputEmbeds) for each patch.
    pub pixel_values: Vec<f32>,
    /// Each patch's RoPE coordinates.
    pub coordinates: Vec<[u32; 3]>,
}

/// An image or a video. Its image tiles are many times larger than its pixels, and are not needed
/// where the picture's tokens are cached, so they are made on demand.
pub trait Picture: Send + Sync {
    /// The image tile behind [`PlacedPicture::placeholders`]`[index]`.
    fn tile(&self, index: usize) -> ImageTile;
}

impl Picture for Vec<ImageTile> {
    fn tile(&self, index: usize) -> ImageTile {
        self[index].clone()
    }
}

/// A picture and the tokens that stand for it.
#[derive(Clone)]
pub struct PlacedPicture {
    /// A cryptographic hash of all that decides the image tiles. Prompts share cached tokens by it.
    pub digest: [u8; 32],
    /// The tower's input.
    pub picture: Arc<dyn Picture>,
    /// For each image tile, the positions that take the tower's output rows, in rising order.
    pub placeholders: Vec<Range<usize>>,
}

/// A model's input: what the engine, the generation loop and the server hold of a tokenised prompt.
#[derive(Clone, Debug, Default)]
pub struct Prompt {
    /// Token ids, with a placeholder wherever a picture's row goes.
    pub tokens: Vec<u32>,
    /// Each token's RoPE coordinates, or none where they equal the positions. Later tokens go on
    /// from the largest of them.
    pub coordinates: Vec<[u32; 3]>,
    /// The pictures, in order.
    pub pictures: Vec<PlacedPicture>,
}

impl From<Vec<u32>> for Prompt {
    fn from(tokens: Vec<u32>) -> Self {
        Self { tokens, ..Self::default() }
    }
}

impl fmt::Debug for PlacedPicture {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "a picture at {:?}", self.placeholders)
    }
}

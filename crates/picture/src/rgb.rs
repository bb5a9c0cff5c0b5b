//! A picture in memory.

use std::fmt;

/// A width and a height, in pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "the names say it")]
pub struct Size {
    pub width: u32,
    pub height: u32,
}

impl Size {
    /// The width comes first.
    pub const fn new(width: u32, height: u32) -> Self {
        Self { width, height }
    }

    /// The area.
    pub const fn pixels(self) -> u64 {
        self.width as u64 * self.height as u64
    }
}

impl fmt::Display for Size {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}x{}", self.width, self.height)
    }
}

/// Rows from the top, each with a red, a green and a blue byte for every pixel. Never empty.
#[derive(Clone, PartialEq, Eq)]
pub struct Rgb {
    size: Size,
    data: Vec<u8>,
}

impl Rgb {
    /// # Panics
    /// If the size is empty, or `data` does not hold three bytes for each pixel.
    pub fn new(size: Size, data: Vec<u8>) -> Self {
        assert!(size.pixels() > 0, "a picture cannot be {size}");
        assert_eq!(data.len() as u64, 3 * size.pixels(), "bytes of a picture of {size}");
        Self { size, data }
    }

    /// The width and the height.
    pub fn size(&self) -> Size {
        self.size
    }

    /// All rows, with no gaps.
    pub fn data(&self) -> &[u8] {
        &self.data
    }

    /// The bytes of row `y`.
    pub fn row(&self, y: u32) -> &[u8] {
        let length = 3 * self.size.width as usize;
        &self.data[y as usize * length..][..length]
    }
}

impl fmt::Debug for Rgb {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "Rgb({})", self.size)
    }
}

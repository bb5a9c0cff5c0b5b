//! The fixed-point weights of an antialiased resize along one axis.

use std::f64::consts::PI;
use std::ops::Range;

/// The shape of the weights. When shrinking, it widens by the scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Filter {
    /// A triangle.
    Bilinear,
    /// Keys' cubic with `a = -0.5`.
    Bicubic,
    /// Three lobes.
    Lanczos,
}

/// Whose rounding to reproduce. The two differ by a level or so in a few bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Arithmetic {
    /// Weights scaled to fill 16 bits, as torchvision resizes bytes on the CPU.
    Torchvision,
    /// Weights with 22 fractional bits.
    Pillow,
}

const MAX_SHIFT: u32 = 22;

impl Filter {
    fn radius(self) -> f64 {
        match self {
            Self::Bilinear => 1.0,
            Self::Bicubic => 2.0,
            Self::Lanczos => 3.0,
        }
    }

    fn weight(self, offset: f64) -> f64 {
        let x = offset.abs();
        let sinc = |x: f64| if x == 0.0 { 1.0 } else { (x * PI).sin() / (x * PI) };
        match self {
            _ if x >= self.radius() => 0.0,
            Self::Bilinear => 1.0 - x,
            Self::Bicubic if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
            Self::Bicubic => (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5,
            Self::Lanczos => sinc(x) * sinc(x / 3.0),
        }
    }
}

/// For each output position, a run of input positions and their weights.
pub(crate) struct Taps {
    runs: Vec<TapRun>,
    weights: Vec<i32>,
    /// The weights' fractional bits.
    pub(crate) shift: u32,
}

struct TapRun {
    /// The first input position.
    first: usize,
    /// Its part of all the weights.
    weights: Range<usize>,
}

impl Taps {
    pub(crate) fn new(from: usize, to: usize, filter: Filter, arithmetic: Arithmetic) -> Self {
        let scale = from as f64 / to as f64;
        let support = filter.radius() * scale.max(1.0);
        let narrowing = 1.0 / scale.max(1.0);
        let mut runs = Vec::with_capacity(to);
        let mut exact = Vec::new();
        for position in 0..to {
            let centre = (position as f64 + 0.5) * scale;
            let first = (centre - support + 0.5) as usize;
            let end = ((centre + support + 0.5) as usize).min(from);
            let start = exact.len();
            exact
                .extend((first..end).map(|x| filter.weight((x as f64 - centre + 0.5) * narrowing)));
            let total: f64 = exact[start..].iter().sum();
            for weight in &mut exact[start..] {
                *weight /= total;
            }
            runs.push(TapRun { first, weights: start..exact.len() });
        }
        let fixed = |weight: f64, shift: u32| (weight * f64::from(1 << shift)).round() as i32;
        let largest = exact.iter().copied().fold(0.0, f64::max);
        let overflows = |shift: &u32| fixed(largest, shift + 1) > i16::MAX.into();
        let shift = match arithmetic {
            Arithmetic::Torchvision => (0..MAX_SHIFT).find(overflows).unwrap_or(MAX_SHIFT),
            Arithmetic::Pillow => MAX_SHIFT,
        };
        Self { runs, weights: exact.iter().map(|&weight| fixed(weight, shift)).collect(), shift }
    }

    /// The first input position of an output position, and the weights from there on.
    pub(crate) fn at(&self, position: usize) -> (usize, &[i32]) {
        let run = &self.runs[position];
        (run.first, &self.weights[run.weights.clone()])
    }
}

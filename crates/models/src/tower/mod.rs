//! Vision towers: transformers over patches, whose output rows stand in for tokens.

mod lower;
mod shape;
mod weight;

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use ninfer_chat::Resources;
use ninfer_program::Program;
use ninfer_weights::{Format, Matrix};

pub(crate) use self::shape::{Kind, Shape};
pub(crate) use self::weight::{Piece, Slot, Weight};
use crate::{Error, Processor, recipe};

/// A tower's weights. A vector is held as a column.
pub(crate) type Weights = BTreeMap<Weight, Matrix>;

/// A tower as any kind of file gives it.
pub(crate) struct Parts {
    /// The folder or file that it came from.
    pub(crate) path: PathBuf,
    pub(crate) shape: Shape,
    pub(crate) weights: Weights,
    /// Those of the processor's [files](crate::processor::FILES) that it has.
    pub(crate) files: Resources,
}

impl Parts {
    pub(crate) fn quantized(&self, quantize: Option<Format>) -> Result<Weights, Error> {
        let mut weights = self.weights.clone();
        if let Some(target) = recipe::target(quantize)? {
            for (_, matrix) in weights.iter_mut().filter(|(weight, _)| weight.is_packed()) {
                *matrix =
                    matrix.quantize(recipe::companion(matrix.cols(), matrix.format(), target));
            }
        }
        Ok(weights)
    }
}

/// A model's vision tower, and the processor that makes its input.
pub struct Tower {
    pub(crate) parts: Parts,
    processor: Processor,
}

impl Tower {
    pub(crate) fn new(parts: Parts) -> Result<Self, Error> {
        Ok(Self { processor: Processor::new(&parts)?, parts })
    }

    /// The tower as ops. It takes one [`ImageTile`](ninfer_program::ImageTile) a span, and gives one row
    /// for each pick. `quantize` is the text model's; any but BF16 means eight bits here.
    pub fn program(&self, quantize: Option<Format>) -> Result<Program, Error> {
        let program = lower::lower(&self.parts.shape, &self.parts.quantized(quantize)?);
        program.map_err(|error| Error::model(&self.parts.path, error))
    }

    /// What turns pixels into the tower's input.
    pub fn processor(&self) -> &Processor {
        &self.processor
    }
}

impl fmt::Debug for Tower {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.parts.shape.fmt(formatter)
    }
}

//! An opened vision tower.

use std::fmt;

use ninfer_program::Program;
use ninfer_weights::Format;

use crate::Error;
use crate::processor::Processor;
use crate::towers::TowerModel;

/// A model's vision tower, and the processor that makes its input.
pub struct Tower {
    pub(crate) encoder: TowerModel,
    processor: Processor,
}

impl Tower {
    pub(crate) fn new(encoder: TowerModel) -> Result<Self, Error> {
        Ok(Self { processor: encoder.processor()?, encoder })
    }

    /// The tower as ops. It takes one [`ImageTile`](ninfer_program::ImageTile) a span, and gives
    /// one row for each logits request. `quantize` is the text model's; any format but BF16 means
    /// eight bits here.
    pub fn program(&self, quantize: Option<Format>) -> Result<Program, Error> {
        self.encoder.program(quantize)
    }

    /// What turns pixels into the tower's input.
    pub fn processor(&self) -> &Processor {
        &self.processor
    }
}

impl fmt::Debug for Tower {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.encoder.config.fmt(formatter)
    }
}

//! The matrices that are on the card, so that one which two ops share is stored once.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use ninfer_weights::{Matrix, MatrixId, Row, RowSource};

use super::layout::{Packed, TILE_ROWS};
use super::upload::upload;
use crate::CudaError;
use crate::driver::Ptr;
use crate::loader::Loader;

/// The rows of gate, and then of up, in one strip of a gated pair.
pub(crate) const GATED_ROWS: usize = TILE_ROWS / 2;

#[derive(PartialEq, Eq, Hash)]
enum Key {
    Stacked(Vec<MatrixId>),
    Gated(MatrixId, MatrixId),
}

/// Takes the program's own matrices, whose ids last as long as the load.
#[derive(Default)]
pub(crate) struct Weights {
    packed: HashMap<Key, Packed>,
    reported: HashSet<MatrixId>,
    /// The counters that every Linear shares.
    pub(super) arrivals: Option<Ptr>,
}

impl Weights {
    /// The rows of `parts`, which are alike in format and width, one after another.
    pub(crate) fn stacked(
        &mut self,
        loader: &mut Loader,
        parts: &[Matrix],
    ) -> Result<Packed, CudaError> {
        let whole = Matrix::stack(parts).expect("the parts are alike");
        self.pack(loader, Key::Stacked(parts.iter().map(Matrix::id).collect()), &whole, parts)
    }

    /// Strips of eight rows of `gate` over the same eight of `up`, which leaves both factors of a
    /// SwiGLU in one lane. The two are alike in format and shape.
    pub(crate) fn gated(
        &mut self,
        loader: &mut Loader,
        gate: &Matrix,
        up: &Matrix,
    ) -> Result<Packed, CudaError> {
        let parts = [gate.clone(), up.clone()];
        let rows = 2 * gate.rows().next_multiple_of(GATED_ROWS);
        let whole = Matrix::new(gate.format(), rows, gate.cols(), Gated(parts.clone()));
        self.pack(loader, Key::Gated(gate.id(), up.id()), &whole, &parts)
    }

    /// Any arrangement of the rows of `sources`, which is not shared with other ops.
    pub(crate) fn arranged(
        &mut self,
        loader: &mut Loader,
        whole: &Matrix,
        sources: &[Matrix],
    ) -> Result<Packed, CudaError> {
        let packed = upload(loader, whole)?;
        for source in sources.iter().filter(|source| self.reported.insert(source.id())) {
            loader.progress(source.bytes());
        }
        Ok(packed)
    }

    fn pack(
        &mut self,
        loader: &mut Loader,
        key: Key,
        whole: &Matrix,
        sources: &[Matrix],
    ) -> Result<Packed, CudaError> {
        if let Some(&packed) = self.packed.get(&key) {
            return Ok(packed);
        }
        let packed = self.arranged(loader, whole, sources)?;
        self.packed.insert(key, packed);
        Ok(packed)
    }
}

struct Gated([Matrix; 2]);

impl RowSource for Gated {
    fn read(&self, index: usize, row: &mut Row) {
        let part = &self.0[index / GATED_ROWS % 2];
        let index = index / TILE_ROWS * GATED_ROWS + index % GATED_ROWS;
        part.read(index.min(part.rows() - 1), row);
    }

    fn release(&self, rows: Range<usize>) {
        for part in &self.0 {
            part.release_rows(rows.start / 2..part.rows().min(rows.end / 2));
        }
    }
}

//! What [`Backend::load`](crate::Backend::load) reports while it repacks weights.

use std::collections::HashSet;

use ninfer_weights::{Matrix, MatrixId};

/// Reports each distinct matrix once, however many ops or packings use it, so that the reports add
/// up to [`Program::weight_bytes`](crate::Program::weight_bytes).
pub struct MatrixProgress<'a> {
    report: &'a (dyn Fn(u64) + Sync),
    reported: HashSet<MatrixId>,
}

impl<'a> MatrixProgress<'a> {
    /// `report` is the `progress` that `load` was given.
    pub fn new(report: &'a (dyn Fn(u64) + Sync)) -> Self {
        Self { report, reported: HashSet::new() }
    }

    /// Says that one of the program's matrices has been packed.
    pub fn done(&mut self, matrix: &Matrix) {
        if self.reported.insert(matrix.id()) {
            (self.report)(matrix.bytes());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;

    #[test]
    fn a_tied_matrix_is_reported_once() {
        let table = Matrix::from_values(2, vec![0.0; 4]);
        let other = Matrix::from_values(2, vec![0.0; 2]);
        let reports = Mutex::new(Vec::new());
        let report = |bytes| reports.lock().unwrap().push(bytes);
        let mut progress = MatrixProgress::new(&report);
        for matrix in [&table, &other, &table.clone()] {
            progress.done(matrix);
        }
        assert_eq!(*reports.lock().unwrap(), [16, 8]);
    }
}

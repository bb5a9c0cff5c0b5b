//! A Linear's matrices as the kernels take them: the records of kernels/cuda/linear/products.cuh.

use ninfer_program::{Epilogue, Linear};
use ninfer_weights::Matrix;

use super::layout::{Packed, TILE_ROWS};
use super::tiling::Share;
use super::weights::{GATED_ROWS, Weights};
use crate::CudaError;
use crate::driver::Ptr;
use crate::loader::{Loader, View};

const MOST_SEGMENTS: usize = 4;

#[derive(Clone, Copy)]
#[repr(u32)]
enum DeviceFinish {
    Store,
    Add,
    SwiGlu,
    HandedOn,
}

/// `Panels` of panels.cuh: inputs in bf16.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Panels {
    pub(super) first: Ptr,
    pub(super) tokens: u32,
    pub(super) cols: u32,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Segment {
    matrix: Packed,
    bias: Ptr,
    first_column: u32,
    columns: u32,
    share: Share,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Products {
    segments: [Segment; MOST_SEGMENTS],
    output: View,
    next: Panels,
    finish: DeviceFinish,
    tokens: u32,
}

/// The matrices that one launch multiplies by. Most ops have one pass.
pub(super) struct Pass {
    pub(super) matrices: Vec<Packed>,
    products: Products,
}

impl Pass {
    fn new(segments: &[Segment], output: View, finish: DeviceFinish) -> Self {
        let mut unused = Segment::default();
        unused.share.first_block = u32::MAX;
        let mut all = [unused; MOST_SEGMENTS];
        all[..segments.len()].copy_from_slice(segments);
        Self {
            matrices: segments.iter().map(|segment| segment.matrix).collect(),
            products: Products {
                segments: all,
                output,
                next: Panels::default(),
                finish,
                tokens: 0,
            },
        }
    }

    /// The pass over some of these matrices, unless none is wanted.
    pub(super) fn only(&self, wanted: impl Fn(&Packed) -> bool) -> Option<Self> {
        let all = self.products.segments[..self.matrices.len()].iter().copied();
        let own: Vec<Segment> = all.filter(|segment| wanted(&segment.matrix)).collect();
        (!own.is_empty()).then(|| Self::new(&own, self.products.output, self.products.finish))
    }

    /// The record for one launch, and its grid. A SwiGLU may write `next` instead of its output.
    pub(super) fn shared_out(
        &self,
        shares: &[Share],
        tokens: u32,
        next: Option<Panels>,
    ) -> (Products, [u32; 3]) {
        let mut products = Products { tokens, ..self.products };
        if let Some(next) = next {
            (products.next, products.finish) = (next, DeviceFinish::HandedOn);
        }
        for (segment, share) in products.segments.iter_mut().zip(shares) {
            segment.share = *share;
        }
        (products, [shares.iter().map(|share| share.blocks).sum(), 1, 1])
    }
}

/// Whether the op is a SwiGLU whose matrices cannot share strips.
pub(super) fn gates_apart(op: &Linear) -> bool {
    op.epilogue == Epilogue::SwiGlu && op.matrices[0].format() != op.matrices[1].format()
}

/// Uploads the op's matrices and biases. If it [`gates_apart`], up's products go to `up`.
pub(super) fn passes(
    weights: &mut Weights,
    loader: &mut Loader,
    op: &Linear,
    up: View,
) -> Result<Vec<Pass>, CudaError> {
    let output = loader.view(op.output.columns(0));
    let runs: Vec<&[Matrix]> = op.matrices.chunk_by(|a, b| a.format() == b.format()).collect();
    if let (Epilogue::SwiGlu, [[gate, up]]) = (op.epilogue, &runs[..]) {
        let matrix = weights.gated(loader, gate, up)?;
        let rows = gate.rows();
        let bias = upload_bias(loader, op, matrix, |row| {
            let column = row / TILE_ROWS * GATED_ROWS + row % GATED_ROWS;
            row / GATED_ROWS % 2 * rows + column
        })?;
        let segment = Segment { matrix, bias, columns: rows as u32, ..Segment::default() };
        return Ok(vec![Pass::new(&[segment], output, DeviceFinish::SwiGlu)]);
    }

    let (mut segments, mut first) = (Vec::new(), 0);
    for run in runs {
        let matrix = weights.stacked(loader, run)?;
        let bias = upload_bias(loader, op, matrix, |row| first + row)?;
        let rows: usize = run.iter().map(Matrix::rows).sum();
        let (first_column, columns) = ((first % op.output_width()) as u32, rows as u32);
        segments.push(Segment { matrix, bias, first_column, columns, share: Share::default() });
        first += rows;
    }
    let together = |finish| {
        segments.chunks(MOST_SEGMENTS).map(|segments| Pass::new(segments, output, finish)).collect()
    };
    Ok(match op.epilogue {
        // A GELU is an op of its own.
        Epilogue::Store | Epilogue::Gelu | Epilogue::GeluTanh => together(DeviceFinish::Store),
        Epilogue::Add => together(DeviceFinish::Add),
        Epilogue::SwiGlu => vec![
            Pass::new(&segments[..1], output, DeviceFinish::Store),
            Pass::new(&segments[1..], up, DeviceFinish::Store),
        ],
    })
}

/// `product` says which of the op's products a row of `matrix` is.
fn upload_bias(
    loader: &mut Loader,
    op: &Linear,
    matrix: Packed,
    product: impl Fn(usize) -> usize,
) -> Result<Ptr, CudaError> {
    let Some(bias) = &op.bias else { return Ok(Ptr::NULL) };
    let rows = 0..matrix.strips as usize * TILE_ROWS;
    let values: Vec<f32> = rows.map(|row| bias.get(product(row)).copied().unwrap_or(0.0)).collect();
    loader.constant(&values)
}

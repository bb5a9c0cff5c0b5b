//! What an op may ask for while it is loaded.
//!
//! Every op is loaded twice by the same code: dry, to add up its memory, and then into one zeroed
//! allocation of that size. So the footprint cannot drift from what loading takes.

use bytemuck::Pod;
use ninfer_program::{Buffer, Capacity, Columns, MatrixProgress, Op, Program, Rows};
use ninfer_weights::Matrix;

use crate::CudaError;
use crate::card::Card;
use crate::driver::{Carveout, CudaStream, Kernel, KernelParameters, Ptr, View};

const ALIGNMENT: usize = 256;

/// Where a real load goes.
pub(crate) struct LoadTarget<'a> {
    pub(crate) stream: &'a CudaStream,
    /// The allocation, which begins with the scratch region.
    pub(crate) start: Ptr,
    pub(crate) scratch_bytes: usize,
    pub(crate) progress: MatrixProgress<'a>,
}

/// A row-major, single-precision buffer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Activation {
    pub(crate) ptr: Ptr,
    /// Values from one row to the next: `width` rounded up to 8. The padding stays zero.
    pub(crate) stride: u32,
    pub(crate) width: u32,
    pub(crate) rows: Rows,
}

/// Hands out memory and kernels.
pub(crate) struct Loader<'a> {
    pub(crate) capacity: Capacity,
    pub(crate) card: &'a Card,
    target: Option<LoadTarget<'a>>,
    buffers: Vec<Activation>,
    /// Of all the program's kernels.
    carveout: Carveout,
    permanent_bytes: usize,
    scratch_bytes: usize,
}

impl<'a> Loader<'a> {
    pub(crate) fn new(
        program: &Program,
        capacity: &Capacity,
        card: &'a Card,
        target: Option<LoadTarget<'a>>,
    ) -> Self {
        // A multiprocessor cannot change its carve-out while any block runs, so the experts' kernels
        // overlap only if all kernels ask for the same. Dense models do better with more L1 cache.
        let has_experts = program.ops().iter().any(|op| matches!(op, Op::Experts(_)));
        let carveout = if has_experts && card.capabilities.coresident_decode {
            Carveout::AllShared
        } else {
            Carveout::DriversChoice
        };
        let mut loader = Self {
            capacity: *capacity,
            card,
            target,
            buffers: Vec::new(),
            carveout,
            permanent_bytes: 0,
            scratch_bytes: 0,
        };
        for shape in program.buffers() {
            let stride = shape.width.next_multiple_of(8);
            let ptr = loader.alloc(capacity.rows(shape.rows).saturating_mul(4 * stride));
            loader.buffers.push(Activation {
                ptr,
                stride: stride as u32,
                width: shape.width as u32,
                rows: shape.rows,
            });
        }
        loader
    }

    /// Whether memory is only being added up. Addresses are then made up, and nothing is written.
    pub(crate) fn is_dry(&self) -> bool {
        self.target.is_none()
    }

    pub(crate) fn buffer(&self, buffer: Buffer) -> Activation {
        self.buffers[buffer.index()]
    }

    pub(crate) fn view(&self, columns: Columns) -> View {
        let buffer = self.buffer(columns.buffer);
        View { first: buffer.ptr.offset(4 * columns.start), stride: buffer.stride.into() }
    }

    /// Zeroed memory that lasts as long as the executor, aligned to 256 bytes.
    pub(crate) fn alloc(&mut self, bytes: usize) -> Ptr {
        let scratch_bytes = self.target.as_ref().map_or(0, |target| target.scratch_bytes);
        let ptr = self.start().offset(scratch_bytes).offset(self.permanent_bytes);
        self.permanent_bytes = self.permanent_bytes.saturating_add(aligned(bytes));
        ptr
    }

    /// Cuts aligned parts of the given sizes from the scratch region, which grows to hold them. All
    /// ops share that region, so it keeps nothing from one op to the next.
    pub(crate) fn scratch_parts<const N: usize>(&mut self, bytes: [usize; N]) -> [Ptr; N] {
        let mut parts = [Ptr::NULL; N];
        let mut end = 0usize;
        for (part, bytes) in parts.iter_mut().zip(bytes) {
            *part = self.start().offset(end);
            end = end.saturating_add(aligned(bytes));
        }
        self.scratch_bytes = self.scratch_bytes.max(end);
        parts
    }

    pub(crate) fn constant<T: Pod>(&mut self, values: &[T]) -> Result<Ptr, CudaError> {
        let ptr = self.alloc(size_of_val(values));
        self.write(ptr, bytemuck::cast_slice(values))?;
        Ok(ptr)
    }

    /// Copies to the card and waits. Any thread may call it.
    pub(crate) fn write(&self, to: Ptr, bytes: &[u8]) -> Result<(), CudaError> {
        match &self.target {
            Some(target) if !bytes.is_empty() => target.stream.upload(to, bytes),
            _ => Ok(()),
        }
    }

    /// Reports that one of the program's matrices is on the card.
    pub(crate) fn report_done(&mut self, matrix: &Matrix) {
        if let Some(target) = &mut self.target {
            target.progress.done(matrix);
        }
    }

    /// The entry point `name` of the manifest's translation `unit`.
    pub(crate) fn kernel<P: KernelParameters>(
        &self,
        unit: &'static str,
        name: &str,
    ) -> Result<Kernel<P>, CudaError> {
        match &self.target {
            Some(target) => Kernel::load(&target.stream.context, unit, name, self.carveout),
            None => Ok(Kernel::placeholder()),
        }
    }

    pub(crate) fn scratch_bytes(&self) -> usize {
        self.scratch_bytes
    }

    pub(crate) fn total_bytes(&self) -> usize {
        self.scratch_bytes.saturating_add(self.permanent_bytes)
    }

    fn start(&self) -> Ptr {
        self.target.as_ref().map_or(Ptr(ALIGNMENT as u64), |target| target.start)
    }
}

/// Saturates, so that an absurd capacity measures as too large instead of wrapping.
fn aligned(bytes: usize) -> usize {
    bytes.checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX)
}

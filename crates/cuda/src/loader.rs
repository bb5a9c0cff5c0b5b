//! What an op may ask for while it is loaded.
//!
//! Every op is loaded twice by the same code: dry, to add up its memory, and then into one zeroed
//! allocation of that size. So the footprint cannot drift from what loading takes.

use bytemuck::Pod;
use ninfer_program::{Buffer, Capacity, Columns, Op, Program, Rows};

use crate::CudaError;
use crate::driver::{Context, Kernel, Ptr, Stream};
use crate::launch::Card;

const ALIGNMENT: usize = 256;

/// Where a real load goes.
pub(crate) struct Target<'a> {
    pub(crate) stream: &'a Stream,
    /// The allocation, which begins with the scratch region.
    pub(crate) start: Ptr,
    pub(crate) scratch_bytes: usize,
    pub(crate) progress: &'a (dyn Fn(u64) + Sync),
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

/// `View` of common.cuh: the rows of a buffer, from some column on.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct View {
    pub(crate) first: Ptr,
    pub(crate) stride: u64,
}

/// Hands out memory and kernels.
pub(crate) struct Loader<'a> {
    pub(crate) capacity: Capacity,
    pub(crate) card: &'a Card,
    target: Option<Target<'a>>,
    buffers: Vec<Activation>,
    /// Whether kernels ask for all of L1 as shared memory. The split is fixed while any block runs,
    /// so the experts' kernels overlap only if all ask; dense models do better with the cache.
    most_shared: bool,
    permanent_bytes: usize,
    scratch_bytes: usize,
}

impl<'a> Loader<'a> {
    pub(crate) fn new(
        program: &Program,
        capacity: &Capacity,
        card: &'a Card,
        target: Option<Target<'a>>,
    ) -> Self {
        let (capacity, buffers) = (*capacity, Vec::new());
        let has_experts = program.ops().iter().any(|op| matches!(op, Op::Experts(_)));
        let most_shared = has_experts && card.capabilities.coresident_decode;
        let mut loader = Self {
            capacity,
            card,
            target,
            buffers,
            most_shared,
            permanent_bytes: 0,
            scratch_bytes: 0,
        };
        for shape in program.buffers() {
            let stride = shape.width.next_multiple_of(8);
            let ptr = loader.alloc(capacity.rows(shape.rows).saturating_mul(4 * stride));
            let (stride, width) = (stride as u32, shape.width as u32);
            loader.buffers.push(Activation { ptr, stride, width, rows: shape.rows });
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

    /// The one region that all ops share, grown to at least `bytes`. It keeps nothing between ops.
    pub(crate) fn scratch(&mut self, bytes: usize) -> Ptr {
        self.scratch_bytes = self.scratch_bytes.max(aligned(bytes));
        self.start()
    }

    /// Cuts the scratch region into aligned parts of the given sizes.
    pub(crate) fn scratch_parts<const N: usize>(&mut self, bytes: [usize; N]) -> [Ptr; N] {
        let mut end = 0usize;
        bytes.map(|bytes| {
            let start = end;
            end = end.saturating_add(aligned(bytes));
            self.scratch(end).offset(start)
        })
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

    /// Reports that a matrix of this packed size is on the card.
    pub(crate) fn progress(&self, bytes: u64) {
        if let Some(target) = &self.target {
            (target.progress)(bytes);
        }
    }

    /// The card's context, unless the load is dry.
    pub(crate) fn context(&self) -> Option<&Context> {
        self.target.as_ref().map(|target| &*target.stream.context)
    }

    /// The entry point `name` of the manifest's translation unit `module`.
    pub(crate) fn kernel(&self, module: &str, name: &str) -> Result<Kernel, CudaError> {
        let find = |context: &Context| {
            context.kernel(module, name, self.card.shared_bytes, self.most_shared)
        };
        self.context().map_or(Ok(Kernel::NONE), find)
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

//! The kernels that plans launch. Each back end has a source for every one, which takes the arguments
//! that `ops` passes, in that order.

use ninfer_program::KvFormat;
use ninfer_weights::Format;

/// A kernel, with all that may be fixed when it is compiled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    /// Decodes each token's row of a table.
    Embed(Format),
    /// Normalises rows if asked, and writes them as floats, in this form, or both.
    Prepare(InputForm),
    /// GEMM or GEMV, dense or grouped by expert, with its epilogue.
    Gemm(Format, GemmShape),
    /// The op of that name.
    Norm,
    /// The op of that name.
    AddNorm,
    /// The op of that name.
    Rescale,
    /// The op of that name.
    Clamp,
    /// The op of that name.
    GeGlu,
    /// The op of that name.
    Permute,
    /// Copies the rows that have logits requests.
    GatherLogitRows,
    /// Copies the previous step's hidden states.
    GatherPrevious,
    /// Normalises and rotates heads, and stores keys and values. It may choose its group's size.
    Append(HeadShape),
    /// Attends over one KV split for a tile of this many queries. It may choose its group's size.
    Attend(HeadShape, usize),
    /// Joins one head's KV splits. It may choose its group's size.
    MergeSplits,
    /// The delta net's convolution.
    Convolve,
    /// The delta net's recurrence, in groups of [`RECUR_GROUP`](Self::RECUR_GROUP), for keys of this
    /// many runs of 16.
    Recur(usize),
    /// The delta net's norm of one head. It may choose its group's size.
    GatedNorm,
    /// Finds each token's experts.
    ChooseExperts,
    /// Sorts the pairs of a token and an expert into tiles.
    SortPairs,
    /// Adds up the experts' results.
    AddExperts,
    /// Applies logit bias.
    AddBias,
    /// Ranks a segment of logits.
    Rank,
}

impl Kernel {
    /// The work-items in a group of [`Recur`](Self::Recur).
    pub const RECUR_GROUP: usize = 64;
}

/// The heads in a KV cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct HeadShape {
    /// A head's width, in runs of four values.
    pub quads: usize,
    /// How keys are stored.
    pub keys: KvFormat,
    /// How values are stored.
    pub values: KvFormat,
}

impl HeadShape {
    /// The queries in a tile of attention, unless a device has [longer](crate::Device::long_query_tile)
    /// ones. They share each key and value that is read.
    pub const QUERIES: usize = 8;
}

/// Input rows that share each weight that is decoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    /// How many.
    pub rows: usize,
    /// The most rows of a step, or of an average expert, for which this is the best tile.
    pub up_to: usize,
}

/// How a GEMM's groups lie over its work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GemmShape {
    /// The rows of its [`Tile`].
    pub tile_rows: usize,
    /// The row blocks of weights that a group multiplies them by.
    pub row_blocks: usize,
    /// The work-items in a group.
    pub group: usize,
    /// What it reads.
    pub input: InputForm,
}

/// How the rows that a GEMM reads are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum InputForm {
    /// As any buffer's.
    Floats,
    /// Each chunk is 32 signed bytes, and then four floats: their scale, and the scaled sums of the
    /// first half, the second, and both.
    Int8Chunks,
    /// Each chunk is 32 halves, and then four floats, of which the first is their scale.
    HalfChunks,
    /// Halves, each four in the order 0, 2, 1, 3, and after each row's a chunk that begins with their
    /// scale.
    HalfRows,
}

impl InputForm {
    pub(crate) const ALL: [Self; 4] =
        [Self::Floats, Self::Int8Chunks, Self::HalfChunks, Self::HalfRows];

    pub(crate) fn row_bytes(self, chunks: usize) -> usize {
        match self {
            Self::Floats => 128 * chunks,
            Self::Int8Chunks => 48 * chunks,
            Self::HalfChunks => 80 * chunks,
            Self::HalfRows => 64 * (chunks + 1),
        }
    }
}

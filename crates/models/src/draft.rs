//! The heads with which the MTP pass scores tokens.

use ninfer_weights::{Format, Matrix};

/// Rows that a derived head keeps from the vocabulary's end, where the control tokens are.
const LAST_ROWS: usize = 256;

/// Which tokens a draft can be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DraftVocab {
    /// Any: the text model's head scores them.
    Full,
    /// The frequent ones, scored by a smaller matrix: the file's proposal head, or one derived from
    /// the text model's.
    Reduced,
}

/// A smaller head, which scores only the frequent tokens.
pub(crate) struct Proposal {
    pub(crate) head: Matrix,
    /// The id of each row.
    pub(crate) tokens: Vec<u32>,
}

/// What a `.ninfer` file calls the two tensors of a [`Proposal`].
pub(crate) struct ProposalNames {
    pub(crate) head: &'static str,
    pub(crate) ids: &'static str,
}

impl Proposal {
    pub(crate) const NAMES: ProposalNames =
        ProposalNames { head: "proposal/head", ids: "proposal/token_ids" };

    /// About half of the first `tokens` rows of `head`, in the size and format of the published
    /// proposal heads. BPE learns its tokens in order of frequency, so the low ids are kept.
    pub(crate) fn derive(head: &Matrix, tokens: usize) -> Self {
        let rows = tokens.next_power_of_two().div_ceil(2);
        let last = LAST_ROWS.min(rows / 4);
        let kept: Vec<usize> = (0..rows - last).chain(tokens - last..tokens).collect();
        let tokens = kept.iter().map(|&id| id as u32).collect();
        Self { head: head.select(kept).quantize(Format::Q4), tokens }
    }
}

//! The records of kernels/cuda/experts/experts.cuh, which says what their fields mean.

use crate::driver::Ptr;
use crate::loader::View;
use crate::matmul::Packed;

pub(super) const GROUP_BYTES: usize = 16;
pub(super) const CHOICE_BYTES: usize = 12;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u32)]
pub(super) enum Finish {
    #[default]
    Gated,
    Gate,
    Up,
    Result,
    Logit,
}

/// The default is an absent bank.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(super) struct Bank {
    pub(super) weights: Packed,
    pub(super) inputs: Ptr,
    pub(super) outputs: Ptr,
    pub(super) input_stride: u32,
    pub(super) output_stride: u32,
    pub(super) strips: u32,
    pub(super) width: u32,
    pub(super) finish: Finish,
    pub(super) padding: u32,
}

/// The routed experts' bank and the shared expert's, which one launch serves together.
pub(super) type Banks = [Bank; 2];

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Parameters {
    pub(super) banks: Banks,
    pub(super) residual: View,
    pub(super) norm: Ptr,
    pub(super) normalised: Ptr,
    pub(super) logits: Ptr,
    pub(super) choices: Ptr,
    pub(super) lists: Ptr,
    pub(super) groups: Ptr,
    pub(super) first_rows: Ptr,
    pub(super) counters: Ptr,
    pub(super) tokens: u32,
    pub(super) hidden: u32,
    pub(super) experts: u32,
    pub(super) chosen: u32,
    pub(super) epsilon: f32,
    pub(super) group_tokens: u32,
    pub(super) buffer_bytes: u32,
    pub(super) stages: u32,
}

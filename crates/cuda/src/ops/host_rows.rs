//! Copies rows between the host and a stage's buffers. That happens between steps, so a stage's steps
//! replay graphs like any others.

use std::collections::HashMap;

use ninfer_program::{Buffer, Program};

use crate::CudaError;
use crate::driver::{CudaStream, View};
use crate::loader::Loader;

/// Where each buffer that the host may read or write is, and its width.
pub(crate) struct HostRows(HashMap<Buffer, (View, usize)>);

impl HostRows {
    pub(crate) fn new(program: &Program, loader: &Loader) -> Self {
        let place = |buffer: Buffer| {
            (buffer, (loader.view(buffer.columns(0)), program.shape(buffer).width))
        };
        Self(program.host_buffers().into_iter().flatten().map(place).collect())
    }

    /// One copy and one wait. The rows must have passed the step's rules.
    pub(crate) fn write(
        &self,
        stream: &CudaStream,
        buffer: Buffer,
        first: usize,
        values: &[f32],
    ) -> Result<(), CudaError> {
        let (view, width) = self.0[&buffer];
        stream.upload_columns(view.starting_at_row(first), values, width, 0..width)
    }

    /// One copy and one wait. The rows must have passed the step's rules.
    pub(crate) fn read(
        &self,
        stream: &CudaStream,
        buffer: Buffer,
        values: &mut [f32],
    ) -> Result<(), CudaError> {
        let (view, width) = self.0[&buffer];
        let stride = view.stride as usize;
        if stride == width {
            return stream.download(bytemuck::cast_slice_mut(values), view.first);
        }
        let mut padded = vec![0.0f32; values.len() / width * stride];
        stream.download(bytemuck::cast_slice_mut(&mut padded), view.first)?;
        for (row, padded) in values.chunks_exact_mut(width).zip(padded.chunks_exact(stride)) {
            row.copy_from_slice(&padded[..width]);
        }
        Ok(())
    }
}

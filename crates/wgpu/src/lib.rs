//! The portable GPU back end: Vulkan, Metal and OpenGL through wgpu, with one set of WGSL kernels.
//! Drivers are found when they are first used.
//!
//! `ninfer-gpu` plans the launches and packs the weights. This crate finds devices, shapes and
//! compiles the kernels for them, and carries out the launches.

mod abilities;
mod api;
mod backend;
mod device;
mod devices;
mod error;
mod memory;
mod native;
mod pipelines;
mod queue;
mod receipts;
mod recording;
mod shapes;
mod sources;
mod spirv;
#[cfg(test)]
mod translation_tests;

pub use api::Api;
pub use backend::{Options, Wgpu};
pub use devices::{DeviceInfo, DeviceKind, devices};
pub use error::WgpuError;

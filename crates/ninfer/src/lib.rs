//! The `ninfer` program: the one crate that names back ends and embeds kernels.

mod embedded;

pub use embedded::embedded;

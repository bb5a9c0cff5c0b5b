//! What a file may claim. Together these keep a refusal within a second and 200 MB.

/// Bytes in a GGUF header or a JSON directory.
pub(crate) const HEADER_BYTES: usize = 32 << 20;
/// Values in one header, array elements included.
pub(crate) const HEADER_VALUES: usize = 2_000_000;
/// Tensors in a model, and entries in any other table.
pub(crate) const ENTRIES: usize = 200_000;
/// Bytes in a GGUF key or tensor name.
pub(crate) const NAME_BYTES: usize = 1024;
/// Dimensions of a tensor.
pub(crate) const RANK: usize = 16;
/// Files of one model.
pub(crate) const FILES: usize = 4096;
/// Components of a container.
pub(crate) const COMPONENTS: usize = 16;
/// Bytes in a component's config.
pub(crate) const CONFIG_BYTES: usize = 32 << 10;
/// Bytes in a resource, such as a tokenizer.
pub(crate) const RESOURCE_BYTES: usize = 64 << 20;
/// Resources of one component.
pub(crate) const RESOURCES: usize = 64;

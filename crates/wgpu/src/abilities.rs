//! What a device offers the kernels, and the least that they need.

use wgpu::{Adapter, CooperativeScalarType, DownlevelFlags, Features};

use crate::{Api, native};

/// The work-items in most groups.
pub(crate) const GROUP: usize = 256;
/// The bytes of the longest `Arguments` of any kernel, and all that Vulkan promises.
pub(crate) const ARGUMENT_BYTES: usize = 128;
/// The most buffers that a kernel has.
pub(crate) const MOST_BUFFERS: usize = 8;
/// The workgroup memory that every kernel can do with.
pub(crate) const LEAST_SHARED_BYTES: usize = 32 << 10;

/// Each has a plain twin in the kernels.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Abilities {
    pub(crate) sub_groups: bool,
    /// Dot products of packed bytes.
    pub(crate) integer_dots: bool,
    pub(crate) matrices: Option<MatrixUnits>,
}

/// Cooperative matrices of halves, with sums in single precision.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MatrixUnits {
    /// Their rows, and their columns.
    pub(crate) size: usize,
    /// The widest that the driver may make a sub-group.
    pub(crate) sub_group: usize,
    /// Whether a matrix can be loaded from an array of vectors.
    pub(crate) wide_stores: bool,
    /// The workgroup memory that a kernel may have.
    pub(crate) shared_bytes: usize,
}

impl MatrixUnits {
    /// The most sub-groups that a kernel needs in a group.
    pub(crate) const MOST_PARTS: usize = 8;

    /// The work-items that make at least `parts` sub-groups.
    pub(crate) fn group(&self, parts: usize) -> usize {
        (parts * self.sub_group).max(64)
    }
}

impl Abilities {
    pub(crate) fn of(api: Api, adapter: &Adapter) -> Self {
        let limits = adapter.limits();
        let largest_group =
            limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x);
        let units = |size| {
            let sub_group = native::widest_sub_group(adapter).filter(|&width| width <= 64)?;
            (MatrixUnits::MOST_PARTS * sub_group <= largest_group as usize).then_some(MatrixUnits {
                size,
                sub_group,
                wide_stores: api == Api::Vulkan && size == 16,
                shared_bytes: limits.max_compute_workgroup_storage_size as usize,
            })
        };
        let sizes = adapter.cooperative_matrix_properties().into_iter().filter_map(|it| {
            let is_square = it.m_size == it.n_size && it.m_size == it.k_size;
            let is_mixed = it.ab_type == CooperativeScalarType::F16
                && it.cr_type == CooperativeScalarType::F32;
            (is_square && is_mixed && !it.saturating_accumulation).then_some(it.m_size as usize)
        });
        let offers = |features| adapter.features().contains(features);
        Self {
            sub_groups: offers(Features::SUBGROUP),
            integer_dots: native::has_integer_dots(adapter),
            matrices: sizes.max().filter(|_| offers(Self::FOR_MATRICES)).and_then(units),
        }
    }

    const FOR_MATRICES: Features = Features::EXPERIMENTAL_COOPERATIVE_MATRIX
        .union(Features::SHADER_F16)
        .union(Features::SUBGROUP);

    /// What a device must be opened with for them.
    pub(crate) fn features(&self) -> Features {
        let mut features = Features::IMMEDIATES;
        features.set(Self::FOR_MATRICES, self.matrices.is_some());
        features.set(Features::SUBGROUP, self.sub_groups);
        features
    }

    /// For people.
    pub(crate) fn names(&self) -> impl Iterator<Item = &'static str> {
        let all = [
            (self.sub_groups, "sub-groups"),
            (self.integer_dots, "int8 dot products"),
            (self.matrices.is_some(), "matrix units"),
        ];
        all.into_iter().filter_map(|(is_used, name)| is_used.then_some(name))
    }
}

/// The first thing that the kernels need and a device does not have.
pub(crate) fn lacking(api: Api, adapter: &Adapter) -> Option<&'static str> {
    let limits = adapter.limits();
    let flags = adapter.get_downlevel_capabilities().flags;
    let group =
        limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x);
    // See `Pipelines::fence`.
    let buffers = MOST_BUFFERS + usize::from(api == Api::OpenGl);
    let needs = [
        (api != Api::Vulkan || native::widest_sub_group(adapter).is_some(), "Vulkan 1.1"),
        (flags.contains(DownlevelFlags::COMPUTE_SHADERS), "compute shaders"),
        (group as usize >= GROUP, "groups of 256 work-items"),
        (
            limits.max_compute_workgroup_storage_size as usize >= LEAST_SHARED_BYTES,
            "32 KiB of workgroup memory",
        ),
        (
            limits.max_storage_buffers_per_shader_stage as usize >= buffers,
            "enough storage buffers in a kernel",
        ),
        (limits.max_immediate_size as usize >= ARGUMENT_BYTES, "128 bytes of push constants"),
    ];
    needs.into_iter().find_map(|(has, need)| (!has).then_some(need))
}

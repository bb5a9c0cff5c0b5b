//! Which program has each of a plan's kernels. Kernels that differ only in what their source takes as
//! an argument share one.

use ninfer_gpu::{HeadShape, InputForm, Kernel, KernelFormat, PANEL_ROWS};
use ninfer_program::PAGE_TOKENS;
use ninfer_weights::{Code, Format};

use crate::device::OpenDevice;
use crate::sources::{self, Variant};

/// Whether weights.h can decode a format.
pub(crate) fn can_decode(format: Format) -> bool {
    ninfer_gpu::can_pack(format) && !matches!(format.code(), Code::Sign | Code::Vector(_))
}

/// The program that has `kernel`, and its name there.
pub(crate) fn locate(kernel: Kernel, device: &OpenDevice) -> (Variant, &'static str) {
    let abilities = &device.abilities;
    let plain = |unit| Variant::new(unit, device.tuning.group, abilities);
    let delta_net = || Variant::new(&sources::DELTA_NET, Kernel::RECUR_GROUP, abilities);
    let attention = |shape: HeadShape| {
        Variant::new(&sources::ATTENTION, PAGE_TOKENS, abilities)
            .define("OWN_QUADS", shape.quads.div_ceil(PAGE_TOKENS))
            .define_if(abilities.gpu, "KEYS", shape.keys as u32)
            .define_if(abilities.gpu, "VALUES", shape.values as u32)
    };
    match kernel {
        Kernel::Embed(_) => (plain(&sources::ROWS), "embed"),
        Kernel::Permute => (plain(&sources::ROWS), "permute"),
        Kernel::GatherLogitRows => (plain(&sources::ROWS), "gather_logit_rows"),
        Kernel::GatherPrevious => (plain(&sources::ROWS), "gather_previous"),
        Kernel::Prepare(_) => (plain(&sources::NORMS), "prepare"),
        Kernel::Norm => (plain(&sources::NORMS), "norm"),
        Kernel::AddNorm => (plain(&sources::NORMS), "add_norm"),
        Kernel::Rescale => (plain(&sources::ELEMENTWISE), "rescale"),
        Kernel::Clamp => (plain(&sources::ELEMENTWISE), "bound"),
        Kernel::GeGlu => (plain(&sources::ELEMENTWISE), "geglu"),
        Kernel::Gemm(format, shape) => {
            let variant = Variant::new(&sources::MULTIPLY, shape.group, abilities)
                .define("TOKENS", shape.tile_rows)
                .define("LANES", shape.row_blocks * PANEL_ROWS)
                .define_if(abilities.gpu, "FORMAT", initialisers(format))
                .define_if(!abilities.gpu, "VECTOR_SUMS", 1)
                .define_if(shape.input == InputForm::HalfChunks, "HALF", 1);
            (variant, "gemm")
        }
        Kernel::Append(shape) => (attention(shape), "append"),
        Kernel::Attend(shape, _) => (attention(shape), "attend"),
        Kernel::MergeSplits => (plain(&sources::MERGE_SPLITS), "merge_splits"),
        Kernel::Convolve => (plain(&sources::CONVOLVE), "convolve"),
        Kernel::Recur(_) => (delta_net(), "recur"),
        Kernel::GatedNorm => (delta_net(), "gated_norm"),
        Kernel::ChooseExperts => (plain(&sources::EXPERTS), "choose_experts"),
        Kernel::SortPairs => (plain(&sources::EXPERTS), "sort_pairs"),
        Kernel::AddExperts => (plain(&sources::EXPERTS), "add_experts"),
        Kernel::AddBias => (plain(&sources::SELECT), "add_bias"),
        Kernel::Rank => (plain(&sources::SELECT), "rank"),
    }
}

/// The fields of the `Format` of weights.h, in C.
fn initialisers(format: Format) -> String {
    let fields: [u32; 6] = bytemuck::cast(KernelFormat::new(format));
    fields.map(|field| field.to_string()).join(", ")
}

//! Every kernel, as each sort of device would get it, through the translator for that device's API.
//! No device is needed.

use std::collections::BTreeSet;

use naga::back::{glsl, msl};
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};
use naga::{AddressSpace, Module};
use ninfer_gpu::{HeadShape, InputForm, Kernel};
use ninfer_program::{KvDtype, limits};
use ninfer_weights::Format;
use rayon::prelude::*;

use crate::abilities::{ARGUMENT_BYTES, Abilities, LEAST_SHARED_BYTES, MOST_BUFFERS, MatrixUnits};
use crate::sources::{FILES, source};
use crate::{pipelines, shapes, spirv};

/// A device with matrix units, and the least workgroup memory.
fn with_matrices(size: usize, sub_group: usize) -> Abilities {
    let units =
        MatrixUnits { size, sub_group, wide_stores: size == 16, shared_bytes: LEAST_SHARED_BYTES };
    Abilities { sub_groups: true, integer_dots: size == 16, matrices: Some(units) }
}

fn kernels(abilities: &Abilities) -> Vec<Kernel> {
    use Kernel::*;
    let mut kernels = vec![
        Norm,
        AddNorm,
        Rescale,
        Clamp,
        GeGlu,
        Permute,
        GatherLogitRows,
        GatherPrevious,
        MergeSplits,
        Convolve,
        GatedNorm,
        ChooseExperts,
        SortPairs,
        AddExperts,
        AddBias,
        Rank,
    ];
    kernels.extend([1, 2, 4, 8, 16].map(Recur));
    kernels.extend([InputForm::Floats, InputForm::Int8Chunks, InputForm::HalfRows].map(Prepare));
    for format in Format::ALL.into_iter().filter(|&format| ninfer_gpu::can_pack(format)) {
        kernels.push(Embed(format));
        for &tile in shapes::tiles(abilities, &[format]) {
            kernels.push(Gemm(format, shapes::gemm_shape(abilities, true, tile, format, 160)));
        }
    }
    for kv in KvDtype::ALL {
        for quads in [1, 19, limits::HEAD_DIM / 4] {
            let shape = HeadShape { quads, keys: kv.keys(), values: kv.values() };
            kernels.extend([Append(shape), Attend(shape, HeadShape::QUERIES)]);
            let long = abilities.matrices.map(|units| shapes::long_query_tile(&units, shape));
            kernels.extend(long.map(|queries| Attend(shape, queries)));
        }
    }
    kernels
}

/// Has `translate` take each kernel, which must be valid with these capabilities and within the limits
/// that devices are held to. Returns the names of their sources.
fn translate_all(
    abilities: Abilities,
    capabilities: Capabilities,
    translate: impl Fn(&Module, &ModuleInfo) -> Result<(), String> + Sync,
) -> BTreeSet<&'static str> {
    let check = |kernel: Kernel| {
        let source = source(kernel, &abilities);
        let fail = |message: String| -> ! { panic!("{kernel:?}: {message}") };
        let module = naga::front::wgsl::parse_str(&source.text)
            .unwrap_or_else(|error| fail(error.emit_to_string(&source.text)));
        let info = Validator::new(ValidationFlags::all(), capabilities | Capabilities::IMMEDIATES)
            .validate(&module)
            .unwrap_or_else(|error| fail(error.emit_to_string(&source.text)));

        let (buffers, argument_bytes) = pipelines::interface(&module);
        assert!(buffers.len() <= MOST_BUFFERS, "{kernel:?}");
        assert!(argument_bytes as usize <= ARGUMENT_BYTES, "{kernel:?}");
        let shared =
            module.global_variables.iter().filter(|(_, it)| it.space == AddressSpace::WorkGroup);
        let sizes = shared.map(|(_, it)| module.types[it.ty].inner.size(module.to_ctx()));
        let shared_bytes: u32 = sizes.map(|bytes| bytes.next_multiple_of(16)).sum();
        assert!(shared_bytes as usize <= LEAST_SHARED_BYTES, "{kernel:?}: {shared_bytes}");

        translate(&module, &info).unwrap_or_else(|message| fail(message));
        source.name
    };
    kernels(&abilities).into_par_iter().map(check).collect()
}

const FOR_MATRICES: Capabilities = Capabilities::SUBGROUP
    .union(Capabilities::SHADER_FLOAT16)
    .union(Capabilities::COOPERATIVE_MATRIX);

/// With a slot for each buffer, as wgpu gives them.
fn to_metal(module: &Module, info: &ModuleInfo) -> Result<(), String> {
    let slots = (0..).zip(pipelines::interface(module).0).map(|(slot, mutable)| {
        let target = msl::BindTarget { buffer: Some(slot), mutable, ..Default::default() };
        (naga::ResourceBinding { group: 0, binding: slot.into() }, target)
    });
    let resources = msl::EntryPointResources {
        resources: slots.collect(),
        immediates_buffer: Some(MOST_BUFFERS as u8),
        sizes_buffer: Some(MOST_BUFFERS as u8 + 1),
    };
    let options = msl::Options {
        // The first with SIMD-group matrices.
        lang_version: (2, 3),
        per_entry_point_map: [("main".into(), resources)].into(),
        fake_missing_bindings: false,
        ..Default::default()
    };
    let (_, translated) = msl::write_string(module, info, &options, &Default::default())
        .map_err(|error| error.to_string())?;
    let [entry] = &translated.entry_point_names[..] else { return Err("no single kernel".into()) };
    entry.as_ref().map(drop).map_err(ToString::to_string)
}

#[test]
fn every_kernel_translates_to_metal() {
    let translated = translate_all(with_matrices(8, 32), FOR_MATRICES, to_metal);
    let sources = FILES.iter().filter_map(|(path, _)| path.strip_suffix(".wgsl"));
    assert_eq!(translated, sources.filter(|name| !name.starts_with("lib/")).collect());
}

#[test]
fn the_plain_twins_translate_to_metal_and_to_opengl_es() {
    translate_all(Abilities::default(), Capabilities::empty(), |module, info| {
        to_metal(module, info)?;
        let options = glsl::Options { version: glsl::Version::new_gles(310), ..Default::default() };
        let pipeline = glsl::PipelineOptions {
            shader_stage: naga::ShaderStage::Compute,
            entry_point: "main".into(),
            multiview: None,
        };
        let mut text = String::new();
        let writer =
            glsl::Writer::new(&mut text, module, info, &options, &pipeline, Default::default());
        writer.and_then(|mut writer| writer.write()).map(drop).map_err(|error| error.to_string())
    });
}

#[test]
fn large_matrices_on_wide_sub_groups_translate_to_spirv() {
    translate_all(with_matrices(16, 64), FOR_MATRICES, |module, _| {
        spirv::translate(module).map(drop)
    });
}

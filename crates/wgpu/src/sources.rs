//! The embedded kernel sources, which are Jinja templates of WGSL, and what each is given. They are the
//! `[[wgsl]]` entries of kernels/manifest.toml, repeated here so that a change to its CUDA entries does
//! not rebuild this crate; a test holds the two equal.

use std::sync::LazyLock;

use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, Value, context};
use ninfer_gpu::{HeadShape, InputForm, Kernel, KernelFormat};
use ninfer_program::KvFormat;
use ninfer_weights::{Code, Format, IQ4_LEVELS, Scaling};

use crate::abilities::{Abilities, GROUP, MatrixUnits};
use crate::shapes::{gemm_parts, gemm_step, has_byte_codes};

macro_rules! embedded {
    ($($name:literal),+ $(,)?) => {
        &[$((
            concat!($name, ".wgsl"),
            include_str!(concat!("../../../kernels/wgsl/", $name, ".wgsl")),
        )),+]
    };
}

/// Each file's path and text.
pub(crate) const FILES: &[(&str, &str)] = embedded![
    "add_bias",
    "add_experts",
    "add_norm",
    "append",
    "attend_dots",
    "attend_matrices",
    "choose_experts",
    "clamp",
    "convolve",
    "embed",
    "gated_norm",
    "gather_logit_rows",
    "gather_previous",
    "geglu",
    "gemm_dots",
    "gemm_matrices",
    "merge_splits",
    "norm",
    "permute",
    "prepare",
    "rank",
    "recur",
    "rescale",
    "sort_pairs",
    "lib/activations",
    "lib/attend",
    "lib/common",
    "lib/delta_net",
    "lib/gemm",
    "lib/heads",
    "lib/matrices",
    "lib/numbers",
    "lib/reduce",
    "lib/step",
    "lib/weights",
];

static TEMPLATES: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut templates = Environment::new();
    let syntax = SyntaxConfig::builder().line_statement_prefix("#").build();
    templates.set_syntax(syntax.expect("the prefix is no other delimiter"));
    templates.set_keep_trailing_newline(true);
    templates.set_loader(|name| {
        Ok(FILES.iter().find(|(path, _)| *path == name).map(|(_, text)| text.to_string()))
    });
    templates
});

/// A kernel as WGSL.
pub(crate) struct Source {
    pub(crate) name: &'static str,
    pub(crate) text: String,
}

pub(crate) fn source(kernel: Kernel, abilities: &Abilities) -> Source {
    let plain = |name| (name, GROUP, context! {});
    let (name, group, own) = match kernel {
        Kernel::Embed(format) => ("embed", GROUP, weights(format)),
        Kernel::Prepare(form) => ("prepare", GROUP, context! { input => form_name(form) }),
        Kernel::Gemm(format, shape) => {
            let gemm = context! {
                tile_rows => shape.tile_rows,
                row_blocks => shape.row_blocks,
                input => form_name(shape.input),
                ..weights(format)
            };
            match abilities.matrices.filter(|_| shape.input == InputForm::HalfRows) {
                None => ("gemm_dots", shape.group, gemm),
                Some(units) => {
                    let parts = gemm_parts(&units);
                    let step = gemm_step(&units, &shape);
                    let own = context! { parts, parts_across => parts / 2, step, ..matrices(&units, gemm) };
                    ("gemm_matrices", shape.group, own)
                }
            }
        }
        Kernel::Norm => plain("norm"),
        Kernel::AddNorm => plain("add_norm"),
        Kernel::Rescale => plain("rescale"),
        Kernel::Clamp => plain("clamp"),
        Kernel::GeGlu => plain("geglu"),
        Kernel::Permute => plain("permute"),
        Kernel::GatherLogitRows => plain("gather_logit_rows"),
        Kernel::GatherPrevious => plain("gather_previous"),
        Kernel::Append(shape) => ("append", shape.quads.next_multiple_of(64), heads(shape)),
        Kernel::Attend(shape, queries) => {
            let own = context! { queries, ..heads(shape) };
            match abilities.matrices.filter(|_| queries > HeadShape::QUERIES) {
                None => ("attend_dots", if shape.quads > 32 { GROUP } else { 128 }, own),
                Some(units) => {
                    let parts = MatrixUnits::MOST_PARTS;
                    (
                        "attend_matrices",
                        units.group(parts),
                        context! { parts, ..matrices(&units, own) },
                    )
                }
            }
        }
        Kernel::MergeSplits => plain("merge_splits"),
        Kernel::Convolve => plain("convolve"),
        Kernel::Recur(runs) => ("recur", Kernel::RECUR_GROUP, context! { runs }),
        Kernel::GatedNorm => ("gated_norm", 64, context! {}),
        Kernel::ChooseExperts => plain("choose_experts"),
        Kernel::SortPairs => plain("sort_pairs"),
        Kernel::AddExperts => plain("add_experts"),
        Kernel::AddBias => plain("add_bias"),
        Kernel::Rank => plain("rank"),
    };
    let given = context! { group, sub_groups => abilities.sub_groups, ..own };
    let text = TEMPLATES.get_template(&format!("{name}.wgsl")).and_then(|it| it.render(given));
    Source { name, text: text.unwrap_or_else(|error| panic!("{error:#}")) }
}

fn form_name(form: InputForm) -> &'static str {
    match form {
        InputForm::Floats => "floats",
        InputForm::Int8Chunks => "int8_chunks",
        InputForm::HalfRows => "half_rows",
        InputForm::HalfChunks => unreachable!("no shape here asks for it"),
    }
}

/// `rest`, and what lib/matrices.wgsl needs to know of the device.
fn matrices(units: &MatrixUnits, rest: Value) -> Value {
    context! { matrix_size => units.size, wide_stores => units.wide_stores, ..rest }
}

/// What lib/heads.wgsl is given.
fn heads(shape: HeadShape) -> Value {
    let name = |format| match format {
        KvFormat::Bf16 => "bf16",
        KvFormat::Int8 => "int8",
        KvFormat::Fp8 => "fp8",
        KvFormat::Nvfp4 => "nvfp4",
    };
    let caches = [["keys", name(shape.keys)], ["values", name(shape.values)]];
    context! { quads => shape.quads, caches }
}

/// What lib/weights.wgsl is given. Where levels are bytes, a level is `(byte - zero) * unit`.
fn weights(format: Format) -> Value {
    // A table's levels, made unsigned, four to a word.
    let table = |levels: [i8; 16]| {
        let words: [u32; 4] = bytemuck::cast(levels.map(|level| level.cast_unsigned() ^ 128));
        context! { table_words => words }
    };
    let (code, zero, unit, own) = match format.code() {
        Code::F32 => ("f32", 0.0, 1.0, context! {}),
        Code::F16 => ("f16", 0.0, 1.0, context! {}),
        Code::Bf16 => ("bf16", 0.0, 1.0, context! {}),
        Code::E4m3 => ("e4m3", 0.0, 1.0, context! {}),
        Code::Int { zero, .. } => ("int", f64::from(zero), 1.0, context! {}),
        Code::Sign => ("sign", 1.0, 1.0, context! {}),
        Code::NonLinear4 => ("table", 128.0, 1.0, table(IQ4_LEVELS)),
        Code::E2m1 => {
            let doubled = std::array::from_fn(|code| (2.0 * Code::E2m1.level(&[code as u8])) as i8);
            ("table", 128.0, 0.5, table(doubled))
        }
        Code::Vector(codebook) => {
            let own = context! {
                entry_words => codebook.width() / 4,
                entry_bytes => ninfer_gpu::entry_bytes(codebook),
                has_signs => codebook.has_signs(),
            };
            ("codebook", 128.0, f64::from(codebook.unit()), own)
        }
    };
    let (scaling, minima) = match format.scaling() {
        Scaling::None => ("none", false),
        Scaling::Grouped { minima, .. } => ("grouped", minima),
        Scaling::Nested { minima, .. } => ("nested", minima),
        Scaling::PerRow => ("per_row", false),
        Scaling::Per128 => ("per_128", false),
        Scaling::E4m3Per16 => ("e4m3_per_16", false),
        Scaling::E8m0Per32 => ("e8m0_per_32", false),
    };
    let KernelFormat { bits, group_shift, .. } = KernelFormat::new(format);
    let has_byte_codes = has_byte_codes(format);
    context! { code, has_byte_codes, zero, unit, scaling, minima, bits, group_shift, ..own }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_embedded_files_are_those_of_the_manifest() {
        let text = include_str!("../../../kernels/manifest.toml");
        let manifest = ninfer_plan::KernelManifest::parse(text).unwrap();
        let listed = manifest.wgsl_units().iter().flat_map(|unit| unit.files().map(String::from));
        let embedded = FILES.iter().map(|(path, _)| format!("wgsl/{path}"));
        assert_eq!(BTreeSet::from_iter(listed), BTreeSet::from_iter(embedded));
    }
}

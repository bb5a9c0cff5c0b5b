//! Subjects that run only a sample of the tests, since they share nearly all their kernels with another or
//! are slow.

/// Each runs all its tests if the filter on the command line begins with its name.
const SAMPLED_SUBJECTS: [&str; 3] = ["opengl", "vulkan-plain", "metal-plain"];

/// A case for each family of kernels, and one model.
const SAMPLE: [&str; 13] = [
    "every-case",
    "select/1000/draw/light",
    "norm/layer-ragged",
    "embed/q4_k",
    "linear/q4_k/ragged",
    "linear/bf16/swiglu",
    "experts/q4_k",
    "attention/bf16/9x3x64",
    "attention/fp8/2x2x75",
    "attention/bf16/2x2x64/whole",
    "delta-net/3x21-6x35",
    "stages/ragged-rows",
    "gguf/qwen3.5-moe.gguf",
];

/// Vulkan is slow in software, so of the goldens that run every family again in stages, or from a second
/// file, it has only those of the two families with the most kinds of layer.
const REPEATED_FAMILIES: [&str; 2] = ["/gemma4-e", "/qwen3.5-moe"];

/// Whether the test of this full name is run, as far as sampling decides.
pub(crate) fn includes(name: &str, filter: Option<&str>) -> bool {
    let (subject, test) = name.split_once('/').unwrap_or((name, ""));
    let is_repeat =
        test.starts_with("2-stages/") || test.starts_with("cached-") && test.ends_with(".gguf");
    let is_in_sample = match subject {
        "vulkan" if is_repeat => REPEATED_FAMILIES.iter().any(|family| test.contains(family)),
        _ => !SAMPLED_SUBJECTS.contains(&subject) || SAMPLE.contains(&test),
    };
    is_in_sample || filter.is_some_and(|filter| filter.starts_with(subject))
}

//! Recognising the quantisation schemes that cannot be read, so as to refuse them by name.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use super::safetensors::RawTensor;
use crate::error::{At, excerpt};
use crate::json::{self, UniqueMap};
use crate::{Blob, Error, FileFault};

#[derive(Deserialize)]
struct QuantizedConfig {
    quantization_config: Option<Quantization>,
}

#[derive(Deserialize)]
struct Quantization {
    quant_method: Option<String>,
    weight_block_size: Option<Vec<usize>>,
    transform_config: Option<UniqueMap<serde::de::IgnoredAny>>,
    activation_scheme: Option<Value>,
    config_groups: Option<Value>,
}

pub(super) fn refuse(scheme: impl Display) -> FileFault {
    let scheme = excerpt(scheme);
    FileFault::Unsupported(format!(
        "this checkpoint is quantised with {scheme}, which ninfer cannot read; use the model's BF16, FP8, NVFP4 or GGUF release, with --quantize if it must be smaller"
    ))
}

/// Checks what `config.json` declares, and says whether that includes quantised inputs for every
/// quantised matrix. A missing or broken config is for its own reader to report.
pub(super) fn check_config(folder: &Path) -> Result<bool, Error> {
    let path = folder.join("config.json");
    match Blob::map(&path).and_then(|blob| json::parse(&blob)) {
        Ok(QuantizedConfig { quantization_config: Some(declared) }) => {
            declared.check().at(&path)?;
            Ok(declared.quantises_inputs())
        }
        _ => Ok(false),
    }
}

impl Quantization {
    fn quantises_inputs(&self) -> bool {
        match self.config_groups.as_ref().and_then(Value::as_object) {
            Some(groups) if !groups.is_empty() => groups.values().all(|group| {
                group["input_activations"]["num_bits"].as_u64().is_some_and(|bits| bits <= 8)
            }),
            _ => self.activation_scheme.as_ref().is_some_and(|s| s == "dynamic" || s == "static"),
        }
    }

    fn check(&self) -> Result<(), FileFault> {
        match self.quant_method.as_deref() {
            None | Some("fp8" | "fbgemm_fp8" | "modelopt" | "compressed-tensors") => {}
            Some("gptq") => return Err(refuse("GPTQ")),
            Some("awq") => return Err(refuse("AWQ")),
            Some(method) => return Err(refuse(format_args!("{method:?}"))),
        }
        if self.transform_config.as_ref().is_some_and(|transforms| !transforms.is_empty()) {
            return Err(refuse("rotations (transform_config)"));
        }
        match self.weight_block_size.as_deref() {
            None | Some([1 | 128, 128]) => Ok(()),
            Some(block) => Err(refuse(format_args!("FP8 in blocks of {block:?}"))),
        }
    }
}

/// Checks the tensors themselves, since not every tool declares its scheme.
pub(super) fn check_tensors(stored: &BTreeMap<String, RawTensor>) -> Result<(), FileFault> {
    for (name, tensor) in stored {
        let (module, last) = name.rsplit_once('.').unwrap_or(("", name));
        let scheme = match (last, tensor.dtype.as_str()) {
            ("qweight", _) if stored.contains_key(&format!("{module}.g_idx")) => "GPTQ",
            ("qweight", _) => "AWQ or GPTQ",
            ("pre_quant_scale", _) => "ModelOpt's AWQ or SmoothQuant",
            ("absmax" | "SCB", _) => "bitsandbytes",
            ("weight", "U32") => "MLX",
            ("weight_packed", "I32") => "integers (compressed-tensors pack-quantized)",
            ("weight", "I8") => "INT8",
            ("weight", "F8_E5M2") => "FP8 E5M2",
            ("bitmask", _) => "a sparsity mask",
            ("weight_g_idx", _) => "reordered groups (actorder)",
            ("weight_zero_point", _) if !is_zero(tensor) => "zero points",
            _ => continue,
        };
        return Err(refuse(scheme));
    }
    Ok(())
}

/// Older versions of compressed-tensors saved the zero points of symmetric schemes too.
fn is_zero(tensor: &RawTensor) -> bool {
    tensor.blob.bytes().iter().all(|&byte| byte == 0)
}

/// The matrices whose inputs have a calibrated scale, and so were meant to be quantised.
pub(super) fn calibrated(stored: &BTreeMap<String, RawTensor>) -> BTreeSet<String> {
    let ends = [".input_scale", ".input_global_scale"];
    let modules =
        stored.keys().filter_map(|name| ends.iter().find_map(|end| name.strip_suffix(end)));
    modules.map(|module| format!("{module}.weight")).collect()
}

/// Whether a tensor has no bearing on the weights: activations and the KV cache are scaled at run
/// time here, and [`check_tensors`] passes only zero points that are zero.
pub(super) fn is_unused(name: &str) -> bool {
    ["input_scale", "input_global_scale", ".k_scale", ".v_scale", "_zero_point"]
        .iter()
        .any(|end| name.ends_with(end))
}

//! Writes a model as a version 3 container.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use ninfer_chat::Resources;
use ninfer_weights::container::{ActivationPolicy, Component, Use, Writer, holds};
use ninfer_weights::{Format, Matrix, Tensor};
use serde_json::{Map, Value};

use crate::parameter::{Parameter, Part, Weights};
use crate::regroup::regroup;
use crate::sources::without_bom;
use crate::{Error, Model};

/// Matrices that read the same input, and share an object if they share a format.
const FUSIONS: [&[Part]; 7] = {
    use Part::*;
    [
        &[Query, Key, AttentionGate, Value],
        &[DeltaQuery, DeltaKey, DeltaValue, DeltaZ],
        &[DeltaA, DeltaB],
        &[Gate, Up],
        &[Router, SharedScore],
        &[ExpertGate, ExpertUp],
        &[SharedGate, SharedUp],
    ]
};

pub(crate) fn convert(
    model: &Model,
    out: &Path,
    quantize: Option<Format>,
    progress: &(dyn Fn(u64, u64) + Sync),
) -> Result<(), Error> {
    let mut writer = Writer::new(Some(model.name.clone()));
    let resources = without_config(model.resources()?);
    let resources = resources.into_iter().map(|(name, bytes)| (name, bytes.into())).collect();
    let config = model.config.save(model.family);
    writer.component("text", Component { config, resources, ..Component::default() });

    let mut weights = stored_weights(model, quantize)?;
    if model.config.tied {
        weights.insert(Part::Head.into(), weights[&Part::Embedding.into()].clone());
    }
    while let Some((&first, _)) = weights.first_key_value() {
        let fusion = FUSIONS.into_iter().find(|parts| !first.bias && parts.contains(&first.part));
        let parts = fusion.unwrap_or(std::slice::from_ref(&first.part));
        let take = |&part| weights.remove_entry(&Parameter { part, ..first });
        let members: Vec<_> = parts.iter().filter_map(take).collect();
        add(&mut writer, &members, model.config.stacked(first));
    }
    writer.write(out, model.origin.files(), progress)?;
    Ok(())
}

/// Every weight in the order and the format that the file will have.
fn stored_weights(model: &Model, quantize: Option<Format>) -> Result<Weights, Error> {
    let formats = model.formats(quantize)?.into_iter();
    let formats: BTreeMap<_, _> = formats.map(|(slot, format)| (slot.parameter, format)).collect();
    let store = |(&parameter, matrix): (&Parameter, &Matrix)| {
        let regrouped = regroup(&model.config, parameter, matrix);
        let format = match formats.get(&parameter) {
            Some(&format) => format,
            None if !parameter.is_packed() => narrowest_exact(parameter, &regrouped),
            None if matrix.format() == Format::F16 => Format::F32,
            None if holds(matrix.format(), matrix.cols()) => matrix.format(),
            None => {
                return Err(Error::model(
                    &model.path,
                    format!(
                        "{parameter} is {matrix:?}, which a .ninfer file cannot hold; choose a format with --quantize, or run this model as it is"
                    ),
                ));
            }
        };
        Ok((parameter, regrouped.quantize(format)))
    };
    model.weights.iter().map(store).collect()
}

/// The format asks for BF16 vectors but for the decay's two. Any that would lose by it stay wide.
fn narrowest_exact(parameter: Parameter, vector: &Matrix) -> Format {
    let exact = vector.quantize(Format::Bf16).to_values() == vector.to_values();
    if exact && !matches!(parameter.part, Part::ALog | Part::DtBias) {
        Format::Bf16
    } else {
        Format::F32
    }
}

/// Binds one fusion's members, each of which stacks `experts` matrices.
fn add(writer: &mut Writer, members: &[(Parameter, Matrix)], experts: usize) {
    let mut tensors = Vec::new();
    for expert in 0..experts {
        for (parameter, stack) in members {
            let rows = stack.rows() / experts;
            let (name, matrix) =
                (parameter.of_expert(expert), stack.slice(expert * rows..(expert + 1) * rows));
            if let Some(input) = input(*parameter, expert) {
                let policy = Some(policy(matrix.format()));
                writer.add_use(Use { parameter: name.clone(), input, policy, input_divisor: None });
            }
            tensors.push((
                name,
                if parameter.is_vector() { as_vector(&matrix) } else { matrix.into() },
            ));
        }
    }
    match <[_; 1]>::try_from(tensors) {
        Ok([(name, tensor)]) => writer.tensor(name, tensor),
        Err(tensors) => writer.fused(tensors),
    }
}

fn as_vector(column: &Matrix) -> Tensor {
    let row = Matrix::from_values(column.rows(), column.to_values());
    Tensor::new(vec![column.rows()], row.quantize(column.format()))
}

/// The name of the activation that a projection multiplies.
fn input(parameter: Parameter, expert: usize) -> Option<String> {
    use Part::*;
    let name = match parameter.part {
        _ if !parameter.is_packed() => return None,
        Embedding => return None,
        Head => "final_hidden",
        AttentionOutput => "attention/gated_output",
        DeltaOutput => "gdn/gated_output",
        Down => "mlp/product",
        ExpertDown => &format!("moe/experts/{expert}/product"),
        SharedDown => "moe/shared/product",
        Gate | Up | Router | SharedScore | ExpertGate | ExpertUp | SharedGate | SharedUp => {
            "ffn_input"
        }
        _ => "mixer_input",
    };
    Some(parameter.to_string().replace(parameter.part.name(), name))
}

/// 4-bit activations need a calibrated divisor, which a conversion does not have.
fn policy(format: Format) -> ActivationPolicy {
    match format {
        Format::Fp8 | Format::Nvfp4 => ActivationPolicy::AllowA8,
        _ => ActivationPolicy::A16Only,
    }
}

/// A container has no `config.json`, so any stop ids that only it names move to
/// `generation_config.json`.
fn without_config(mut resources: Resources) -> Resources {
    const GENERATION: &str = "generation_config.json";
    let parse = |bytes: &Vec<u8>| serde_json::from_slice::<Map<_, _>>(without_bom(bytes)).ok();
    let stop_ids = |section: &Value| -> BTreeSet<u64> {
        let ids = &section["eos_token_id"];
        let ids = ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice);
        ids.iter().filter_map(Value::as_u64).collect()
    };
    let config = Value::from(resources.remove("config.json").as_ref().and_then(parse));
    let mut generation = Value::from(resources.get(GENERATION).and_then(parse));
    let all: BTreeSet<_> =
        [&generation, &config, &config["text_config"]].into_iter().flat_map(stop_ids).collect();
    if all != stop_ids(&generation) {
        generation["eos_token_id"] = all.into_iter().collect();
        resources.insert(GENERATION.into(), generation.to_string().into());
    }
    resources
}

//! Writes a model as a version 3 container.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::path::Path;

use ninfer_chat::Resources;
use ninfer_weights::container::{ActivationPolicy, Component, Use, Writer, holds};
use ninfer_weights::{Format, Matrix, Tensor};
use serde_json::{Map, Value, json};

use crate::draft::Proposal;
use crate::parameter::{Parameter, Part, Weights};
use crate::regroup::regroup;
use crate::sources::without_bom;
use crate::tower::{self, Weight};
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
    let mut text = Component { config, resources, ..Component::default() };

    let mut weights = model.weights.clone();
    weights.extend(model.draft_weights()?.unwrap_or_default());
    let mut weights = stored_weights(model, &weights, quantize)?;
    if model.config.tied {
        weights.insert(Part::Head.into(), weights[&Part::Embedding.into()].clone());
    }
    if model.has_draft_head() {
        text.proposal = add_drafting(&mut writer, model, &weights[&Part::Head.into()])?;
    }
    while let Some((&first, _)) = weights.first_key_value() {
        let fusion = FUSIONS.into_iter().find(|parts| !first.bias && parts.contains(&first.part));
        let parts = fusion.unwrap_or(std::slice::from_ref(&first.part));
        let take = |&part| weights.remove_entry(&Parameter { part, ..first });
        let members: Vec<_> = parts.iter().filter_map(take).collect();
        add(&mut writer, &members, model.config.stacked(first));
    }
    writer.component("text", text);
    let mut sources = model.origin.files().to_vec();
    if let Some(tower) = model.tower_parts(None)? {
        add_tower(&mut writer, model, &tower, quantize)?;
        sources.push(tower.path);
    }
    writer.write(out, &sources, progress)?;
    Ok(())
}

/// Declares the drafting head, and adds the source's proposal head. Returns what that one scores.
fn add_drafting(writer: &mut Writer, model: &Model, head: &Matrix) -> Result<Option<Value>, Error> {
    let config = json!({ "architectures": [model.family.class.replace("ForCausalLM", "MTP")] });
    writer.component(
        "mtp",
        Component { config, target: Some("text".into()), ..Component::default() },
    );
    let input = "mtp/final_hidden";
    add_use(writer, Parameter::from(Part::Head).to_string(), input.into(), head);
    let Some(Proposal { head, tokens }) = model.origin.proposal(&model.config, model.tokens()?)?
    else {
        return Ok(None);
    };
    let [head_name, ids_name] = Proposal::NAMES;
    add_use(writer, head_name.into(), input.into(), &head);
    writer.tensor(head_name, head.into());
    writer.token_ids(ids_name, &tokens);
    Ok(Some(json!({ "domain": "indexed", "rows": tokens.len() })))
}

fn add_tower(
    writer: &mut Writer,
    model: &Model,
    tower: &tower::Parts,
    quantize: Option<Format>,
) -> Result<(), Error> {
    let resources = tower.files.iter().map(|(name, bytes)| (name.clone(), bytes.clone().into()));
    let component = Component {
        config: tower.shape.save(model.family),
        target: Some("text".into()),
        resources: resources.collect(),
        proposal: None,
    };
    writer.component("vision", component);
    let weights = tower.quantized(quantize)?;
    // A block's query, key and value share an object, and so do their biases.
    let together = |(a, _): &(&Weight, _), (b, _): &(&Weight, _)| {
        a.bias == b.bias && a.piece.is_attention_input() && b.piece.is_attention_input()
    };
    for members in weights.iter().collect::<Vec<_>>().chunk_by(together) {
        let mut tensors = Vec::new();
        for (weight, matrix) in members {
            let tensor = match weight.input() {
                Some(input) => {
                    add_use(writer, weight.to_string(), input, matrix);
                    matrix.quantize(holdable(&tower.path, weight, matrix)?).into()
                }
                None if matrix.cols() == 1 => as_vector(&matrix.quantize(narrowest_exact(matrix))),
                None => matrix.quantize(narrowest_exact(matrix)).into(),
            };
            tensors.push((weight.to_string(), tensor));
        }
        bind(writer, tensors);
    }
    Ok(())
}

/// Every weight in the order and the format that the file will have.
fn stored_weights(
    model: &Model,
    weights: &Weights,
    quantize: Option<Format>,
) -> Result<Weights, Error> {
    let formats = model.formats(weights, quantize)?.into_iter();
    let formats: BTreeMap<_, _> = formats.map(|(slot, format)| (slot.parameter, format)).collect();
    let store = |(&parameter, matrix): (&Parameter, &Matrix)| {
        let regrouped = regroup(&model.config, parameter, matrix);
        let format = match formats.get(&parameter) {
            Some(&format) => format,
            None if matches!(parameter.part, Part::ALog | Part::DtBias) => Format::F32,
            None if !parameter.is_packed() => narrowest_exact(&regrouped),
            None => holdable(&model.path, parameter, matrix)?,
        };
        Ok((parameter, regrouped.quantize(format)))
    };
    weights.iter().map(store).collect()
}

/// The format in which a container holds `matrix` as it is.
fn holdable(path: &Path, name: impl Display, matrix: &Matrix) -> Result<Format, Error> {
    match matrix.format() {
        Format::F16 => Ok(Format::F32),
        format if holds(format, matrix.cols()) => Ok(format),
        _ => Err(Error::model(
            path,
            format!(
                "{name} is {matrix:?}, which a .ninfer file cannot hold; choose a format with --quantize, or run this model as it is"
            ),
        )),
    }
}

/// The format asks for BF16 vectors and tables. Any that would lose by it stay wide.
fn narrowest_exact(values: &Matrix) -> Format {
    let exact = values.quantize(Format::Bf16).to_values() == values.to_values();
    if exact { Format::Bf16 } else { Format::F32 }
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
                add_use(writer, name.clone(), input, &matrix);
            }
            tensors.push((
                name,
                if parameter.is_vector() { as_vector(&matrix) } else { matrix.into() },
            ));
        }
    }
    bind(writer, tensors);
}

fn add_use(writer: &mut Writer, parameter: String, input: String, matrix: &Matrix) {
    let policy = Some(policy(matrix.format()));
    writer.add_use(Use { parameter, input, policy, input_divisor: None });
}

fn bind(writer: &mut Writer, tensors: Vec<(String, Tensor)>) {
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
        DraftProjection => "stem_input",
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

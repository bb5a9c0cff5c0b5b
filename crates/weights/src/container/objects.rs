//! The directory's objects, checked against the payload.

use std::collections::BTreeMap;

use serde_json::Value;
use serde_json::value::RawValue;

use super::directory::{ComponentRecord, Object, ObjectKind, RESOURCE_ENCODING};
use super::layout::{ALIGNMENT, FormatNames, PlaneLayout, TILE_ROWS, holds, same_name};
use super::{ContainerComponent, unpack};
use crate::error::require;
use crate::json::UniqueMap;
use crate::tensor::{check_shape, flatten};
use crate::tensors::TensorEntry;
use crate::{Blob, FileFault, Format, Scaling, Tensor, plane};

pub(super) struct Objects {
    tensors: BTreeMap<String, TensorEntry>,
    resources: BTreeMap<String, Blob>,
    pub(super) payload_bytes: u64,
}

impl Objects {
    pub(super) fn new(records: Vec<Object>, payload: &Blob) -> Result<Self, FileFault> {
        require!(!records.is_empty(), "it holds nothing");
        let mut tensors = BTreeMap::new();
        let mut resources = BTreeMap::new();
        let mut end = 0;
        for record in records {
            let id = &record.id;
            require!(
                !tensors.contains_key(id) && !resources.contains_key(id),
                "{id:?} appears twice"
            );
            require!(record.offset >= end, "{id:?} overlaps the object before it");
            let blob = payload.claim(record.offset, record.bytes)?;
            end = record.offset + record.bytes;
            if record.kind == ObjectKind::Tensor {
                let entry = tensor(&record, blob)?;
                tensors.insert(record.id, entry);
            } else {
                let encoding = record.encoding.as_deref().unwrap_or_default();
                require!(
                    same_name(encoding, RESOURCE_ENCODING),
                    "{id:?} has the encoding {encoding:?}"
                );
                resources.insert(record.id, blob);
            }
        }
        Ok(Self { tensors, resources, payload_bytes: payload.len() as u64 })
    }

    pub(super) fn tensor(&self, id: &str) -> Result<&TensorEntry, FileFault> {
        let absent =
            || FileFault::damaged(format_args!("a binding calls for the absent tensor {id:?}"));
        self.tensors.get(id).ok_or_else(absent)
    }

    /// The tensors and resources of a file from before version 3, whose ids are their names.
    pub(super) fn into_named(self) -> (BTreeMap<String, TensorEntry>, BTreeMap<String, Blob>) {
        let by_role =
            |(id, blob): (String, Blob)| (id.trim_start_matches("frontend/").to_owned(), blob);
        (self.tensors, self.resources.into_iter().map(by_role).collect())
    }

    pub(super) fn components(
        &self,
        UniqueMap(records): UniqueMap<ComponentRecord>,
    ) -> Result<BTreeMap<String, ContainerComponent>, FileFault> {
        require!(records.contains_key("text"), "it has no text component");
        records.into_iter().map(|(name, record)| Ok((name, self.component(record)?))).collect()
    }

    fn component(&self, record: ComponentRecord) -> Result<ContainerComponent, FileFault> {
        let find = |(role, id): (String, String)| match self.resources.get(&id) {
            Some(blob) => Ok((role, blob.clone())),
            None => Err(FileFault::damaged(format_args!("its resource {role:?} is absent"))),
        };
        Ok(ContainerComponent {
            config: small_object(&record.config)?,
            target: record.target,
            resources: record.resources.0.into_iter().map(find).collect::<Result<_, _>>()?,
            proposal: record.proposal.as_deref().map(small_object).transpose()?,
        })
    }
}

fn small_object(text: &RawValue) -> Result<Value, FileFault> {
    serde_json::from_str(text.get()).map(Value::Object).map_err(FileFault::damaged)
}

fn tensor(record: &Object, blob: Blob) -> Result<TensorEntry, FileFault> {
    let Object { id, shape: Some(shape), format: Some(name), layout: Some(layout), .. } = record
    else {
        return Err(FileFault::damaged(format_args!(
            "{:?} lacks a shape, format or layout",
            record.id
        )));
    };
    check_shape(id, shape)?;
    require!(!shape.contains(&0), "{id:?} is empty");
    require!(record.offset.is_multiple_of(ALIGNMENT as u64), "{id:?} is not aligned");

    let is_integer = name == "int32" || name == "I32";
    let names = if is_integer { FormatNames::of(Format::F32) } else { FormatNames::find(name) };
    let Some(&FormatNames { format, .. }) = names.filter(|names| same_name(names.layout, layout))
    else {
        return Ok(Err(format!(
            "has the format {name:?} in the layout {layout:?}, which this build cannot read; convert the model again with `ninfer convert`"
        )));
    };
    let (rows, cols) = flatten(shape);
    let is_plain = format.scaling() == Scaling::None;
    let whole_tiles = format != Format::Nvfp4 || rows.is_multiple_of(TILE_ROWS);
    let fits = is_plain || (shape.len() == 2 && whole_tiles && holds(format, cols));
    require!(fits, "{id:?} has the shape {shape:?}, which {format} cannot have");
    let found = blob.len();
    let needed = PlaneLayout::new(format, rows, cols).bytes;
    require!(found == needed, "{id:?} has {found} bytes, but its shape needs {needed}");

    let matrix = if is_integer {
        unpack::integers(cols, blob)
    } else if is_plain {
        plane::floats(format, cols, blob)
    } else {
        unpack::quantised(format, rows, cols, &blob)?
    };
    Ok(Ok(Tensor::new(shape.clone(), matrix)))
}

//! The directory's objects, checked against the payload.

use std::collections::BTreeMap;

use serde_json::Value;
use serde_json::value::RawValue;

use super::directory::{ComponentRecord, Kind, Object, RESOURCE_ENCODING};
use super::layout::{ALIGNMENT, Layout, Names, TILE_ROWS, holds, same_name};
use super::{Component, unpack};
use crate::error::require;
use crate::json::Table;
use crate::tensor::{check_shape, flatten};
use crate::tensors::Entry;
use crate::{Blob, Cause, Format, Scaling, Tensor, plane};

pub(super) struct Objects {
    tensors: BTreeMap<String, Entry>,
    resources: BTreeMap<String, Blob>,
    pub(super) payload_bytes: u64,
}

impl Objects {
    pub(super) fn new(records: Vec<Object>, payload: &Blob) -> Result<Self, Cause> {
        require!(!records.is_empty(), "it holds nothing");
        let (mut tensors, mut resources, mut end) = (BTreeMap::new(), BTreeMap::new(), 0);
        for record in records {
            let id = &record.id;
            require!(
                !tensors.contains_key(id) && !resources.contains_key(id),
                "{id:?} appears twice"
            );
            require!(record.offset >= end, "{id:?} overlaps the object before it");
            let blob = payload.claim(record.offset, record.bytes)?;
            end = record.offset + record.bytes;
            if record.kind == Kind::Tensor {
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

    pub(super) fn tensor(&self, id: &str) -> Result<&Entry, Cause> {
        let absent =
            || Cause::damaged(format_args!("a binding calls for the absent tensor {id:?}"));
        self.tensors.get(id).ok_or_else(absent)
    }

    /// The tensors and resources of a file from before version 3, whose ids are their names.
    pub(super) fn into_named(self) -> (BTreeMap<String, Entry>, BTreeMap<String, Blob>) {
        let by_role =
            |(id, blob): (String, Blob)| (id.trim_start_matches("frontend/").to_owned(), blob);
        (self.tensors, self.resources.into_iter().map(by_role).collect())
    }

    pub(super) fn components(
        &self,
        Table(records): Table<ComponentRecord>,
    ) -> Result<BTreeMap<String, Component>, Cause> {
        require!(records.contains_key("text"), "it has no text component");
        records.into_iter().map(|(name, record)| Ok((name, self.component(record)?))).collect()
    }

    fn component(&self, record: ComponentRecord) -> Result<Component, Cause> {
        let find = |(role, id): (String, String)| match self.resources.get(&id) {
            Some(blob) => Ok((role, blob.clone())),
            None => Err(Cause::damaged(format_args!("its resource {role:?} is absent"))),
        };
        Ok(Component {
            config: small_object(&record.config)?,
            target: record.target,
            resources: record.resources.0.into_iter().map(find).collect::<Result<_, _>>()?,
            proposal: record.proposal.as_deref().map(small_object).transpose()?,
        })
    }
}

fn small_object(text: &RawValue) -> Result<Value, Cause> {
    serde_json::from_str(text.get()).map(Value::Object).map_err(Cause::damaged)
}

fn tensor(record: &Object, blob: Blob) -> Result<Entry, Cause> {
    let Object { id, shape: Some(shape), format: Some(name), layout: Some(layout), .. } = record
    else {
        return Err(Cause::damaged(format_args!(
            "{:?} lacks a shape, format or layout",
            record.id
        )));
    };
    check_shape(id, shape)?;
    require!(!shape.contains(&0), "{id:?} is empty");
    require!(record.offset.is_multiple_of(ALIGNMENT as u64), "{id:?} is not aligned");

    let is_integer = name == "int32" || name == "I32";
    let names = if is_integer { Names::of(Format::F32) } else { Names::find(name) };
    let Some(&Names { format, .. }) = names.filter(|names| same_name(names.layout, layout)) else {
        return Ok(Err(format!(
            "has the format {name:?} in the layout {layout:?}, which this build cannot read; convert the model again with `ninfer convert`"
        )));
    };
    let (rows, cols) = flatten(shape);
    let is_plain = format.scaling() == Scaling::None;
    let whole_tiles = format != Format::Nvfp4 || rows.is_multiple_of(TILE_ROWS);
    let fits = is_plain || (shape.len() == 2 && whole_tiles && holds(format, cols));
    require!(fits, "{id:?} has the shape {shape:?}, which {format} cannot have");
    let (found, needed) = (blob.len(), Layout::new(format, rows, cols).bytes);
    require!(found == needed, "{id:?} has {found} bytes, but its shape needs {needed}");

    let matrix = match (is_integer, is_plain) {
        (true, _) => unpack::integers(cols, blob),
        (_, true) => plane::floats(format, cols, blob),
        _ => unpack::quantised(format, rows, cols, &blob)?,
    };
    Ok(Ok(Tensor::new(shape.clone(), matrix)))
}

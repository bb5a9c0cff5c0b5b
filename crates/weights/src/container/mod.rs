//! `.ninfer` containers: versions 1 to 3 are read, and version 3 is written.

mod bindings;
mod directory;
mod framing;
mod layout;
mod legal;
mod objects;
mod output;
mod pack;
mod unpack;
mod writer;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use self::directory::{Directory, OldDirectory, check_object_limits};
use self::framing::Frame;
pub(crate) use self::framing::{entry_of, first_continuation};
pub use self::layout::holds;
use self::objects::Objects;
pub use self::writer::Writer;
use crate::error::{At, require};
use crate::{Blob, Cause, Error, Tensors, json};

/// A `.ninfer` file, with its continuation files if it is split.
#[derive(Clone, Debug)]
pub struct Container {
    /// 1, 2 or 3.
    pub version: u8,
    /// `metadata.name`, or before version 3 the `model_id`.
    pub name: Option<String>,
    /// Version 2's name for the mix of formats.
    pub weights_id: Option<String>,
    /// `text` and any others. Empty before version 3.
    pub components: BTreeMap<String, Component>,
    /// Empty before version 3.
    pub uses: Vec<Use>,
    /// By parameter name, with bindings resolved. Before version 3, by object name, fused as stored.
    /// `int32` tensors appear as `f32`, which is exact for token ids.
    pub tensors: Tensors,
    resources: BTreeMap<String, Blob>,
}

/// One network of a model, such as `text` or `vision`.
#[derive(Clone, Debug, Default)]
pub struct Component {
    /// Its shape: a JSON object.
    pub config: Value,
    /// The component that this one serves.
    pub target: Option<String>,
    /// Hugging Face files, by name.
    pub resources: BTreeMap<String, Blob>,
    /// Which tokens the proposal head scores.
    pub proposal: Option<Value>,
}

/// How a parameter may be applied to one of its inputs.
#[derive(Clone, Debug, PartialEq)]
pub struct Use {
    /// The name of a bound tensor.
    pub parameter: String,
    /// The name of the activation that it multiplies.
    pub input: String,
    /// How far that activation may be quantised.
    pub policy: Option<ActivationPolicy>,
    /// The calibrated global scale of 4-bit activations.
    pub input_divisor: Option<f32>,
}

/// The narrowest activations that a weight is known to bear.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ActivationPolicy {
    /// 16 bits.
    A16Only,
    /// 8 bits.
    AllowA8,
    /// 4 bits.
    AllowA4,
}

impl Container {
    /// A Hugging Face file such as `tokenizer.json`, in any version. `text`'s comes first.
    pub fn resource(&self, role: &str) -> Option<Cow<'_, [u8]>> {
        self.resources.get(role).map(Blob::bytes)
    }

    pub(crate) fn open(path: &Path, file: &Blob) -> Result<Self, Error> {
        let frame = Frame::read(file).at(path)?;
        if frame.version < 3 {
            return Self::read_old(path, file, &frame).at(path);
        }
        let directory: Directory = json::parse(&frame.json).at(path)?;
        directory.check_limits().at(path)?;
        let (files, payload) = frame.join_payloads(path, file, &directory.files)?;
        let objects = Objects::new(directory.objects, &payload).map_err(beyond_payload).at(path)?;
        let components = objects.components(directory.components).at(path)?;
        let mut entries = bindings::resolve_all(&objects, directory.bindings).at(path)?;
        let uses = bindings::resolve_uses(&objects, &entries, directory.uses).at(path)?;
        bindings::apply_policies(&uses, &mut entries);
        let by_rank = components.values().chain(components.get("text"));
        Ok(Self {
            version: frame.version,
            name: directory
                .metadata
                .and_then(|metadata| metadata.name)
                .filter(|name| !name.is_empty()),
            weights_id: None,
            resources: by_rank.flat_map(|component| component.resources.clone()).collect(),
            components,
            uses,
            tensors: Tensors::new(path, files, entries),
        })
    }

    fn read_old(path: &Path, file: &Blob, frame: &Frame) -> Result<Self, Cause> {
        let OldDirectory { model_id, identity, objects } = json::parse(&frame.json)?;
        let (name, weights_id) = match identity {
            Some(identity) => (Some(identity.model_id), Some(identity.weights_id)),
            None => (model_id, None),
        };
        require!(name.is_some(), "it names no model");
        check_object_limits(&objects)?;
        let ends = objects.iter().map(|object| object.offset.saturating_add(object.bytes));
        let payload = file.claim(frame.payload_start, ends.max().unwrap_or(0))?;
        let (entries, resources) = Objects::new(objects, &payload)?.into_named();
        Ok(Self {
            version: frame.version,
            name,
            weights_id,
            components: BTreeMap::new(),
            uses: Vec::new(),
            tensors: Tensors::new(path, vec![path.to_owned()], entries),
            resources,
        })
    }
}

/// The files have the lengths that the directory states, so the directory contradicts itself.
fn beyond_payload(cause: Cause) -> Cause {
    match cause {
        Cause::CutShort { .. } => Cause::damaged("an object lies beyond the payload"),
        cause => cause,
    }
}

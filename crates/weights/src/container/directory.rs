//! The JSON directory, as it is both read and written.

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::ActivationPolicy;
use crate::error::within;
use crate::json::UniqueMap;
use crate::{FileFault, limits};

pub(super) const RESOURCE_ENCODING: &str = "raw_bytes_v1";

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Directory {
    pub(super) components: UniqueMap<ComponentRecord>,
    pub(super) objects: Vec<Object>,
    pub(super) bindings: UniqueMap<Binding>,
    pub(super) uses: Vec<UseRecord>,
    pub(super) files: Vec<FileRecord>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) metadata: Option<Metadata>,
    #[serde(rename = "provenance", skip_serializing)]
    pub(super) _provenance: Option<IgnoredAny>,
}

impl Directory {
    /// The limits that parsing does not check. The writer keeps them too.
    pub(super) fn check_limits(&self) -> Result<(), FileFault> {
        within(self.uses.len(), limits::ENTRIES, "uses")?;
        within(self.components.0.len(), limits::COMPONENTS, "components")?;
        for component in self.components.0.values() {
            within(component.resources.0.len(), limits::RESOURCES, "resources in a component")?;
            for text in component.proposal.iter().chain([&component.config]) {
                within(text.get().len(), limits::CONFIG_BYTES, "bytes in a config")?;
            }
        }
        check_object_limits(&self.objects)
    }
}

pub(super) fn check_object_limits(objects: &[Object]) -> Result<(), FileFault> {
    within(objects.len(), limits::ENTRIES, "objects")?;
    for resource in objects.iter().filter(|object| object.kind == ObjectKind::Resource) {
        let bytes = resource.bytes.try_into().unwrap_or(usize::MAX);
        within(bytes, limits::RESOURCE_BYTES, "bytes in a resource")?;
    }
    Ok(())
}

/// Version 1 has `model_id`, and version 2 has `identity`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct OldDirectory {
    pub(super) model_id: Option<String>,
    pub(super) identity: Option<ModelIdentity>,
    pub(super) objects: Vec<Object>,
}

#[derive(Deserialize)]
pub(super) struct ModelIdentity {
    pub(super) model_id: String,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Metadata {
    pub(super) name: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct FileRecord {
    pub(super) path: Option<String>,
    pub(super) payload_bytes: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ComponentRecord {
    pub(super) config: Box<RawValue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) target: Option<String>,
    #[serde(default, skip_serializing_if = "UniqueMap::is_empty")]
    pub(super) resources: UniqueMap<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) proposal: Option<Box<RawValue>>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum ObjectKind {
    #[default]
    Tensor,
    Resource,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Object {
    #[serde(alias = "name")]
    pub(super) id: String,
    pub(super) kind: ObjectKind,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) shape: Option<Vec<usize>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) format: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) layout: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) encoding: Option<String>,
    pub(super) offset: u64,
    pub(super) bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Binding {
    Object(String),
    Parts(Vec<ObjectRange>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ObjectRange {
    pub(super) object: String,
    /// Row-major elements; the end is exclusive.
    pub(super) range: [usize; 2],
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct UseRecord {
    pub(super) parameter: String,
    pub(super) input: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) activation_policy: Option<ActivationPolicy>,
    #[serde(default, skip_serializing_if = "Auxiliaries::is_empty")]
    pub(super) auxiliaries: Auxiliaries,
}

/// Roles other than the one known are skipped.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Auxiliaries {
    pub(super) activation_input_divisor: Option<Binding>,
}

impl Auxiliaries {
    fn is_empty(&self) -> bool {
        self.activation_input_divisor.is_none()
    }
}

//! JSON directories, parsed in bounded time and memory.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;

use serde::de::{self, Deserialize, Deserializer, MapAccess, Visitor};

use crate::error::within;
use crate::{Blob, FileFault, limits};

pub(crate) fn parse<T: de::DeserializeOwned>(blob: &Blob) -> Result<T, FileFault> {
    within(blob.len(), limits::HEADER_BYTES, "bytes of header")?;
    let bytes = blob.bytes();
    // Parsed values take far more room than their text, so they are counted first.
    let values = bytes.iter().filter(|byte| matches!(byte, b',' | b':' | b'[')).count();
    within(values, limits::HEADER_VALUES, "values in its header")?;
    let parsed = serde_json::from_slice(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes));
    blob.release(0..blob.len());
    parsed.map_err(|error| FileFault::damaged(format_args!("its JSON is not valid: {error}")))
}

/// A JSON object with a limited number of keys, all different.
#[derive(Debug, serde::Serialize)]
pub(crate) struct UniqueMap<T>(pub(crate) BTreeMap<String, T>);

impl<T> UniqueMap<T> {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl<T> Default for UniqueMap<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for UniqueMap<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(UniqueMapVisitor(PhantomData))
    }
}

struct UniqueMapVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for UniqueMapVisitor<T> {
    type Value = UniqueMap<T>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<UniqueMap<T>, A::Error> {
        let mut table = BTreeMap::new();
        while let Some(key) = access.next_key::<String>()? {
            if table.contains_key(&key) {
                return Err(de::Error::custom(format_args!("{key:?} appears twice")));
            }
            if table.len() == limits::ENTRIES {
                let limit = limits::ENTRIES;
                return Err(de::Error::custom(format_args!("over the limit of {limit} entries")));
            }
            table.insert(key, access.next_value()?);
        }
        Ok(UniqueMap(table))
    }
}

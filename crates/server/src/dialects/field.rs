//! Reads JSON, so that each error names its place. A null member counts as absent, and one that is
//! never asked for is ignored.

use std::fmt::Display;
use std::ops::RangeInclusive;

use serde_json::{Map, Value};

use crate::error::{ApiError, Result};

/// A JSON value, with the path to it from the root. An absent member has a null value.
#[derive(Clone)]
pub(super) struct JsonField<'a> {
    pub(super) value: &'a Value,
    path: String,
}

impl<'a> JsonField<'a> {
    pub(super) fn root(value: &'a Value) -> Result<Self> {
        match value {
            Value::Object(_) => Ok(Self { value, path: String::new() }),
            _ => Err(ApiError::invalid("invalid_json", "the body must be a JSON object")),
        }
    }

    pub(super) fn get(&self, key: &str) -> Self {
        let dot = if self.path.is_empty() { "" } else { "." };
        Self { value: &self.value[key], path: format!("{}{dot}{key}", self.path) }
    }

    /// This one, unless it is absent.
    pub(super) fn or(self, other: Self) -> Self {
        if self.is_given() { self } else { other }
    }

    /// The first of these members that is given.
    pub(super) fn first_of(&self, keys: &[&str]) -> Self {
        self.get(keys.iter().find(|key| !self.value[key].is_null()).unwrap_or(&keys[0]))
    }

    pub(super) fn is_given(&self) -> bool {
        !self.value.is_null()
    }

    /// An error that names this place.
    pub(super) fn error(&self, reason: impl ToString) -> ApiError {
        ApiError::field(&self.path, reason)
    }

    /// Refuses a feature by name, if this is given.
    pub(super) fn refuse(&self, feature: &str) -> Result<()> {
        self.refuse_unless(feature, |_| false)
    }

    /// Refuses a feature by name, unless this is absent or has a value that turns the feature off.
    pub(super) fn refuse_unless(
        &self,
        feature: &str,
        is_off: impl Fn(&Value) -> bool,
    ) -> Result<()> {
        if self.is_given() && !is_off(self.value) {
            return Err(self.error(format!("{feature} is not supported")));
        }
        Ok(())
    }

    fn read<T>(&self, kind: &str, read: impl Fn(&'a Value) -> Option<T>) -> Result<Option<T>> {
        match self.value {
            Value::Null => Ok(None),
            value => read(value).map(Some).ok_or_else(|| self.error(format!("must be {kind}"))),
        }
    }

    pub(super) fn text(&self) -> Result<Option<&'a str>> {
        self.read("a string", Value::as_str)
    }

    pub(super) fn required_text(&self) -> Result<&'a str> {
        self.text()?.ok_or_else(|| self.error("is required"))
    }

    pub(super) fn flag(&self) -> Result<Option<bool>> {
        self.read("true or false", Value::as_bool)
    }

    pub(super) fn is_true(&self) -> Result<bool> {
        Ok(self.flag()? == Some(true))
    }

    pub(super) fn object(&self) -> Result<Option<&'a Map<String, Value>>> {
        self.read("an object", Value::as_object)
    }

    pub(super) fn number(&self, range: RangeInclusive<f32>) -> Result<Option<f32>> {
        let read = |value: &Value| Some(value.as_f64()? as f32).filter(|n| range.contains(n));
        self.read(&format!("a number from {} to {}", range.start(), range.end()), read)
    }

    /// Some languages write every number with a fraction, so `5.0` is 5.
    pub(super) fn integer<T>(&self, range: RangeInclusive<T>) -> Result<Option<T>>
    where
        T: TryFrom<i128> + PartialOrd + Display,
    {
        let read = |value: &Value| {
            let float = || value.as_f64().filter(|n| n.fract() == 0.0).map(|n| n as i128);
            let whole = value.as_number()?.as_i128().or_else(float)?;
            T::try_from(whole).ok().filter(|n| range.contains(n))
        };
        self.read(&format!("a whole number from {} to {}", range.start(), range.end()), read)
    }

    /// An array's items; none if it is absent.
    pub(super) fn items(&self) -> Result<impl ExactSizeIterator<Item = Self> + use<'a>> {
        let items = self.read("an array", Value::as_array)?.map_or(&[][..], Vec::as_slice);
        let path = self.path.clone();
        let item = move |(index, value)| Self { value, path: format!("{path}[{index}]") };
        Ok(items.iter().enumerate().map(item))
    }

    /// A string, or an array of them.
    pub(super) fn texts(&self) -> Result<Vec<String>> {
        match self.value {
            Value::String(text) => Ok(vec![text.clone()]),
            _ => self.items()?.map(|item| Ok(item.required_text()?.into())).collect(),
        }
    }

    /// Its `type`, or the empty string.
    pub(super) fn kind(&self) -> Result<&'a str> {
        self.object()?;
        Ok(self.get("type").text()?.unwrap_or_default())
    }

    pub(super) fn unknown_kind(&self) -> ApiError {
        let kind = self.get("type");
        kind.error(format!("{} is not supported here", kind.value))
    }
}

/// A number of tokens. Local servers' clients write -1 or -2 for no limit, which is `usize::MAX`.
pub(super) fn limit(field: &JsonField<'_>) -> Result<Option<usize>> {
    let count = field.integer(-2..=i128::from(u64::MAX))?;
    Ok(count.map(|count| usize::try_from(count).unwrap_or(usize::MAX)))
}

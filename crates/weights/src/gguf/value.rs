//! Metadata values, and the bounded cursor that reads a header.

use crate::error::{require, within};
use crate::{FileFault, limits};

/// A metadata value. Writers differ in the widths they choose, so widths are not kept.
#[derive(Clone, Debug, PartialEq)]
pub enum MetadataValue {
    /// A flag.
    Bool(bool),
    /// Any integer. The few above `i64::MAX` become that.
    Int(i64),
    /// A float of either precision.
    Float(f64),
    /// A string.
    Text(String),
    /// Values of one type.
    Array(Vec<MetadataValue>),
}

impl MetadataValue {
    /// The flag, if this is one.
    pub fn as_bool(&self) -> Option<bool> {
        if let Self::Bool(flag) = self { Some(*flag) } else { None }
    }

    /// The integer, if this is one.
    pub fn as_i64(&self) -> Option<i64> {
        if let Self::Int(number) = self { Some(*number) } else { None }
    }

    /// The integer, if this is one and is not negative.
    pub fn as_usize(&self) -> Option<usize> {
        self.as_i64()?.try_into().ok()
    }

    /// The number, if this is a float or an integer.
    pub fn as_f64(&self) -> Option<f64> {
        if let Self::Float(number) = self { Some(*number) } else { Some(self.as_i64()? as f64) }
    }

    /// The string, if this is one.
    pub fn as_str(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    /// The elements, if this is an array.
    pub fn as_array(&self) -> Option<&[Self]> {
        if let Self::Array(values) = self { Some(values) } else { None }
    }
}

pub(super) struct HeaderCursor<'a> {
    file: &'a [u8],
    position: usize,
    values: usize,
}

impl<'a> HeaderCursor<'a> {
    pub(super) fn new(file: &'a [u8]) -> Self {
        Self { file, position: 0, values: 0 }
    }

    pub(super) fn position(&self) -> usize {
        self.position
    }

    /// Where the next `len` bytes end, if both the file and the limit allow that many.
    fn end_of(&self, len: u64) -> Result<usize, FileFault> {
        let needed = len.saturating_add(self.position as u64);
        let found = self.file.len() as u64;
        let end = needed.try_into().unwrap_or(usize::MAX);
        within(end, limits::HEADER_BYTES, "bytes of header")?;
        if needed <= found { Ok(end) } else { Err(FileFault::CutShort { found, needed }) }
    }

    fn take(&mut self, len: u64) -> Result<&'a [u8], FileFault> {
        let bytes = &self.file[self.position..self.end_of(len)?];
        self.position += bytes.len();
        Ok(bytes)
    }

    pub(super) fn array<const N: usize>(&mut self) -> Result<[u8; N], FileFault> {
        Ok(self.take(N as u64)?.as_chunks().0[0])
    }

    pub(super) fn u32(&mut self) -> Result<u32, FileFault> {
        self.array().map(u32::from_le_bytes)
    }

    pub(super) fn u64(&mut self) -> Result<u64, FileFault> {
        self.array().map(u64::from_le_bytes)
    }

    /// A count or a dimension, which the caller must still check.
    pub(super) fn size(&mut self) -> Result<usize, FileFault> {
        Ok(self.u64()?.try_into().unwrap_or(usize::MAX))
    }

    /// A key or a tensor's name.
    pub(super) fn name(&mut self) -> Result<String, FileFault> {
        let len = within(self.size()?, limits::NAME_BYTES, "bytes in a name")?;
        Ok(String::from_utf8_lossy(self.take(len as u64)?).into_owned())
    }

    fn text(&mut self) -> Result<String, FileFault> {
        let len = self.u64()?;
        Ok(String::from_utf8_lossy(self.take(len)?).into_owned())
    }

    /// A type tag and the value after it.
    pub(super) fn value(&mut self) -> Result<MetadataValue, FileFault> {
        let tag = self.u32()?;
        self.value_of(tag, 0)
    }

    fn value_of(&mut self, tag: u32, depth: usize) -> Result<MetadataValue, FileFault> {
        Ok(match tag {
            0 => MetadataValue::Int(u8::from_le_bytes(self.array()?).into()),
            1 => MetadataValue::Int(i8::from_le_bytes(self.array()?).into()),
            2 => MetadataValue::Int(u16::from_le_bytes(self.array()?).into()),
            3 => MetadataValue::Int(i16::from_le_bytes(self.array()?).into()),
            4 => MetadataValue::Int(self.u32()?.into()),
            5 => MetadataValue::Int(i32::from_le_bytes(self.array()?).into()),
            6 => MetadataValue::Float(f32::from_le_bytes(self.array()?).into()),
            7 => MetadataValue::Bool(self.array()? != [0]),
            8 => MetadataValue::Text(self.text()?),
            9 => MetadataValue::Array(self.elements(depth)?),
            10 => MetadataValue::Int(self.u64()?.try_into().unwrap_or(i64::MAX)),
            11 => MetadataValue::Int(i64::from_le_bytes(self.array()?)),
            12 => MetadataValue::Float(f64::from_le_bytes(self.array()?)),
            _ => {
                return Err(FileFault::damaged(format_args!("a value has the unknown type {tag}")));
            }
        })
    }

    fn elements(&mut self, depth: usize) -> Result<Vec<MetadataValue>, FileFault> {
        require!(depth < 4, "its metadata nests arrays more than four deep");
        let tag = self.u32()?;
        let count = self.size()?;
        let total = self.values.saturating_add(count);
        self.values = within(total, limits::HEADER_VALUES, "values in its header")?;
        self.end_of(count as u64)?;
        let mut elements = Vec::with_capacity(count);
        for _ in 0..count {
            elements.push(self.value_of(tag, depth + 1)?);
        }
        Ok(elements)
    }
}

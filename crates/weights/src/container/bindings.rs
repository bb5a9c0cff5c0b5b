//! Resolving version 3's parameters to the objects, or parts of objects, that hold them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::directory::{Binding, ObjectRange, UseRecord};
use super::objects::Objects;
use super::{ActivationPolicy, Use};
use crate::error::require;
use crate::json::UniqueMap;
use crate::tensors::TensorEntry;
use crate::{FileFault, Matrix, Row, RowSource, Scaling, Tensor};

pub(super) fn resolve_all(
    objects: &Objects,
    UniqueMap(bindings): UniqueMap<Binding>,
) -> Result<BTreeMap<String, TensorEntry>, FileFault> {
    let mut entries = BTreeMap::new();
    for (name, binding) in bindings {
        let entry = resolve(objects, &name, &binding)?;
        entries.insert(name, entry);
    }
    Ok(entries)
}

pub(super) fn resolve_uses(
    objects: &Objects,
    parameters: &BTreeMap<String, TensorEntry>,
    records: Vec<UseRecord>,
) -> Result<Vec<Use>, FileFault> {
    let mut seen = BTreeSet::new();
    for UseRecord { parameter, input, .. } in &records {
        require!(parameters.contains_key(parameter), "{parameter:?} is used but not bound");
        require!(seen.insert((parameter, input)), "the use of {parameter:?} appears twice");
    }
    let resolve_use = |UseRecord { parameter, input, activation_policy: policy, auxiliaries }| {
        let binding = auxiliaries.activation_input_divisor;
        let input_divisor =
            binding.map(|binding| divisor(objects, &parameter, &binding)).transpose()?;
        Ok(Use { parameter, input, policy, input_divisor })
    };
    records.into_iter().map(resolve_use).collect()
}

/// A parameter allows narrow inputs if it has uses, and all of them do.
pub(super) fn apply_policies(uses: &[Use], parameters: &mut BTreeMap<String, TensorEntry>) {
    let mut allowed = BTreeMap::new();
    for Use { parameter, policy, .. } in uses {
        *allowed.entry(parameter).or_insert(true) &=
            policy.is_some_and(|policy| policy != ActivationPolicy::A16Only);
    }
    for (parameter, narrow) in allowed {
        if let Some(Ok(tensor)) = parameters.get_mut(parameter) {
            *tensor = tensor.clone().with_narrow_inputs(narrow);
        }
    }
}

fn divisor(objects: &Objects, parameter: &str, binding: &Binding) -> Result<f32, FileFault> {
    let scalar = resolve(objects, parameter, binding)?.ok().filter(|tensor| tensor.bytes() == 4);
    let divisor = scalar.map_or(f32::NAN, |scalar| scalar.matrix().to_values()[0]);
    require!(divisor > 0.0 && divisor.is_finite(), "{parameter:?} has no valid input divisor");
    Ok(divisor)
}

fn resolve(objects: &Objects, name: &str, binding: &Binding) -> Result<TensorEntry, FileFault> {
    let parts = match binding {
        Binding::Object(id) => return objects.tensor(id).cloned(),
        Binding::Parts(parts) => parts,
    };
    let mut pieces = Vec::new();
    let mut elements = 0u64;
    for &ObjectRange { ref object, range: [start, end] } in parts {
        let tensor = match objects.tensor(object)? {
            Ok(tensor) => tensor,
            unreadable => return Ok(unreadable.clone()),
        };
        let size: usize = tensor.shape().iter().product();
        require!(start < end && end <= size, "{name:?} takes {start}..{end} of {size} elements");
        // No format has more than two elements a byte. Repeated parts could claim any number.
        elements += (end - start) as u64;
        require!(elements <= 2 * objects.payload_bytes, "{name:?} is larger than the file");
        pieces.push((tensor, start..end));
    }
    require!(!pieces.is_empty(), "{name:?} has no parts");
    Ok(join_rows(&pieces).or_else(|| join_elements(&pieces)).ok_or_else(|| {
        "joins pieces of different formats or cuts through quantised rows; convert the model again with `ninfer convert`".into()
    }))
}

/// Whole rows of like matrices make a matrix.
fn join_rows(pieces: &[(&Tensor, Range<usize>)]) -> Option<Tensor> {
    let rows = |(tensor, range): &(&Tensor, Range<usize>)| {
        let &[.., _, cols] = tensor.shape() else { return None };
        let whole = range.start.is_multiple_of(cols) && range.end.is_multiple_of(cols);
        whole.then(|| tensor.matrix().slice(range.start / cols..range.end / cols))
    };
    Matrix::stack(&pieces.iter().map(rows).collect::<Option<Vec<_>>>()?).map(Tensor::from)
}

/// Any other pieces of one unscaled format make a vector.
fn join_elements(pieces: &[(&Tensor, Range<usize>)]) -> Option<Tensor> {
    let format = pieces.first()?.0.format();
    let alike = pieces.iter().all(|(tensor, _)| tensor.format() == format);
    (alike && format.scaling() == Scaling::None).then(|| {
        let len = pieces.iter().map(|(_, range)| range.len()).sum();
        let pieces = pieces.iter().map(|(tensor, range)| (tensor.matrix(), range.clone()));
        Tensor::new(vec![len], Matrix::new(format, 1, len, Elements(pieces.collect())))
    })
}

struct Elements(Vec<(Matrix, Range<usize>)>);

impl RowSource for Elements {
    fn read(&self, _index: usize, row: &mut Row) {
        let width = row.format.code().unpacked_bytes();
        row.codes.clear();
        for (matrix, range) in &self.0 {
            let cols = matrix.cols();
            let mut source = matrix.blank_row();
            for index in range.start / cols..range.end.div_ceil(cols) {
                matrix.read(index, &mut source);
                let start = range.start.saturating_sub(index * cols);
                let end = (range.end - index * cols).min(cols);
                row.codes.extend_from_slice(&source.codes[start * width..end * width]);
            }
        }
    }
}

//! Collecting a model's tensors and laying them out as a version 3 container.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use rayon::prelude::*;
use serde_json::value::to_raw_value;
use sha2::{Digest, Sha256};

use super::directory::{
    Auxiliaries, Binding, ComponentRecord, Directory, Metadata, Object, ObjectKind, ObjectRange,
    RESOURCE_ENCODING, UseRecord,
};
use super::layout::{ALIGNMENT, FormatNames, PlaneLayout, holds};
use super::output::OutputFiles;
use super::{ContainerComponent, Use, pack};
use crate::error::At;
use crate::json::UniqueMap;
use crate::{Error, FileFault, Format, Matrix, MatrixId, Scaling, Tensor};

/// Weights that one thread encodes at a time.
const RUN_WEIGHTS: usize = 1 << 20;

/// Writes a version 3 container. Tensors are read and encoded only by [`write`](Self::write), a few
/// megabytes at a time on each thread.
#[derive(Debug)]
pub struct ContainerWriter {
    name: Option<String>,
    components: BTreeMap<String, ContainerComponent>,
    /// Pairs of the name to use in a message and the object.
    objects: Vec<(String, Tensor)>,
    bindings: BTreeMap<String, Binding>,
    /// What has been stored, so that a clone shares its binding. An id is an address, so the tensor
    /// is held to keep another from getting the same one.
    stored: HashMap<MatrixId, (Tensor, Binding)>,
    /// The objects whose words are integers.
    integers: BTreeSet<usize>,
    uses: Vec<Use>,
    max_file_bytes: u64,
}

impl ContainerWriter {
    /// An empty container. `name` is the id under which the model is served.
    pub fn new(name: Option<String>) -> Self {
        Self {
            name: name.filter(|name| !name.is_empty()),
            components: BTreeMap::new(),
            objects: Vec::new(),
            bindings: BTreeMap::new(),
            stored: HashMap::new(),
            integers: BTreeSet::new(),
            uses: Vec::new(),
            max_file_bytes: 32_000_000_000,
        }
    }

    /// Splits the container into files of at most this size. The default is 32 GB.
    pub fn max_file_bytes(&mut self, bytes: u64) {
        self.max_file_bytes = bytes;
    }

    /// Adds a component. Every container needs `text`.
    pub fn component(&mut self, name: impl Into<String>, component: ContainerComponent) {
        self.components.insert(name.into(), component);
    }

    /// Binds a parameter. Clones of one tensor are stored once. F16 is stored as F32, and a
    /// quantised tensor as its [`matrix`](Tensor::matrix).
    pub fn tensor(&mut self, name: impl Into<String>, tensor: Tensor) {
        let name = name.into();
        if let Some((known, binding)) = self.stored.get(&tensor.matrix().id())
            && known.shape() == tensor.shape()
        {
            self.bindings.insert(name, binding.clone());
        } else {
            self.store(&tensor.clone(), vec![(name, tensor)]);
        }
    }

    /// Binds a list of token ids, as `int32`.
    pub fn token_ids(&mut self, name: impl Into<String>, ids: &[u32]) {
        self.integers.insert(self.objects.len());
        // Single precision has the same layout, and its words are copied as they are.
        let words = ids.iter().copied().map(f32::from_bits).collect();
        self.tensor(name, Tensor::from_values(vec![ids.len()], words));
    }

    /// Binds several matrices as consecutive rows of one object, or apart if they cannot share one.
    pub fn fused(&mut self, members: Vec<(String, Tensor)>) {
        let matrices: Vec<Matrix> = members.iter().map(|(_, tensor)| tensor.matrix()).collect();
        let scales: Vec<_> = matrices.iter().map(pack::global_scale).collect();
        let alike = members.iter().all(|(_, tensor)| tensor.shape().len() == 2)
            && scales.iter().all(|scale| *scale == scales[0]);
        match Matrix::stack(&matrices).filter(|_| alike) {
            Some(stack) => self.store(&stack.into(), members),
            None => {
                for (name, tensor) in members {
                    self.tensor(name, tensor);
                }
            }
        }
    }

    /// Records how a bound parameter is used.
    pub fn add_use(&mut self, usage: Use) {
        self.uses.push(usage);
    }

    /// The packed size of all tensors, which is the total that progress counts towards.
    pub fn bytes(&self) -> u64 {
        self.objects.iter().map(|(_, tensor)| tensor.bytes()).sum()
    }

    /// Adds `whole` as an object, and binds `members` to its consecutive rows.
    fn store(&mut self, whole: &Tensor, members: Vec<(String, Tensor)>) {
        let id = weight_id(self.objects.len());
        let matrix = whole.matrix();
        let object = match matrix.format() {
            Format::F16 => Tensor::new(whole.shape().to_vec(), matrix.quantize(Format::F32)),
            format if format.scaling() == Scaling::None => whole.clone(),
            _ => matrix.clone().into(),
        };
        let is_whole = members.len() == 1 && pack::stored_rows(&matrix) == matrix.rows();
        self.objects.push((members[0].0.clone(), object));
        let mut end = 0;
        for (name, tensor) in members {
            let start = end;
            end += tensor.shape().iter().product::<usize>();
            let binding = if is_whole {
                Binding::Object(id.clone())
            } else {
                Binding::Parts(vec![ObjectRange { object: id.clone(), range: [start, end] }])
            };
            self.bindings.insert(name, binding.clone());
            self.stored.insert(tensor.matrix().id(), (tensor, binding));
        }
    }

    /// Writes the container and returns its files' paths. None of them may be one of `sources`.
    /// `progress` is called with the bytes done and their total, by one thread at a time.
    pub fn write(
        mut self,
        path: &Path,
        sources: &[PathBuf],
        progress: &(dyn Fn(u64, u64) + Sync),
    ) -> Result<Vec<PathBuf>, Error> {
        let uses = self.take_uses().at(path)?;
        let directory = self.directory(uses).at(path)?;
        let offsets: Vec<u64> = directory.objects.iter().map(|object| object.offset).collect();
        let output = OutputFiles::create(path, directory, self.max_file_bytes, sources)?;
        let (tensor_offsets, resource_offsets) = offsets.split_at(self.objects.len());

        let done = Mutex::new(0);
        let total = self.bytes();
        let write_run = |(index, rows): (usize, Range<usize>)| {
            let (name, tensor) = &self.objects[index];
            let matrix = tensor.matrix();
            let unwritable = |why| FileFault::Unwritable(format!("tensor {name:?} {why}")).at(path);
            let mut digest = Sha256::new();
            for packed in pack::pack(&matrix, rows.clone()).map_err(unwritable)? {
                digest.update(&packed.bytes);
                output.write(tensor_offsets[index] + packed.offset as u64, &packed.bytes)?;
            }
            let mut done = done.lock().expect("no thread panics");
            *done += matrix.slice(rows).bytes();
            progress(*done, total);
            Ok(digest.finalize())
        };
        let digests: Vec<_> =
            self.runs().into_par_iter().map(write_run).collect::<Result<_, Error>>()?;

        let mut content = Sha256::new();
        for digest in &digests {
            content.update(digest);
        }
        let resources = self.components.values().flat_map(|component| component.resources.values());
        for (resource, &offset) in resources.zip(resource_offsets) {
            content.update(resource.bytes());
            output.write(offset, &resource.bytes())?;
        }
        output.finish(content)
    }

    /// Every object's index with each of its runs of rows.
    fn runs(&self) -> Vec<(usize, Range<usize>)> {
        let runs_of = |(index, (_, tensor)): (usize, &(String, Tensor))| {
            let matrix = tensor.matrix();
            let step =
                RUN_WEIGHTS.div_ceil(matrix.cols()).next_multiple_of(pack::row_step(&matrix));
            let rows = matrix.rows();
            (0..rows).step_by(step).map(move |start| (index, start..rows.min(start + step)))
        };
        self.objects.iter().enumerate().flat_map(runs_of).collect()
    }

    /// Turns the uses into records, adding an object for each divisor.
    fn take_uses(&mut self) -> Result<Vec<UseRecord>, FileFault> {
        let mut records = BTreeMap::new();
        for Use { parameter, input, policy, input_divisor } in std::mem::take(&mut self.uses) {
            if !self.bindings.contains_key(&parameter) || input_divisor.is_some_and(|x| x <= 0.0) {
                return Err(FileFault::Unwritable(format!(
                    "the use of {parameter:?} is not valid"
                )));
            }
            let activation_input_divisor = input_divisor.map(|divisor| {
                self.objects.push((parameter.clone(), Tensor::from_values(vec![], vec![divisor])));
                Binding::Object(weight_id(self.objects.len() - 1))
            });
            let key = (parameter.clone(), input.clone());
            let auxiliaries = Auxiliaries { activation_input_divisor };
            records.insert(
                key,
                UseRecord { parameter, input, activation_policy: policy, auxiliaries },
            );
        }
        Ok(records.into_values().collect())
    }

    /// The directory, without its list of files. Its objects are first the tensors, then the resources.
    fn directory(&self, uses: Vec<UseRecord>) -> Result<Directory, FileFault> {
        let mut objects = Vec::new();
        let mut end = 0u64;
        let mut place = |object: Object| {
            let offset = end.next_multiple_of(ALIGNMENT as u64);
            end = offset + object.bytes;
            objects.push(Object { offset, ..object });
        };
        for (index, (name, tensor)) in self.objects.iter().enumerate() {
            let mut object = tensor_object(weight_id(index), name, tensor)?;
            if self.integers.contains(&index) {
                object.format = Some("int32".into());
            }
            place(object);
        }
        let mut components = BTreeMap::new();
        for (name, component) in &self.components {
            let mut resources = BTreeMap::new();
            for (role, blob) in &component.resources {
                if blob.len() == 0 {
                    return Err(FileFault::Unwritable(format!(
                        "the model's {role} is empty; restore or remove it"
                    )));
                }
                let id = format!("resource/{name}/{role}");
                let encoding = Some(RESOURCE_ENCODING.into());
                let bytes = blob.len() as u64;
                resources.insert(role.clone(), id.clone());
                place(Object {
                    id,
                    kind: ObjectKind::Resource,
                    encoding,
                    bytes,
                    ..Object::default()
                });
            }
            let raw = |value| to_raw_value(value).expect("a JSON value serialises");
            let record = ComponentRecord {
                config: raw(&component.config),
                target: component.target.clone(),
                resources: UniqueMap(resources),
                proposal: component.proposal.as_ref().map(raw),
            };
            components.insert(name.clone(), record);
        }
        Ok(Directory {
            components: UniqueMap(components),
            objects,
            bindings: UniqueMap(self.bindings.clone()),
            uses,
            files: Vec::new(),
            metadata: self.name.clone().map(|name| Metadata { name: Some(name) }),
            _provenance: None,
        })
    }
}

fn weight_id(index: usize) -> String {
    format!("weight/{index:06}")
}

fn tensor_object(id: String, name: &str, tensor: &Tensor) -> Result<Object, FileFault> {
    let matrix = tensor.matrix();
    let format = matrix.format();
    let rows = pack::stored_rows(&matrix);
    let cols = matrix.cols();
    let Some(names) = FormatNames::of(format).filter(|_| holds(format, cols)) else {
        return Err(FileFault::Unwritable(format!(
            "tensor {name:?} is {tensor:?}, which a .ninfer file cannot hold; choose a format with --quantize"
        )));
    };
    let shape = if rows == matrix.rows() { tensor.shape().to_vec() } else { vec![rows, cols] };
    Ok(Object {
        id,
        shape: Some(shape),
        format: Some(names.new.into()),
        layout: Some(names.layout.into()),
        bytes: PlaneLayout::new(format, rows, cols).bytes as u64,
        ..Object::default()
    })
}

//! What a model file holds, without loading it.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use ninfer_weights::{Matrix, ModelFile};
use serde::Serialize;

use crate::config::FeedForward;
use crate::sources::Origin;
use crate::tower::{Kind, Parts};
use crate::{Error, Model, sources, synthetic};

/// A description of a file, for people and as JSON.
#[derive(Clone, Debug, Serialize)]
pub struct Inspection {
    /// `safetensors`, `gguf`, `ninfer` or `synthetic`.
    pub container: &'static str,
    /// The version of a GGUF or `.ninfer` file.
    pub version: Option<u32>,
    /// The number of files that hold the weights.
    pub files: usize,
    /// Their size on disk.
    pub file_bytes: u64,
    /// The text model. Its members stand at the top of the JSON.
    #[serde(flatten)]
    pub model: Option<ModelSummary>,
    /// The packed size of every tensor, including those that the text model does not use.
    pub tensor_bytes: u64,
    /// The tensors, by the name of their format.
    pub formats: BTreeMap<&'static str, FormatTotal>,
    #[serde(skip)]
    opened: Option<Arc<Model>>,
}

/// The shape of a text model.
#[derive(Clone, Debug, Serialize)]
pub struct ModelSummary {
    /// The id under which it is served.
    pub name: String,
    /// Its family.
    pub architecture: &'static str,
    /// The number of weights. A tied head counts once.
    pub parameters: u64,
    /// All layers.
    pub layers: usize,
    /// The layers that have a delta net in place of attention.
    pub delta_net_layers: usize,
    /// The width of the residual.
    pub hidden_size: usize,
    /// Query heads.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// Values in each attention head.
    pub head_dim: usize,
    /// Routed experts in a layer; 0 in a dense model.
    pub experts: usize,
    /// How many of them each token uses.
    pub experts_per_token: usize,
    /// Rows of the embedding.
    pub vocab_size: usize,
    /// The longest context that it was made for.
    pub max_positions: usize,
    /// The weights of its drafting (MTP) head, if it has one.
    pub draft_parameters: Option<u64>,
    /// The tokens that its proposal head scores, if it has one.
    pub proposal_tokens: Option<usize>,
    /// Its vision tower, if it has one.
    pub vision: Option<TowerSummary>,
    /// Why its drafting head or its tower cannot be used.
    pub faults: Vec<String>,
}

/// The shape of a vision tower.
#[derive(Clone, Debug, Serialize)]
pub struct TowerSummary {
    /// The number of weights.
    pub parameters: u64,
    /// Its blocks.
    pub layers: usize,
    /// The width of a patch's row.
    pub hidden_size: usize,
    /// Whether it takes video as well as images.
    pub video: bool,
    /// The file that holds it, where that is not one of the model's.
    pub projector: Option<String>,
}

/// The tensors of one format, added up.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct FormatTotal {
    /// How many there are.
    pub tensors: usize,
    /// The numbers that they hold.
    pub weights: u64,
    /// Their packed size.
    pub bytes: u64,
}

/// Describes what [`Model::open`] opens, or a container that holds no model.
pub fn inspect(path: &Path) -> Result<Inspection, Error> {
    if synthetic::name_in(path).is_some() {
        let model = Model::open(path)?;
        let inspection = Inspection::of("synthetic", None, model.weights.values().cloned());
        return Ok(inspection.with(model));
    }
    let file = ninfer_weights::open(path)?;
    let (container, version, has_model) = match &file {
        ModelFile::Checkpoint(_) => ("safetensors", None, true),
        ModelFile::Gguf(gguf) => ("gguf", Some(gguf.version), true),
        ModelFile::Ninfer(file) => {
            ("ninfer", Some(file.version.into()), sources::holds_model(file))
        }
    };
    let tensors = file.tensors();
    let mut inspection =
        Inspection::of(container, version, tensors.iter().map(|(_, tensor)| tensor.matrix()));
    inspection.files = tensors.files().len();
    for path in tensors.files() {
        inspection.file_bytes += path.metadata().map_err(|error| Error::model(path, error))?.len();
    }
    Ok(if has_model { inspection.with(sources::open(path, file)?) } else { inspection })
}

impl Inspection {
    /// Whether [`Model::open`] accepts the file.
    pub fn has_model(&self) -> bool {
        self.model.is_some()
    }

    /// The model that was described.
    pub fn opened(&self) -> Option<&Model> {
        self.opened.as_deref()
    }

    fn with(self, model: Model) -> Self {
        Self { model: Some(ModelSummary::of(&model)), opened: Some(Arc::new(model)), ..self }
    }

    fn of(
        container: &'static str,
        version: Option<u32>,
        matrices: impl Iterator<Item = Matrix>,
    ) -> Self {
        let (mut formats, mut seen) = (BTreeMap::<_, FormatTotal>::new(), HashSet::new());
        for matrix in matrices.filter(|matrix| seen.insert(matrix.id())) {
            let total = formats.entry(matrix.format().name()).or_default();
            total.tensors += 1;
            total.weights += weights(&matrix);
            total.bytes += matrix.bytes();
        }
        let tensor_bytes = formats.values().map(|total| total.bytes).sum();
        Self {
            container,
            version,
            files: 0,
            file_bytes: 0,
            model: None,
            tensor_bytes,
            formats,
            opened: None,
        }
    }
}

impl ModelSummary {
    fn of(model: &Model) -> Self {
        let config = &model.config;
        let experts = config.layers.iter().find_map(|layer| match layer.feed_forward {
            FeedForward::Experts(shape) => Some(shape),
            FeedForward::Dense { .. } => None,
        });
        let mut faults = Vec::new();
        let draft = noting(model.draft_weights(), &mut faults);
        let proposal = noting(model.origin.proposal(config, config.vocab), &mut faults);
        let tower = noting(model.tower(None), &mut faults);
        Self {
            name: model.name.clone(),
            architecture: model.family.name,
            parameters: model.weights.values().map(weights).sum(),
            layers: config.layers.len(),
            delta_net_layers: config
                .layers
                .iter()
                .filter(|layer| layer.delta_net.is_some())
                .count(),
            hidden_size: config.hidden,
            heads: config.attention.heads,
            kv_heads: config.attention.kv_heads,
            head_dim: config.attention.head_dim,
            experts: experts.map_or(0, |shape| shape.count),
            experts_per_token: experts.map_or(0, |shape| shape.chosen),
            vocab_size: config.vocab,
            max_positions: model.max_positions(),
            draft_parameters: draft.map(|draft| draft.values().map(weights).sum()),
            proposal_tokens: proposal.map(|proposal| proposal.tokens.len()),
            vision: tower.map(|tower| TowerSummary::of(&tower.parts, model)),
            faults,
        }
    }
}

impl TowerSummary {
    fn of(tower: &Parts, model: &Model) -> Self {
        let is_apart = matches!(model.origin, Origin::Gguf(_));
        let file = tower.path.file_name().filter(|_| is_apart);
        Self {
            parameters: tower.weights.values().map(weights).sum(),
            layers: tower.shape.layers,
            hidden_size: tower.shape.width,
            video: tower.shape.kind == Kind::Qwen,
            projector: file.map(|name| name.to_string_lossy().into_owned()),
        }
    }
}

fn noting<T>(part: Result<Option<T>, Error>, faults: &mut Vec<String>) -> Option<T> {
    part.map_err(|error| faults.push(error.to_string())).ok().flatten()
}

fn weights(matrix: &Matrix) -> u64 {
    matrix.rows() as u64 * matrix.cols() as u64
}

impl fmt::Display for Inspection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.model {
            Some(model) => model.fmt(f)?,
            None => writeln!(f, "model         none: the file holds only tensors")?,
        }
        let version = self.version.map(|version| format!(" version {version}")).unwrap_or_default();
        write!(f, "container     {}{version}", self.container)?;
        match self.files {
            0 => writeln!(f)?,
            1 => writeln!(f, ", {}", size(self.file_bytes))?,
            files => writeln!(f, ", {} in {files} files", size(self.file_bytes))?,
        }
        write!(f, "weights       {}", size(self.tensor_bytes))?;
        for (format, FormatTotal { tensors, bytes, .. }) in &self.formats {
            let plural = if *tensors == 1 { "" } else { "s" };
            write!(f, "\n  {format:<12}{} in {tensors} tensor{plural}", size(*bytes))?;
        }
        Ok(())
    }
}

impl fmt::Display for ModelSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "model         {}", printable(&self.name))?;
        writeln!(f, "architecture  {}", self.architecture)?;
        writeln!(f, "parameters    {}", count(self.parameters))?;
        write!(f, "layers        {}, {} wide", self.layers, self.hidden_size)?;
        match self.delta_net_layers {
            0 => writeln!(f)?,
            delta => writeln!(f, ": {} attention, {delta} delta net", self.layers - delta)?,
        }
        writeln!(
            f,
            "heads         {} query, {} KV, {} wide",
            self.heads, self.kv_heads, self.head_dim
        )?;
        if self.experts > 0 {
            writeln!(f, "experts       {} of {} per token", self.experts_per_token, self.experts)?;
        }
        writeln!(f, "vocabulary    {}", self.vocab_size)?;
        writeln!(f, "positions     {}", self.max_positions)?;
        if let Some(parameters) = self.draft_parameters {
            let proposal =
                self.proposal_tokens.map(|it| format!("; proposal head for {it} tokens"));
            let (parameters, proposal) = (count(parameters), proposal.unwrap_or_default());
            writeln!(f, "drafting      MTP head, {parameters} parameters{proposal}")?;
        }
        if let Some(tower) = &self.vision {
            writeln!(f, "vision        {tower}")?;
        }
        self.faults.iter().try_for_each(|fault| writeln!(f, "unusable      {}", printable(fault)))
    }
}

impl fmt::Display for TowerSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { layers, hidden_size, .. } = self;
        let takes = if self.video { "images and video" } else { "images" };
        let parameters = count(self.parameters);
        write!(f, "{takes}; {layers} layers, {hidden_size} wide, {parameters} parameters")?;
        self.projector.iter().try_for_each(|file| write!(f, ", in {}", printable(file)))
    }
}

fn printable(text: &str) -> String {
    text.chars().filter(|letter| !letter.is_control()).collect()
}

fn count(number: u64) -> String {
    scaled(number, 1000.0, ["", " thousand", " million", " billion"])
}

fn size(bytes: u64) -> String {
    scaled(bytes, 1024.0, [" B", " KiB", " MiB", " GiB"])
}

fn scaled(number: u64, step: f64, units: [&str; 4]) -> String {
    match (1..4).rfind(|&power| number as f64 >= step.powi(power)) {
        Some(power) => format!("{:.2}{}", number as f64 / step.powi(power), units[power as usize]),
        None => format!("{number}{}", units[0]),
    }
}

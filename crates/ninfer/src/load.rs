//! From a model's name to a running engine, saying what happens on the way.

use std::io::ErrorKind::NotFound;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, bail};
use indicatif::HumanBytes;
use ninfer_engine::{Context, Demand, Drafter, Engine, Error, Sharing, Tower};
use ninfer_fetch::{Hub, ModelId, Progress, Stage};
use ninfer_models::{DraftHead, Model, ProgramOptions};
use ninfer_program::{Backend, Capacity, Program};
use ninfer_weights::Format;
use tracing::{info, warn};

use crate::meter::Meter;

/// The local path of a model, which is downloaded if it is named `hf:` and not in the cache.
pub(crate) fn locate(model: &Path) -> Result<PathBuf> {
    let name = model.to_string_lossy();
    let absent = |path: &Path| path.symlink_metadata().is_err_and(|it| it.kind() == NotFound);
    match ModelId::parse(&name)? {
        Some(id) => Ok(Hub::from_env()?.open(&id, &mut download_meter())?),
        None if name.starts_with("synthetic:") || !absent(model) => Ok(model.into()),
        None => bail!(
            "there is no model at {name}; check the path, or write hf:OWNER/NAME to download one"
        ),
    }
}

/// Shows each stage of each file.
pub(crate) fn download_meter() -> impl FnMut(Progress<'_>) {
    let mut current: Option<(String, Meter)> = None;
    move |Progress { file, stage, done, total, .. }| {
        let verb = match stage {
            Stage::Waiting => "waiting for another download of",
            Stage::Downloading => "downloading",
            Stage::Verifying => "verifying",
        };
        let label = format!("{verb} {file}");
        current.take_if(|(shown, _)| *shown != label);
        let (_, meter) = current.get_or_insert_with(|| {
            if stage != Stage::Verifying {
                let size = total.map(|total| format!(" ({})", HumanBytes(total)));
                info!("{label}{}", size.unwrap_or_default());
            }
            (label.clone(), Meter::bytes(label, 0))
        });
        meter.set(done, total.unwrap_or(done));
    }
}

/// How the next tokens are guessed.
#[derive(Clone, Copy)]
pub(crate) struct Drafting {
    pub(crate) drafter: Drafter,
    /// What [`Drafter::Head`] scores its guesses with.
    pub(crate) head: Option<DraftHead>,
    /// The most guesses in a step.
    pub(crate) tokens: usize,
}

/// A vision tower to load.
#[derive(Clone, Copy)]
pub(crate) struct Sight<'a> {
    pub(crate) tower: &'a ninfer_models::Tower,
    /// The most rows in one of its sheets.
    pub(crate) patches: usize,
    /// It is left out if the model fits only without it.
    pub(crate) optional: bool,
}

/// What to load of a model.
#[derive(Clone, Copy)]
pub(crate) struct Parts<'a> {
    pub(crate) model: &'a Model,
    pub(crate) quantize: Option<Format>,
    pub(crate) drafting: Option<Drafting>,
    pub(crate) sight: Option<Sight<'a>>,
}

impl<'a> Parts<'a> {
    /// The text model alone.
    pub(crate) fn text(model: &'a Model, quantize: Option<Format>) -> Self {
        Self { model, quantize, drafting: None, sight: None }
    }
}

pub(crate) struct Loaded {
    pub(crate) engine: Engine,
    pub(crate) program: Program,
    /// Whether the engine has a tower.
    pub(crate) sees: bool,
    /// What the back end has set aside.
    pub(crate) bytes: u64,
    pub(crate) seconds: f64,
}

/// Fits `demand` to the free memory, and only then reads the weights.
pub(crate) fn engine(backend: &dyn Backend, parts: &Parts<'_>, demand: &Demand) -> Result<Loaded> {
    load(backend, parts, *demand, |demand, program| demand.fit(backend, program))
}

/// The same, for sequences that share a pool of pages.
pub(crate) fn shared_engine(
    backend: &dyn Backend,
    parts: &Parts<'_>,
    demand: &Demand,
    sharing: &Sharing,
) -> Result<Loaded> {
    load(backend, parts, *demand, |demand, program| demand.fit_shared(sharing, backend, program))
}

fn load(
    backend: &dyn Backend,
    parts: &Parts<'_>,
    mut demand: Demand,
    fit: impl Fn(&Demand, &Program) -> Result<Capacity, Error>,
) -> Result<Loaded> {
    let (&Parts { model, quantize, drafting, sight }, started) = (parts, Instant::now());
    let context = match demand.context {
        Context::Exactly(context) => Some(context),
        Context::Largest { .. } => None,
    };
    let (pictures, draft) = (sight.is_some(), drafting.and_then(|drafting| drafting.head));
    let program = model.program_with(&ProgramOptions { quantize, context, pictures, draft })?;
    let tower = sight.map(|it| anyhow::Ok((it.tower.program(quantize)?, it.patches)));
    let tower = tower.transpose()?;
    demand.drafts = drafting.map_or(0, |drafting| drafting.tokens);
    demand.tower_bytes =
        tower.as_ref().map_or(0, |(tower, patches)| Tower::footprint(backend, tower, *patches));
    let capacity = match fit(&demand, &program) {
        Err(Error::TooLittleMemory { .. } | Error::PoolTooLarge { .. })
            if sight.is_some_and(|sight| sight.optional) =>
        {
            let more = HumanBytes(demand.tower_bytes);
            warn!("images and video are off, for want of {more}; see --image-max-tokens");
            return load(backend, &Parts { sight: None, ..*parts }, demand, fit);
        }
        capacity => capacity?,
    };

    let weights = program.weight_bytes() + tower.as_ref().map_or(0, |it| it.0.weight_bytes());
    let (name, architecture) = (model.name().escape_debug(), model.architecture());
    info!("{name} ({architecture}, {}) on {}", HumanBytes(weights), backend.description());
    announce_context(capacity.context, demand.context, model.max_positions());

    let meter = Meter::bytes("loading".into(), weights);
    let progress = |bytes| meter.add(bytes);
    let mut engine = Engine::load(backend, &program, capacity, &progress)?;
    if let Some((tower, patches)) = &tower {
        engine.attach(Tower::load(backend, tower, *patches, &progress)?);
    }
    if let Some(drafting) = drafting {
        engine.speculate(drafting.drafter)?;
    }
    let bytes = backend.footprint(&program, &capacity) + demand.tower_bytes;
    Ok(Loaded { engine, program, sees: pictures, bytes, seconds: started.elapsed().as_secs_f64() })
}

fn announce_context(context: usize, wanted: Context, trained: usize) {
    match wanted {
        Context::Largest { most, .. } => {
            let why = match context {
                _ if context == trained => "the model's largest",
                _ if context == most => "all that this run can use",
                _ => "the largest that fits (see --max-context)",
            };
            info!("context: {context} tokens, {why}");
        }
        Context::Exactly(_) if context > trained => {
            warn!("a context of {context} tokens is past the {trained} that the model is made for");
        }
        Context::Exactly(_) => {}
    }
}

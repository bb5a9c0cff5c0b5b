//! From a model's name to a running engine, saying what happens on the way.

use std::io::ErrorKind::NotFound;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, bail};
use indicatif::HumanBytes;
use ninfer_engine::{Context, Demand, Engine, Sharing};
use ninfer_fetch::{Hub, ModelId, Progress, Stage};
use ninfer_models::Model;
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

pub(crate) struct Loaded {
    pub(crate) engine: Engine,
    pub(crate) program: Program,
    /// What the back end has set aside.
    pub(crate) bytes: u64,
    pub(crate) seconds: f64,
}

/// Fits `demand` to the free memory, and only then reads the weights.
pub(crate) fn engine(
    backend: &dyn Backend,
    model: &Model,
    quantize: Option<Format>,
    demand: &Demand,
) -> Result<Loaded> {
    load(backend, model, quantize, demand, |program| demand.fit(backend, program))
}

/// The same, for sequences that share a pool of pages.
pub(crate) fn shared_engine(
    backend: &dyn Backend,
    model: &Model,
    quantize: Option<Format>,
    demand: &Demand,
    sharing: &Sharing,
) -> Result<Loaded> {
    load(backend, model, quantize, demand, |program| demand.fit_shared(sharing, backend, program))
}

fn load(
    backend: &dyn Backend,
    model: &Model,
    quantize: Option<Format>,
    demand: &Demand,
    fit: impl FnOnce(&Program) -> Result<Capacity, ninfer_engine::Error>,
) -> Result<Loaded> {
    let (started, trained) = (Instant::now(), model.max_positions());
    let asked = match demand.context {
        Context::Exactly(context) => Some(context),
        Context::Largest { .. } => None,
    };
    let program = model.program(quantize, asked)?;
    let capacity = fit(&program)?;
    let (context, weights) = (capacity.context, program.weight_bytes());

    let (name, architecture) = (model.name().escape_debug(), model.architecture());
    info!("{name} ({architecture}, {}) on {}", HumanBytes(weights), backend.description());
    match asked {
        None if context == trained => info!("context: {context} tokens, the model's largest"),
        None => info!("context: {context} tokens, the largest that fits (see --max-context)"),
        Some(_) if context > trained => {
            warn!("a context of {context} tokens is past the {trained} that the model is made for");
        }
        Some(_) => {}
    }

    let meter = Meter::bytes("loading".into(), weights);
    let engine = Engine::load(backend, &program, capacity, &|bytes| meter.add(bytes))?;
    let bytes = backend.footprint(&program, &capacity);
    Ok(Loaded { engine, program, bytes, seconds: started.elapsed().as_secs_f64() })
}

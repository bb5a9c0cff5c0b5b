//! From a name on the hub to a model: which quantisation, whether it can run, and only then its
//! download.

mod choose;
mod preview;

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use indicatif::HumanBytes;
use ninfer_fetch::{CachedFiles, Candidate, DownloadStage, Hub, ModelId, Progress, Stored, Visit};
use ninfer_generation::LoadError;
use ninfer_models::Model;
use ninfer_placement::Machine;
use tracing::{info, warn};

use self::choose::Choice;
pub(crate) use self::preview::ModelView;
use self::preview::{Extent, Unavailable};
use crate::fit::{Device, Workload};
use crate::meter::ProgressMeter;

/// The model's path. The network is used only if the cache has no whole model that the name may mean.
pub(crate) fn locate(id: &ModelId, work: Workload<'_>) -> Result<PathBuf> {
    let hub = Hub::from_env()?;
    match cached(&hub, id, work)? {
        Some(model) => Ok(model.path),
        None => download(&hub, id, work, CachedFiles::Trust),
    }
}

/// Brings the model up to date, and repairs its files.
pub(crate) fn pull(id: &ModelId, work: Workload<'_>) -> Result<PathBuf> {
    let hub = Hub::from_env()?;
    if hub.is_offline() { locate(id, work) } else { download(&hub, id, work, CachedFiles::Verify) }
}

/// Shows `look` the model: from the cache, or else with its headers alone.
pub(crate) fn examine<T>(
    id: &ModelId,
    work: Workload<'_>,
    look: impl FnOnce(&ModelView) -> Result<T, LoadError>,
) -> Result<T> {
    let hub = Hub::from_env()?;
    if let Some(model) = cached(&hub, id, work)? {
        return look(&ModelView::local(model.path)).map_err(|error| match error {
            LoadError::Model(error) => with_remedy(&model.id, error),
            error => error.into(),
        });
    }
    let mut visit = hub.visit(id)?;
    let candidates = visit.candidates()?;
    let Choice { model, .. } = choose::best(id, candidates, work, Some(&mut visit))?;
    preview::examine(&mut visit, &model, Extent::Everything, look)
}

fn cached(hub: &Hub, id: &ModelId, work: Workload<'_>) -> Result<Option<Candidate>> {
    let candidates = hub.cached(id);
    if candidates.is_empty() {
        return Ok(None);
    }
    Ok(Some(choose::best(id, candidates, work, None)?.model))
}

fn download(hub: &Hub, id: &ModelId, work: Workload<'_>, cached: CachedFiles) -> Result<PathBuf> {
    // Nothing is fetched for a device that cannot be used.
    if let Device::Opening(devices) = work.device {
        devices.wait()?;
    }
    let mut visit = hub.visit(id)?;
    let candidates = visit.candidates()?;
    let choice = choose::best(id, candidates, work, Some(&mut visit))?;
    // A file such as a projector is fetched as it is named.
    if choice.model.stored != Stored::Whole && ninfer_files::is_model(&choice.model.files.entry) {
        vet(&mut visit, &choice, work)?;
    }
    visit.download(&choice.model, cached, &mut download_meter())?;
    Ok(choice.model.path)
}

/// Refuses a model that could not run, from its headers. One that is only being fetched may be meant
/// for another machine, so it need not fit this one, unless it was chosen for it.
fn vet(visit: &mut Visit<'_>, choice: &Choice, work: Workload<'_>) -> Result<()> {
    let Choice { model: candidate, has_room } = choice;
    let mut check = |machine: Option<&Machine>| {
        preview::examine(visit, candidate, Extent::Weights, |view| {
            let model = Model::open(&view.path)?;
            model.resources()?;
            machine.map_or(Ok(()), |machine| work.plan(machine, &model).map(drop))
        })
    };
    let outcome = match (has_room, work.device) {
        (Some(true), _) => Ok(()),
        (None, Device::Idle(_)) => check(None),
        _ => work.machine().and_then(|machine| check(Some(&machine))),
    };
    match outcome {
        Err(error) if error.is::<Unavailable>() => {
            warn!("{error}, so it is downloaded unchecked");
            Ok(())
        }
        outcome => outcome.with_context(|| format!("{} was not downloaded", candidate.id)),
    }
}

/// Adds the remedy to a fault in a cached file.
pub(crate) fn with_remedy(id: &ModelId, error: ninfer_models::Error) -> anyhow::Error {
    use ninfer_weights::FileFault::{CutShort, Damaged, NotAModel};
    match &error {
        ninfer_models::Error::File(file)
            if matches!(file.cause, CutShort { .. } | Damaged(_) | NotAModel(_)) =>
        {
            anyhow!("{error} (`ninfer pull {id}` repairs the cached copy)")
        }
        _ => error.into(),
    }
}

/// Shows each stage of each file.
fn download_meter() -> impl FnMut(Progress<'_>) {
    // The label and the meter of the stage that is being shown.
    let mut current: Option<(String, ProgressMeter)> = None;
    move |Progress { file, stage, done, total, .. }| {
        let verb = match stage {
            DownloadStage::Waiting => "waiting for another download of",
            DownloadStage::Downloading => "downloading",
            DownloadStage::Verifying => "verifying",
        };
        let label = format!("{verb} {file}");
        current.take_if(|(shown, _)| *shown != label);
        let (_, meter) = current.get_or_insert_with(|| {
            if stage != DownloadStage::Verifying {
                let size = total.map(|total| format!(" ({})", HumanBytes(total)));
                info!("{label}{}", size.unwrap_or_default());
            }
            (label.clone(), ProgressMeter::bytes(label, 0))
        });
        meter.set(done, total.unwrap_or(done));
    }
}

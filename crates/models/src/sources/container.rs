//! `.ninfer` files.

use ninfer_chat::Resources;
use ninfer_weights::Container;

use super::shaped::Shaped;
use super::{Contents, RESOURCES, collect, legacy, stem};
use crate::Error;
use crate::config::{Config, Fields};
use crate::draft::Proposal;
use crate::families::Family;
use crate::parameter::{Parameter, Part, Slot, Weights};

/// A container may also hold loose tensors.
pub(crate) fn holds_model(container: &Container) -> bool {
    container.tensors.contains(&Parameter::from(Part::Embedding).to_string())
}

pub(super) fn read(container: &Container) -> Result<Contents, Error> {
    let path = container.tensors.path();
    if !holds_model(container) {
        let reason =
            "this container holds tensors but no model; `ninfer inspect` lists what it has";
        return Err(Error::model(path, reason));
    }
    let name = container.name.clone().unwrap_or_else(|| stem(path));
    let json = match container.components.get("text") {
        Some(text) => text.config.clone(),
        None => legacy::config(path, &name)?,
    };
    let (family, config) = Family::read_config(Fields::new(path, &json))?;
    let weights = weights(container, &config, config.slots())?;
    Ok(Contents { name, family, config, weights })
}

pub(super) fn has_draft(container: &Container) -> bool {
    container.tensors.contains(&Part::DraftProjection.of_draft().to_string())
}

pub(super) fn weights(
    container: &Container,
    config: &Config,
    slots: Vec<Slot>,
) -> Result<Weights, Error> {
    let shaped = Shaped::new(&container.tensors, config);
    collect(&shaped, slots, |slot| match slot.parameter {
        _ if container.version < 3 => legacy::find(&shaped, slot),
        routed if routed.part.is_routed() => {
            shaped.single_experts(|expert| routed.of_expert(expert), slot)
        }
        parameter => shaped.whole(&parameter.to_string(), slot),
    })
}

pub(super) fn proposal(
    container: &Container,
    config: &Config,
    tokens: usize,
) -> Result<Option<Proposal>, Error> {
    let [head, ids] = if container.version < 3 { legacy::PROPOSAL } else { Proposal::NAMES };
    if !container.tensors.contains(head) {
        return Ok(None);
    }
    let shaped = Shaped::new(&container.tensors, config);
    if !container.tensors.contains(ids) {
        let head = shaped.get(head, &[config.vocab, config.hidden])?.slice(0..tokens);
        return Ok(Some(Proposal { head, tokens: (0..tokens as u32).collect() }));
    }
    let rows = container.tensors.get(head)?.matrix().rows().min(config.vocab);
    let (head, ids) = (shaped.get(head, &[rows, config.hidden])?, shaped.get(ids, &[rows, 1])?);
    let ids = ids.to_values();
    if !ids.iter().all(|id| (0.0..tokens as f32).contains(id)) {
        let reason = "its proposal head scores an id that is no token; get the model again";
        return Err(shaped.error(reason.into()));
    }
    Ok(Some(Proposal { head, tokens: ids.into_iter().map(|id| id as u32).collect() }))
}

pub(super) fn resources(container: &Container) -> Resources {
    let read = |name: &str| Some((name.to_owned(), container.resource(name)?.into_owned()));
    RESOURCES.into_iter().filter_map(read).collect()
}

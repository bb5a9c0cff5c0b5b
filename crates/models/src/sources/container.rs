//! `.ninfer` files.

use ninfer_chat::Resources;
use ninfer_weights::Container;

use super::shaped::Shaped;
use super::{Contents, RESOURCES, collect, legacy, stem};
use crate::Error;
use crate::config::Fields;
use crate::families::Family;
use crate::parameter::{Parameter, Part};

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
    let shaped = Shaped::new(&container.tensors, &config);
    let weights = collect(&shaped, |slot| match slot.parameter {
        _ if container.version < 3 => legacy::find(&shaped, slot),
        routed if routed.part.is_routed() => {
            shaped.single_experts(|expert| routed.of_expert(expert), slot)
        }
        parameter => shaped.whole(&parameter.to_string(), slot),
    })?;
    Ok(Contents { name, family, config, weights })
}

pub(super) fn resources(container: &Container) -> Resources {
    let read = |name: &str| Some((name.to_owned(), container.resource(name)?.into_owned()));
    RESOURCES.into_iter().filter_map(read).collect()
}

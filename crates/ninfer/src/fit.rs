//! Whether a model can run on a device, from its headers alone.

use anyhow::Result;
use ninfer_engine::{ContextLength, EngineConfig};
use ninfer_generation::{LoadError, LoadOptions, LoadPlan};
use ninfer_models::Model;
use ninfer_placement::{Machine, USABLE_CONTEXT};
use ninfer_program::KvDtype;
use ninfer_weights::Format;

use crate::backends::BackendOptions;
use crate::devices::{Devices, OpeningDevices};
use crate::load;
use crate::options::MOST_TOKENS;

/// What a command wants of a model.
#[derive(Clone, Copy)]
pub(crate) struct Workload<'a> {
    pub(crate) device: Device<'a>,
    pub(crate) quantize: Option<Format>,
    /// The `--max-context`, if one is given.
    pub(crate) context: Option<usize>,
    pub(crate) kv: KvDtype,
    /// The `--prefill-chunk`, if one is given.
    pub(crate) step_tokens: Option<usize>,
}

/// The device that a model is meant for.
#[derive(Clone, Copy)]
pub(crate) enum Device<'a> {
    /// The model is about to run on it.
    InUse(&'a Devices),
    /// The same, but it is waited for only if a choice depends on it.
    Opening(&'a OpeningDevices<'a>),
    /// The command runs no model, so it opens the device only if it must choose one.
    Idle(&'a BackendOptions),
}

impl<'a> Workload<'a> {
    pub(crate) fn on(device: Device<'a>) -> Self {
        Self { device, quantize: None, context: None, kv: KvDtype::default(), step_tokens: None }
    }

    pub(crate) fn machine(&self) -> Result<Machine> {
        match self.device {
            Device::InUse(devices) => devices.machine(),
            Device::Opening(devices) => devices.wait()?.machine(),
            Device::Idle(options) => options.open()?.machine(),
        }
    }

    /// A plan with the context that was asked for, or else the one that a run would get, however short.
    pub(crate) fn plan(&self, machine: &Machine, model: &Model) -> Result<LoadPlan, LoadError> {
        let most = model.max_positions().min(MOST_TOKENS);
        let largest = ContextLength::Largest { least: most.min(2), most };
        self.plan_for(machine, model, self.context.map_or(largest, ContextLength::Exactly))
    }

    /// A plan with the context that was asked for, or else one that is of use.
    pub(crate) fn usable_plan(
        &self,
        machine: &Machine,
        model: &Model,
    ) -> Result<LoadPlan, LoadError> {
        if machine.can_use_host() {
            // The planner keeps one by itself, before the last weights, or says that it could not.
            return self.plan(machine, model);
        }
        let context = self.context.unwrap_or(model.max_positions().min(USABLE_CONTEXT));
        self.plan_for(machine, model, ContextLength::Exactly(context))
    }

    fn plan_for(
        &self,
        machine: &Machine,
        model: &Model,
        context: ContextLength,
    ) -> Result<LoadPlan, LoadError> {
        let Self { kv, step_tokens, .. } = *self;
        let engine = EngineConfig { kv, step_tokens, ..EngineConfig::new(context) };
        let options = LoadOptions::text(engine, self.quantize);
        LoadPlan::new(machine, &load::built_in_backends(), model, &options)
    }
}

//! `ninfer inspect`: what a file holds, the memory that it needs and where it would be placed, from its
//! headers alone.

use std::fmt;
use std::io::Write;

use anyhow::Result;
use clap::Args;
use indicatif::HumanBytes;
use ninfer_engine::ContextLength;
use ninfer_generation::LoadError;
use ninfer_models::{Inspection, Model};
use ninfer_placement::{Lack, Machine};
use ninfer_program::Backend;
use serde::Serialize;
use serde_json::Value;

use crate::backends::BackendOptions;
use crate::devices::Devices;
use crate::fit::{Device, Workload};
use crate::hub::{self, ModelView};
use crate::options::parse::within;
use crate::options::{CacheOptions, MOST_TOKENS, ModelOptions};
use crate::{load, logging, placement, terminal};

/// Back ends choose their own step; this one lies among them.
const TYPICAL_STEP_TOKENS: usize = 1024;
/// More host memory than any model needs.
const AMPLE_HOST_BYTES: u64 = 1 << 50;

#[derive(Args)]
pub(crate) struct InspectCommand {
    #[command(flatten)]
    model: ModelOptions,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// The context to give the memory and the plan for [default: the model's largest, and what a run would get]
    #[arg(long, alias = "context", value_name = "N", value_parser = within(2..=MOST_TOKENS))]
    max_context: Option<usize>,
    #[command(flatten)]
    cache: CacheOptions,
    #[command(flatten)]
    backend: BackendOptions,
}

#[derive(Serialize)]
struct InspectReport {
    #[serde(flatten)]
    file: Inspection,
    memory: Option<MemoryEstimate>,
    placement: Option<Value>,
    /// Why it cannot run on the device.
    refusal: Option<String>,
    /// Those two, for people.
    #[serde(skip)]
    plan_text: String,
}

/// What one sequence needs, with everything on one device.
#[derive(Serialize)]
struct MemoryEstimate {
    context: usize,
    kv_dtype: &'static str,
    weight_bytes: u64,
    kv_bytes_per_token: u64,
    kv_bytes: u64,
    /// The sliding-window layers' part of that, which does not grow with the context.
    window_bytes: u64,
    state_bytes: u64,
    buffer_bytes: u64,
    /// What the back end adds: padding, scratch space and the driver's share.
    overhead_bytes: Option<u64>,
    total_bytes: u64,
}

impl InspectCommand {
    pub(crate) fn run(self) -> Result<()> {
        let devices = match self.backend.imagine()?.map_or_else(|| self.backend.open(), Ok) {
            Err(error) if self.backend.names_device() => return Err(error),
            // A file can be described without any device.
            opened => opened.map_err(|error| logging::explain(&error)),
        };
        let machine = devices.as_ref().ok().map(Devices::machine).transpose()?;
        let work = Workload {
            device: devices.as_ref().map_or(Device::Idle(&self.backend), Device::InUse),
            quantize: self.model.quantize,
            context: self.max_context,
            kv: self.cache.kv_dtype,
            step_tokens: self.cache.prefill_chunk,
        };
        let look = |view: &ModelView| self.report(view, work, machine.as_ref());
        let mut report = match self.model.hub_name()? {
            None => look(&ModelView::local(self.model.model.clone()))?,
            Some(id) => hub::examine(&id, work, look)?,
        };
        if let Err(cause) = devices {
            report.plan_text = format!("\n\nno plan, though --gpu-memory SIZE gives one: {cause}");
            report.refusal = Some(cause);
        }
        let text = if self.json {
            serde_json::to_string_pretty(&report)?
        } else {
            let memory = report.memory.map(|memory| memory.to_string()).unwrap_or_default();
            format!("{}{memory}{}", report.file.to_string().trim_end(), report.plan_text)
        };
        Ok(writeln!(terminal::stdout(), "{text}")?)
    }

    fn report(
        &self,
        view: &ModelView,
        work: Workload<'_>,
        machine: Option<&Machine>,
    ) -> Result<InspectReport, LoadError> {
        let mut file = ninfer_models::inspect(&view.path)?;
        for fault in file.model.iter_mut().flat_map(|model| &mut model.faults) {
            *fault = view.reword(fault);
        }
        let model = file.has_model().then(|| Model::open(&view.path)).transpose()?;
        let memory = model.as_ref().map(|model| self.memory(model, machine.map(Machine::backend)));
        let mut report = InspectReport {
            file,
            memory: memory.transpose()?,
            placement: None,
            refusal: None,
            plan_text: String::new(),
        };
        if let Some((model, machine)) = model.zip(machine) {
            report.add_plan(&model, work, machine);
        }
        Ok(report)
    }

    fn memory(
        &self,
        model: &Model,
        backend: Option<&dyn Backend>,
    ) -> Result<MemoryEstimate, ninfer_models::Error> {
        let context = self.max_context.unwrap_or(model.max_positions().min(MOST_TOKENS));
        let program = model.program(self.model.quantize, Some(context))?;
        let backend = backend.filter(|backend| backend.support().check(&program, &[]).is_ok());
        let preferred = backend.map_or(TYPICAL_STEP_TOKENS, Backend::preferred_step_tokens);
        let step = self.cache.prefill_chunk.unwrap_or(preferred);
        let config = self.cache.engine_config(ContextLength::Exactly(context));
        let capacity = config.capacity_with(&program, context, step, 1, 0);
        let weight_bytes = program.weight_bytes();
        let state_bytes = program.slot_bytes();
        let cache_bytes = program.cache_bytes(&capacity);
        let buffer_bytes = program.buffer_bytes(&capacity);
        let packed_bytes = weight_bytes + cache_bytes + buffer_bytes;
        let footprint = backend.map(|backend| backend.footprint(&program, &capacity));
        Ok(MemoryEstimate {
            context,
            kv_dtype: capacity.kv.name(),
            weight_bytes,
            kv_bytes_per_token: program.kv_token_bytes(capacity.kv),
            kv_bytes: cache_bytes - state_bytes,
            window_bytes: program.window_bytes(&capacity),
            state_bytes,
            buffer_bytes,
            overhead_bytes: footprint.map(|bytes| bytes.saturating_sub(packed_bytes)),
            total_bytes: footprint.unwrap_or(packed_bytes),
        })
    }
}

impl InspectReport {
    fn add_plan(&mut self, model: &Model, work: Workload<'_>, machine: &Machine) {
        let mut plan = work.plan(machine, model);
        self.refusal = plan.as_ref().err().map(ToString::to_string);
        // The card may be meant for a machine with more host memory, so say what it would need there.
        if let Err(LoadError::TooLarge { shortfall, .. }) = &plan
            && matches!(shortfall.lack, Lack::Host { .. })
        {
            plan = work.plan(
                &Machine {
                    host_bytes: AMPLE_HOST_BYTES,
                    ..machine.with_only(machine.devices.clone())
                },
                model,
            );
        }
        if let Some(refusal) = &self.refusal {
            self.plan_text += &format!("\n\n{refusal}");
        }
        if let Ok(plan) = plan {
            let given = if self.refusal.is_some() { ", given more host memory" } else { "" };
            let [devices, host] = plan.placement.summary();
            let name = plan.placement.description();
            self.plan_text += &format!("\n\nplan on {name}{given}\n  {devices}\n  {host}");
            self.plan_text
                .extend(load::context_advice(&plan).map(|advice| format!("\n  {advice}")));
            self.placement = Some(placement::to_json(&plan.placement));
        }
    }
}

impl fmt::Display for MemoryEstimate {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "\n\nmemory for one sequence of {} tokens", self.context)?;
        let parts = [
            ("weights", self.weight_bytes),
            (&format!("KV cache ({})", self.kv_dtype), self.kv_bytes - self.window_bytes),
            ("sliding windows", self.window_bytes),
            ("recurrent state", self.state_bytes),
            ("activations", self.buffer_bytes),
            ("back end", self.overhead_bytes.unwrap_or(0)),
            ("total", self.total_bytes),
        ];
        for (part, bytes) in parts {
            if bytes > 0 {
                write!(formatter, "\n  {part:<17}{:>12}", HumanBytes(bytes).to_string())?;
            }
        }
        Ok(())
    }
}

//! Finds an API's devices.

use std::cmp::Reverse;
use std::env;
use std::sync::OnceLock;

use wgpu::{Adapter, DeviceType, Instance, InstanceDescriptor, InstanceFlags};

use crate::error::{Result, WgpuError};
use crate::{Api, native};

/// What is known of a device without opening it.
#[derive(Clone, Debug)]
pub struct DeviceInfo {
    /// As its driver gives it.
    pub name: String,
    /// The driver's name and version.
    pub driver: String,
    /// Where it computes.
    pub kind: DeviceKind,
    /// The bytes that it can use, if the API says.
    pub memory: Option<u64>,
}

/// The sorts of device, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DeviceKind {
    /// A card with memory of its own.
    Discrete,
    /// A GPU of either sort. OpenGL often cannot tell.
    Unknown,
    /// A GPU that shares the host's memory.
    Integrated,
    /// The processor, posing as a GPU.
    Software,
}

/// An API's devices, best first. There is at least one.
pub fn devices(api: Api) -> Result<Vec<DeviceInfo>> {
    let _turn = api.turn();
    Ok(adapters(api)?.iter().map(|(_, info)| info.clone()).collect())
}

/// One of [`devices`].
pub(crate) fn adapter(api: Api, number: usize) -> Result<(Adapter, DeviceInfo)> {
    let adapters = adapters(api)?;
    adapters.get(number).cloned().ok_or_else(|| {
        let names = adapters.iter().map(|(_, info)| info.name.clone()).collect();
        WgpuError::NoSuchDevice { api, number, names }
    })
}

/// A process looks once, and keeps what it found: ending one EGL display would end them all.
fn adapters(api: Api) -> Result<&'static [(Adapter, DeviceInfo)]> {
    type Found = Result<Vec<(Adapter, DeviceInfo)>>;
    static FOUND: [OnceLock<Found>; 3] = [const { OnceLock::new() }; 3];
    FOUND[api as usize].get_or_init(|| find(api)).as_deref().map_err(WgpuError::clone)
}

fn find(api: Api) -> Result<Vec<(Adapter, DeviceInfo)>> {
    if !Api::BUILT.contains(&api) {
        return Err(WgpuError::NotOnThisSystem(api));
    }
    let validates = api == Api::Vulkan
        && env::var_os("NINFER_VULKAN_VALIDATION").is_some_and(|value| value == "1");
    let instance = Instance::new(InstanceDescriptor {
        backends: api.backends(),
        flags: if validates { InstanceFlags::debugging() } else { InstanceFlags::empty() },
        ..InstanceDescriptor::new_without_display_handle()
    });
    let mut adapters = Vec::new();
    for adapter in pollster::block_on(instance.enumerate_adapters(api.backends())) {
        let adapter = native::with_newer_context(&instance, &adapter).unwrap_or(adapter);
        let info = describe(&adapter);
        adapters.push((adapter, info));
    }
    if adapters.is_empty() {
        return Err(WgpuError::NoDevice(api));
    }
    if validates && !native::watch_validation(&instance) {
        return Err(WgpuError::NoValidationLayer);
    }
    adapters.sort_by_key(|(_, info)| (info.kind, Reverse(info.memory)));
    Ok(adapters)
}

fn describe(adapter: &Adapter) -> DeviceInfo {
    let info = adapter.get_info();
    // wgpu knows only some of OpenGL's software renderers by name.
    let is_software =
        ["softpipe", "Basic Render", "GDI Generic"].iter().any(|it| info.name.contains(it));
    DeviceInfo {
        driver: format!("{} {}", info.driver, info.driver_info).trim().to_owned(),
        kind: match info.device_type {
            _ if is_software => DeviceKind::Software,
            DeviceType::Cpu => DeviceKind::Software,
            DeviceType::DiscreteGpu => DeviceKind::Discrete,
            DeviceType::IntegratedGpu => DeviceKind::Integrated,
            DeviceType::VirtualGpu | DeviceType::Other => DeviceKind::Unknown,
        },
        memory: native::memory(adapter).total,
        name: info.name,
    }
}

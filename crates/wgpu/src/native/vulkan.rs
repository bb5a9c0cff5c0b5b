//! Questions to Vulkan, and its validation layer. Each gives `None` for another API's device.

use std::ffi::c_void;
use std::ops::Deref;
use std::sync::OnceLock;

use ash::{ext, khr, vk};
use wgpu::hal::api::Vulkan;
use wgpu::hal::vulkan::CreateDeviceCallbackArgs;
use wgpu::{Adapter, DeviceType, Instance};

use super::DeviceMemory;

/// The first thing that the validation layer objected to.
static VALIDATION_FAULT: OnceLock<String> = OnceLock::new();

/// A physical device that can be asked the questions of Vulkan 1.1.
fn physical_device(adapter: &Adapter) -> Option<impl Deref<Target = wgpu::hal::vulkan::Adapter>> {
    // SAFETY: the device is only asked questions.
    let device = unsafe { adapter.as_hal::<Vulkan>() }?;
    let version = device.physical_device_capabilities().properties().api_version;
    let instance_version = device.shared_instance().instance_api_version();
    (version.min(instance_version) >= vk::API_VERSION_1_1).then_some(device)
}

/// `extra`, filled in. The device must know the structure.
unsafe fn properties<T: vk::ExtendsPhysicalDeviceProperties2>(
    device: &wgpu::hal::vulkan::Adapter,
    mut extra: T,
) -> T {
    let mut all = vk::PhysicalDeviceProperties2::default().push_next(&mut extra);
    let instance = device.shared_instance().raw_instance();
    // SAFETY: the handle is this instance's, and the caller vouches for the structure.
    unsafe { instance.get_physical_device_properties2(device.raw_physical_device(), &mut all) };
    extra
}

/// Of the heap that wgpu's buffers come from: that of the first kind of memory that is the device's.
pub(super) fn memory(adapter: &Adapter) -> Option<DeviceMemory> {
    let device = physical_device(adapter)?;
    let has_budget =
        device.physical_device_capabilities().supports_extension(ext::memory_budget::NAME);
    let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let mut all = vk::PhysicalDeviceMemoryProperties2::default();
    if has_budget {
        all = all.push_next(&mut budget);
    }
    let instance = device.shared_instance().raw_instance();
    // SAFETY: the handle is this instance's, and the device has the structure's extension.
    unsafe {
        instance.get_physical_device_memory_properties2(device.raw_physical_device(), &mut all)
    };
    let memory = all.memory_properties;
    let is_local = |kind: &&vk::MemoryType| {
        kind.property_flags.contains(vk::MemoryPropertyFlags::DEVICE_LOCAL)
    };
    let heap = memory.memory_types_as_slice().iter().find(is_local)?.heap_index as usize;
    Some(DeviceMemory {
        total: Some(memory.memory_heaps[heap].size),
        free: has_budget.then(|| budget.heap_budget[heap].saturating_sub(budget.heap_usage[heap])),
    })
}

pub(super) fn has_integer_dots(adapter: &Adapter) -> Option<bool> {
    let device = physical_device(adapter)?;
    if !device
        .physical_device_capabilities()
        .supports_extension(khr::shader_integer_dot_product::NAME)
    {
        return Some(false);
    }
    // SAFETY: the device has the structure's extension.
    let dots = unsafe {
        properties(&device, vk::PhysicalDeviceShaderIntegerDotProductProperties::default())
    };
    // A software device is there to test kernels, so it gets them however slow they are.
    let is_software = adapter.get_info().device_type == DeviceType::Cpu;
    Some(is_software || dots.integer_dot_product4x8_bit_packed_signed_accelerated == vk::TRUE)
}

pub(super) fn widest_sub_group(adapter: &Adapter) -> Option<usize> {
    let device = physical_device(adapter)?;
    // SAFETY: the structure is part of Vulkan 1.1.
    let sub_groups =
        unsafe { properties(&device, vk::PhysicalDeviceSubgroupProperties::default()) };
    // Without the extension, kernels cannot vary.
    let may_vary =
        device.physical_device_capabilities().supports_extension(ext::subgroup_size_control::NAME);
    Some(if may_vary { adapter.get_info().subgroup_max_size } else { sub_groups.subgroup_size }
        as usize)
}

/// Opens the device with a queue that only computes, if it has one. On the queue that also draws, each
/// barrier waits for the graphics pipeline too, and the desktop waits for each submission.
pub(crate) fn open_compute_queue(
    adapter: &Adapter,
    wanted: &wgpu::DeviceDescriptor<'_>,
) -> Option<Result<(wgpu::Device, wgpu::Queue), String>> {
    let device = physical_device(adapter)?;
    let instance = device.shared_instance().raw_instance();
    // SAFETY: the handle is this instance's.
    let families = unsafe {
        instance.get_physical_device_queue_family_properties(device.raw_physical_device())
    };
    let kinds = vk::QueueFlags::COMPUTE | vk::QueueFlags::GRAPHICS;
    let family =
        families.iter().position(|it| it.queue_flags & kinds == vk::QueueFlags::COMPUTE)?;
    let choose_family = Box::new(|creation: CreateDeviceCallbackArgs<'_, '_, '_>| {
        creation.queue_create_infos[0].queue_family_index = family as u32;
    });
    let wgpu::DeviceDescriptor { required_features, required_limits, memory_hints, .. } = wanted;
    // SAFETY: the features and limits are the adapter's, and nothing is ever drawn.
    let opened = unsafe {
        device.open_with_callback(
            *required_features,
            required_limits,
            memory_hints,
            Some(choose_family),
        )
    };
    Some(opened.map_err(|error| error.to_string()).and_then(|opened| {
        // SAFETY: it was opened from this adapter, with these features.
        unsafe { adapter.create_device_from_hal(opened, wanted) }.map_err(|error| error.to_string())
    }))
}

/// wgpu has turned the layer on if it is installed, but only logs what it says.
pub(super) fn watch_validation(instance: &Instance) -> Option<()> {
    // SAFETY: only a messenger is added, and the instance is never destroyed.
    let shared = unsafe { instance.as_hal::<Vulkan>() }?.shared_instance();
    // SAFETY: the call has no conditions.
    let layers = unsafe { shared.entry().enumerate_instance_layer_properties() }.ok()?;
    layers.iter().find(|it| it.layer_name_as_c_str() == Ok(c"VK_LAYER_KHRONOS_validation"))?;
    shared.extensions().iter().find(|&&name| name == ext::debug_utils::NAME)?;

    type Severity = vk::DebugUtilsMessageSeverityFlagsEXT;
    let wanted = vk::DebugUtilsMessengerCreateInfoEXT::default()
        .message_severity(Severity::ERROR | Severity::WARNING)
        .message_type(vk::DebugUtilsMessageTypeFlagsEXT::VALIDATION)
        .pfn_user_callback(Some(keep_message));
    let debug_utils = ext::debug_utils::Instance::new(shared.entry(), shared.raw_instance());
    // SAFETY: the instance has the extension, and the callback may be called from any thread.
    unsafe { debug_utils.create_debug_utils_messenger(&wanted, None) }.ok().map(drop)
}

unsafe extern "system" fn keep_message(
    _: vk::DebugUtilsMessageSeverityFlagsEXT,
    _: vk::DebugUtilsMessageTypeFlagsEXT,
    data: *const vk::DebugUtilsMessengerCallbackDataEXT<'_>,
    _: *mut c_void,
) -> vk::Bool32 {
    // SAFETY: the loader passes a structure, whose strings last until this returns.
    let message = unsafe { (*data).message_as_c_str() }.unwrap_or_default();
    VALIDATION_FAULT.get_or_init(|| message.to_string_lossy().into_owned());
    vk::FALSE
}

/// The first thing that the validation layer objected to, on any device.
pub(crate) fn validation_fault() -> Option<String> {
    VALIDATION_FAULT.get().cloned()
}

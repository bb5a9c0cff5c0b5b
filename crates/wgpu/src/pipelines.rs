//! Compiles kernels, each once, and keeps the driver's work on disk.

use std::borrow::Cow;
use std::collections::HashMap;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use naga::{AddressSpace, StorageAccess};
use ninfer_gpu::CachedBinary;
use wgpu::{BindGroup, BindGroupLayout, ComputePipeline, ErrorFilter, Features, PipelineCache};

use crate::error::{Result, WgpuError};
use crate::sources::{FILES, Source};
use crate::{Api, spirv};

/// A compiled kernel.
#[derive(Clone)]
pub(crate) struct Pipeline {
    pub(crate) handle: ComputePipeline,
    pub(crate) layout: BindGroupLayout,
    /// Whether it may write each of its buffers.
    pub(crate) writes: Vec<bool>,
}

pub(crate) struct Pipelines {
    api: Api,
    device: wgpu::Device,
    /// By source. Each is locked while it is compiled, so that several can be at a time.
    compiled: Mutex<HashMap<String, Arc<Mutex<Option<Pipeline>>>>>,
    /// Only Vulkan has one. Metal's and OpenGL's drivers keep their own.
    cache: Option<(PipelineCache, CachedBinary)>,
    /// The second bind group of every OpenGL kernel: a buffer that all may write and none does. wgpu
    /// gives OpenGL a barrier only after a write, so a launch could otherwise overwrite what the one
    /// before it is still reading.
    pub(crate) fence: Option<(BindGroupLayout, BindGroup)>,
    /// The size of the cache on disk.
    saved_bytes: AtomicUsize,
}

impl Pipelines {
    pub(crate) fn new(api: Api, device: &wgpu::Device, folder: Option<&Path>) -> Self {
        let mut saved_bytes = 0;
        let cache =
            folder.filter(|_| device.features().contains(Features::PIPELINE_CACHE)).map(|folder| {
                let info = device.adapter_info();
                let identity = format!("{} {} {}", info.vendor, info.device, info.driver_info);
                // With the sources in its name, the cache never fills with another release's kernels.
                let texts = FILES.iter().map(|(_, text)| *text);
                let ingredients = Vec::from_iter(texts.chain([identity.as_str()]));
                let entry = CachedBinary::new(folder, "pipelines", &ingredients);
                let data = entry.read();
                saved_bytes = data.as_ref().map_or(0, Vec::len);
                let wanted = wgpu::PipelineCacheDescriptor {
                    label: None,
                    data: data.as_deref(),
                    fallback: true,
                };
                // SAFETY: the data came from `get_data`, and has just been checked against its hash.
                (unsafe { device.create_pipeline_cache(&wanted) }, entry)
            });
        let fence = (api == Api::OpenGl).then(|| fence(device));
        let device = device.clone();
        Self {
            api,
            device,
            compiled: Mutex::default(),
            cache,
            fence,
            saved_bytes: saved_bytes.into(),
        }
    }

    pub(crate) fn get(&self, source: &Source) -> Result<Pipeline> {
        let cell =
            self.compiled.lock().expect("no panic").entry(source.text.clone()).or_default().clone();
        let mut cell = cell.lock().expect("no panic");
        if cell.is_none() {
            let refused = |log| WgpuError::Compile { api: self.api, kernel: source.name, log };
            *cell = Some(self.compile(source).map_err(refused)?);
        }
        Ok(cell.clone().expect("it has been compiled"))
    }

    /// Writes the cache, if it has grown.
    pub(crate) fn save(&self) {
        if let Some((cache, entry)) = &self.cache
            && let Some(data) = cache.get_data()
            && self.saved_bytes.swap(data.len(), Relaxed) != data.len()
            && let Err(error) = entry.write(&data)
        {
            tracing::debug!("the compiled kernels could not be cached: {error}");
        }
    }

    fn compile(&self, Source { name, text }: &Source) -> Result<Pipeline, String> {
        let module =
            naga::front::wgsl::parse_str(text).map_err(|error| error.emit_to_string(text))?;
        let (writes, immediate_size) = interface(&module);
        let words = (self.api == Api::Vulkan).then(|| spirv::translate(&module)).transpose()?;
        let _turn = self.api.turn();
        let device = &self.device;
        let scopes =
            [ErrorFilter::Validation, ErrorFilter::Internal].map(|it| device.push_error_scope(it));

        let label = Some(*name);
        let layout = bind_group_layout(device, &writes);
        let fence = self.fence.iter().map(|(layout, _)| layout);
        let layouts = Vec::from_iter([&layout].into_iter().chain(fence).map(Some));
        let pipeline_layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            label,
            bind_group_layouts: &layouts,
            immediate_size,
        });
        // SAFETY: the layout was read from this module. The kernels' loops end and their divisors are
        // sizes, and `Queue::launch` puts it to its caller that they stay inside their buffers.
        let module = unsafe {
            match words {
                Some(words) => {
                    // Only Metal is told the group's size.
                    let entry = wgpu::PassthroughShaderEntryPoint {
                        name: "main".into(),
                        workgroup_size: (0, 0, 0),
                    };
                    device.create_shader_module_passthrough(
                        wgpu::ShaderModuleDescriptorPassthrough {
                            label,
                            entry_points: vec![entry].into(),
                            spirv: Some(words.into()),
                            ..Default::default()
                        },
                    )
                }
                None => {
                    let source = wgpu::ShaderSource::Naga(Cow::Owned(module));
                    let wanted = wgpu::ShaderModuleDescriptor { label, source };
                    device.create_shader_module_trusted(
                        wanted,
                        wgpu::ShaderRuntimeChecks::unchecked(),
                    )
                }
            }
        };
        let handle = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&pipeline_layout),
            module: &module,
            entry_point: None,
            compilation_options: wgpu::PipelineCompilationOptions {
                constants: &[],
                zero_initialize_workgroup_memory: false,
            },
            cache: self.cache.as_ref().map(|(cache, _)| cache),
        });
        let errors = scopes.into_iter().rev().filter_map(|scope| pollster::block_on(scope.pop()));
        match errors.last() {
            Some(error) => Err(error.to_string()),
            None => Ok(Pipeline { handle, layout, writes }),
        }
    }
}

/// For buffers that are each written or only read.
fn bind_group_layout(device: &wgpu::Device, writes: &[bool]) -> BindGroupLayout {
    let entries = Vec::from_iter((0..).zip(writes).map(|(binding, &writes)| {
        let ty = wgpu::BindingType::Buffer {
            ty: wgpu::BufferBindingType::Storage { read_only: !writes },
            has_dynamic_offset: false,
            min_binding_size: None,
        };
        wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty,
            count: None,
        }
    }));
    device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
        label: None,
        entries: &entries,
    })
}

fn fence(device: &wgpu::Device) -> (BindGroupLayout, BindGroup) {
    let usage = wgpu::BufferUsages::STORAGE;
    let buffer = device.create_buffer(&wgpu::BufferDescriptor {
        label: None,
        size: 4,
        usage,
        mapped_at_creation: false,
    });
    let layout = bind_group_layout(device, &[true]);
    let entries = &[wgpu::BindGroupEntry { binding: 0, resource: buffer.as_entire_binding() }];
    let group = device.create_bind_group(&wgpu::BindGroupDescriptor {
        label: None,
        layout: &layout,
        entries,
    });
    (layout, group)
}

/// Whether a kernel may write each of its buffers, and the bytes of its `Arguments`.
pub(crate) fn interface(module: &naga::Module) -> (Vec<bool>, u32) {
    let mut buffers = Vec::new();
    let mut argument_bytes = 0;
    for (_, variable) in module.global_variables.iter() {
        match (variable.space, variable.binding) {
            (AddressSpace::Storage { access }, Some(place)) => {
                buffers.push((place.binding, access.contains(StorageAccess::STORE)));
            }
            (AddressSpace::Immediate, _) => {
                argument_bytes = module.types[variable.ty].inner.size(module.to_ctx());
            }
            _ => {}
        }
    }
    buffers.sort_unstable();
    (buffers.into_iter().map(|(_, writes)| writes).collect(), argument_bytes)
}

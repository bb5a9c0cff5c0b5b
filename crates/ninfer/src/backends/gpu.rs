//! The GPUs that every package can use, as one kind of thing whichever API reaches them.

use std::sync::Arc;

use anyhow::Result;
use ninfer_opencl::OpenCl;
use ninfer_program::{Backend, Support};
use ninfer_wgpu::{Api, DeviceKind, Wgpu};
use serde::{Deserialize, Serialize};

/// Parts of the names of software devices. An API that is layered on another may call them GPUs.
const SOFTWARE_NAMES: [&str; 4] = ["llvmpipe", "softpipe", "swiftshader", "basic render driver"];

/// A way to a GPU, other than CUDA.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum GpuApi {
    Wgpu(Api),
    OpenCl,
}

/// One of an API's devices.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Gpu {
    /// What `--device` calls it.
    pub(crate) number: usize,
    pub(crate) name: String,
    /// With its version.
    pub(crate) driver: String,
    pub(crate) kind: GpuKind,
    pub(crate) memory: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum GpuKind {
    Discrete,
    Integrated,
    /// The processor, behind a GPU's API.
    Software,
    /// Discrete or integrated.
    Unknown,
}

impl GpuApi {
    /// Those of this system, best first. OpenCL comes before OpenGL, which is not made for computing.
    pub(crate) fn built() -> Vec<Self> {
        let mut apis: Vec<_> = Api::BUILT.iter().copied().map(Self::Wgpu).collect();
        apis.push(Self::OpenCl);
        apis.sort_by_key(|&api| api == Self::Wgpu(Api::OpenGl));
        apis
    }

    /// As `--backend` spells it.
    pub(crate) fn name(self) -> &'static str {
        self.support().backend
    }

    pub(crate) fn support(self) -> Support {
        match self {
            Self::Wgpu(api) => api.support(),
            Self::OpenCl => OpenCl::SUPPORT,
        }
    }

    /// It loads the drivers. Without a device, the error says what to install.
    pub(crate) fn devices(self) -> Result<Vec<Gpu>> {
        Ok(match self {
            Self::Wgpu(api) => (0..).zip(ninfer_wgpu::devices(api)?).map(Gpu::of_wgpu).collect(),
            Self::OpenCl => (0..).zip(ninfer_opencl::devices()?).map(Gpu::of_opencl).collect(),
        })
    }

    /// Opens a device, or else the API's best. `cap` is the `--gpu-memory`.
    pub(crate) fn open(self, number: Option<usize>, cap: Option<u64>) -> Result<Arc<dyn Backend>> {
        Ok(match self {
            Self::Wgpu(api) => {
                let gpu = Wgpu::open(api, number.unwrap_or(0))?;
                Arc::new(match cap {
                    Some(bytes) => gpu.with_memory_cap(bytes),
                    None => gpu,
                })
            }
            Self::OpenCl => Arc::new(OpenCl::open(number)?),
        })
    }
}

impl Gpu {
    fn of_wgpu((number, info): (usize, ninfer_wgpu::DeviceInfo)) -> Self {
        let kind = match info.kind {
            DeviceKind::Discrete => GpuKind::Discrete,
            DeviceKind::Integrated => GpuKind::Integrated,
            DeviceKind::Software => GpuKind::Software,
            DeviceKind::Unknown => GpuKind::Unknown,
        };
        Self { number, name: info.name, driver: info.driver, kind, memory: info.memory }
    }

    fn of_opencl((number, info): (usize, ninfer_opencl::DeviceInfo)) -> Self {
        Self {
            number,
            driver: format!("{} {}", info.platform, info.driver),
            name: info.name,
            kind: if info.is_gpu { GpuKind::Unknown } else { GpuKind::Software },
            memory: Some(info.memory),
        }
    }

    pub(crate) fn is_software(&self) -> bool {
        let name = self.name.to_lowercase();
        self.kind == GpuKind::Software || SOFTWARE_NAMES.iter().any(|part| name.contains(part))
    }

    /// Whether both are one product. Each API's driver adds words of its own to the name.
    pub(crate) fn is_same_product(&self, other: &Self) -> bool {
        product(&self.name) == product(&other.name)
    }
}

/// The words of `name`, without `Mesa`, what is in brackets, and what follows a slash.
fn product(name: &str) -> Vec<String> {
    let mut depth = 0u32;
    let outside = name.chars().map(|letter| {
        match letter {
            '(' | '[' => depth += 1,
            ')' | ']' => depth = depth.saturating_sub(1),
            _ if depth == 0 => return letter.to_ascii_lowercase(),
            _ => {}
        }
        ' '
    });
    let outside: String = outside.take_while(|&letter| letter != '/').collect();
    outside.split_whitespace().filter(|&word| word != "mesa").map(String::from).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_apis_name_for_a_gpu_gives_one_product() {
        let same = [
            ["AMD Radeon 780M (RADV PHOENIX)", "AMD Radeon 780M (radeonsi, DRM 3.57, 6.8/x (y))"],
            ["Intel(R) UHD Graphics 620", "Mesa Intel(R) UHD Graphics 620 (KBL GT2)"],
            ["NVIDIA GeForce GTX 1080", "NVIDIA GeForce GTX 1080/PCIe/SSE2"],
        ];
        assert!(same.iter().all(|[one, other]| product(one) == product(other)));
        assert_ne!(product("NVIDIA GeForce GTX 1080"), product("NVIDIA GeForce GTX 1080 Ti"));
    }
}

//! The graphics APIs.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, MutexGuard, PoisonError};

use ninfer_program::{Support, limits};

use crate::native;

/// A way to reach GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Api {
    /// On Linux, Android and Windows.
    Vulkan,
    /// On Apple's systems.
    Metal,
    /// OpenGL 4.3 or OpenGL ES 3.1, where Vulkan can be.
    OpenGl,
}

impl Api {
    /// Those that this operating system has, best first.
    pub const BUILT: &[Self] =
        if cfg!(target_vendor = "apple") { &[Self::Metal] } else { &[Self::Vulkan, Self::OpenGl] };

    /// As `--backend` spells it.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Vulkan => "vulkan",
            Self::Metal => "metal",
            Self::OpenGl => "opengl",
        }
    }

    /// What its back end can run.
    pub const fn support(self) -> Support {
        Support {
            backend: self.name(),
            lacks: limits::exceeded_by,
            has_kernels: ninfer_gpu::can_pack,
        }
    }

    pub(crate) const fn backends(self) -> wgpu::Backends {
        match self {
            Self::Vulkan => wgpu::Backends::VULKAN,
            Self::Metal => wgpu::Backends::METAL,
            Self::OpenGl => wgpu::Backends::GL,
        }
    }

    /// To be held around every use of wgpu that may reach the driver. An OpenGL context serves one
    /// thread at a time, and wgpu panics if it has to wait a few seconds for it.
    pub(crate) fn turn(self) -> Option<Turn> {
        static CONTEXT: Mutex<()> = Mutex::new(());
        (self == Self::OpenGl).then(|| {
            let turn = Turn { _lock: CONTEXT.lock().unwrap_or_else(PoisonError::into_inner) };
            native::set_context_current(true);
            turn
        })
    }
}

/// A thread's hold on the OpenGL context.
pub(crate) struct Turn {
    _lock: MutexGuard<'static, ()>,
}

impl Drop for Turn {
    fn drop(&mut self) {
        native::set_context_current(false);
    }
}

impl fmt::Display for Api {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Vulkan => "Vulkan",
            Self::Metal => "Metal",
            Self::OpenGl => "OpenGL",
        })
    }
}

/// wgpu's objects, which are dropped during a [`turn`](Api::turn).
pub(crate) struct DroppedInTurn<T>(Api, Option<T>);

impl<T> DroppedInTurn<T> {
    pub(crate) fn new(api: Api, objects: T) -> Self {
        Self(api, Some(objects))
    }
}

impl<T> Deref for DroppedInTurn<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.1.as_ref().expect("only `drop` takes it")
    }
}

impl<T> DerefMut for DroppedInTurn<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.1.as_mut().expect("only `drop` takes it")
    }
}

impl<T> Drop for DroppedInTurn<T> {
    fn drop(&mut self) {
        let _turn = self.0.turn();
        self.1 = None;
    }
}

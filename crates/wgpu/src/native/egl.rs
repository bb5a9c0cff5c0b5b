//! An OpenGL 4.3 context, for drivers that give exactly the 3.3 that wgpu asks EGL for. NVIDIA's does,
//! and 3.3 has no compute shaders.

use std::ptr;
use std::sync::OnceLock;

use glow::HasContext;
use khronos_egl as egl;
use wgpu::hal::api::Gles;
use wgpu::{Adapter, Instance};

static OWN_CONTEXT: OnceLock<OwnContext> = OnceLock::new();

/// It lasts as long as the process.
struct OwnContext {
    library: &'static egl::DynamicInstance<egl::EGL1_4>,
    display: egl::Display,
    context: egl::Context,
}

// SAFETY: EGL's handles may be used from any thread, and `Api::turn` gives them to one at a time.
unsafe impl Send for OwnContext {}
// SAFETY: as above.
unsafe impl Sync for OwnContext {}

/// The same device on a context of ours, if wgpu's is too old and the driver has a newer one. That is
/// left current.
pub(crate) fn with_newer_context(instance: &Instance, adapter: &Adapter) -> Option<Adapter> {
    // SAFETY: the adapter is only asked questions.
    let old = unsafe { adapter.as_hal::<Gles>() }?;
    let version = old.adapter_context().lock().version().clone();
    if version.is_embedded || (version.major, version.minor) >= (4, 3) {
        return None;
    }
    // It keeps the library loaded.
    let old = Box::leak(Box::new(old)).adapter_context();
    let (library, display) = (old.egl_instance()?, *old.raw_display()?);
    library.bind_api(egl::OPENGL_API).ok()?;
    // SAFETY: null is EGL_NO_CONFIG_KHR, which a driver without that extension refuses.
    let no_config = unsafe { egl::Config::from_ptr(ptr::null_mut()) };
    let wanted = [egl::CONTEXT_MAJOR_VERSION, 4, egl::CONTEXT_MINOR_VERSION, 3, egl::NONE];
    let context = library.create_context(display, no_config, None, &wanted).ok()?;
    library.make_current(display, None, None, Some(context)).ok()?;

    let function = |name: &str| library.get_proc_address(name).map_or(ptr::null(), |it| it as _);
    // SAFETY: the context is current now, and in every `Api::turn` from now on.
    let exposed = unsafe { wgpu::hal::gles::Adapter::new_external(function, Default::default()) }?;
    OWN_CONTEXT.set(OwnContext { library, display, context }).ok()?;
    // SAFETY: it is an adapter of the instance's API, on the instance's display.
    Some(unsafe { instance.create_adapter_from_hal(exposed) })
}

/// Gives this thread our context, if there is one, or takes it away.
pub(crate) fn set_context_current(is_current: bool) {
    if let Some(&OwnContext { library, display, context }) = OWN_CONTEXT.get()
        && let Err(error) = library.make_current(display, None, None, is_current.then_some(context))
    {
        // Calls without a context do nothing, so the step's results could not be trusted.
        panic!("the OpenGL context was lost: {error}");
    }
}

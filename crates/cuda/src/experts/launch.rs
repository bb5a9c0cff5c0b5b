//! A step's launches: three for a few tokens, and for more a sort and grouped products.

use ninfer_program::Rows;

use super::parameters::{Banks, Parameters};
use super::tiling::{self, FUSED_ROUTER_TOKENS, Grouped, is_few};
use crate::CudaError;
use crate::driver::Kernel;
use crate::launch::{Card, Launch};
use crate::loader::Loader;
use crate::step::{DeviceOp, Step};

/// Of a block of router.cu, and of `sort`.
const BLOCK_TOKENS: u32 = 8;

pub(super) struct Kernels {
    route: Kernel,
    inner: Kernel,
    down: Kernel,
    normalise: Kernel,
    sort: Kernel,
    grouped: Kernel,
    combine: Kernel,
}

impl Kernels {
    pub(super) fn find(loader: &Loader) -> Result<Self, CudaError> {
        Ok(Self {
            route: loader.kernel("experts-router", "experts_route")?,
            inner: loader.kernel("experts-few", "experts_inner")?,
            down: loader.kernel("experts-few", "experts_down")?,
            normalise: loader.kernel("experts-router", "experts_normalise")?,
            sort: loader.kernel("experts-sort", "experts_sort")?,
            grouped: loader.kernel("experts-grouped", "experts_grouped")?,
            combine: loader.kernel("experts-sort", "experts_combine")?,
        })
    }
}

pub(super) struct DeviceExperts {
    pub(super) kernels: Kernels,
    pub(super) card: Card,
    pub(super) parameters: Parameters,
    pub(super) router: Banks,
    /// Gate and up together, or one after the other where their formats differ.
    pub(super) inner: Vec<Banks>,
    pub(super) down: Banks,
}

impl DeviceExperts {
    fn route(&self, step: &Step, parameters: Parameters) -> Result<(), CudaError> {
        let blocks = parameters.tokens.div_ceil(BLOCK_TOKENS);
        let strips = self.router[0].strips + self.router[1].strips;
        let width = strips + parameters.tokens.min(BLOCK_TOKENS);
        if parameters.tokens <= FUSED_ROUTER_TOKENS {
            let launch = Launch::new([width, blocks, 1], 512);
            step.launch(
                self.kernels.route,
                launch,
                &Parameters { banks: self.router, ..parameters },
            )
        } else {
            step.launch(
                self.kernels.normalise,
                Launch::new([parameters.tokens, 1, 1], 128),
                &parameters,
            )?;
            self.multiply(step, self.router, parameters)
        }
    }

    fn few(&self, step: &Step, parameters: Parameters) -> Result<(), CudaError> {
        let Parameters { tokens, chosen, .. } = parameters;
        let used = chosen + u32::from(self.down[1].strips > 0);
        for &banks in &self.inner {
            let (launch, buffer_bytes) = tiling::inner(&self.card, &banks, used, tokens);
            let parameters = Parameters { banks, buffer_bytes, ..parameters };
            step.launch(self.kernels.inner, launch, &parameters)?;
        }
        let (launch, buffer_bytes) = tiling::down(&self.card, &self.down, used, tokens);
        let parameters = Parameters { banks: self.down, buffer_bytes, ..parameters };
        step.launch(self.kernels.down, launch, &parameters)
    }

    fn many(&self, step: &Step, parameters: Parameters) -> Result<(), CudaError> {
        let launch = Launch::new([parameters.tokens.div_ceil(BLOCK_TOKENS), 1, 1], 256);
        step.launch(self.kernels.sort, launch, &parameters)?;
        for &banks in self.inner.iter().chain([&self.down]) {
            self.multiply(step, banks, parameters)?;
        }
        let launch = Launch::new([parameters.tokens, 1, 1], 256);
        step.launch(self.kernels.combine, launch, &Parameters { banks: self.down, ..parameters })
    }

    fn multiply(&self, step: &Step, banks: Banks, parameters: Parameters) -> Result<(), CudaError> {
        let (card, shape) = (&self.card, Grouped::new(&self.card, parameters.tokens));
        let (buffer_bytes, stages) = (shape.stage_bytes(&banks), shape.stages(card, &banks));
        step.launch(
            self.kernels.grouped,
            Launch::new([card.multiprocessors, 1, 1], shape.threads())
                .shared(shape.shared_bytes(card, &banks)),
            &Parameters { banks, buffer_bytes, stages, ..parameters },
        )
    }
}

impl DeviceOp for DeviceExperts {
    fn launch(&self, step: &Step) -> Result<(), CudaError> {
        let tokens = step.rows(Rows::Tokens);
        let group_tokens = Grouped::new(&self.card, tokens).group_tokens;
        let parameters = Parameters { tokens, group_tokens, ..self.parameters };
        self.route(step, parameters)?;
        if is_few(tokens, parameters.chosen, parameters.experts) {
            self.few(step, parameters)
        } else {
            self.many(step, parameters)
        }
    }
}

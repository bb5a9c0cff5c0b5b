//! Collects a program's offloaded ops while it is lowered, and then readies them to run.

use std::sync::{Arc, Mutex};

use ninfer_program::{Embed, Experts, HostKernels, Linear, Pass, Program};

use super::embed::OffloadedEmbed;
use super::experts::ExpertsLoader;
use super::fetch::ShuffleTables;
use super::linear::{OffloadedLinear, OffloadedLinears};
use super::rows::{RowLink, RowSizes};
use super::{Offloaded, OffloadedOp, OffloadedOps, Processor};
use crate::CudaError;
use crate::loader::Loader;
use crate::matmul::DeviceWeights;
use crate::step::LoadedOp;

/// The processor's working memory and the host's side of the exchanges, for models of any usual size.
const WORKING_BYTES: usize = 256 << 20;

pub(crate) struct OffloadLoader<'a> {
    program: &'a Program,
    kernels: &'a dyn HostKernels,
    shuffles: ShuffleTables,
    embeds: Vec<OffloadedEmbed>,
    linears: Vec<OffloadedLinear>,
    experts: Option<ExpertsLoader>,
}

impl<'a> OffloadLoader<'a> {
    /// `None` if nothing is offloaded, or the back end has no processor's kernels to do it with.
    pub(crate) fn new<'l: 'a>(
        program: &'a Program,
        loader: &mut Loader<'l>,
    ) -> Result<Option<Self>, CudaError> {
        let Some(kernels) = loader.host.filter(|_| !program.offload().ops.is_empty()) else {
            return Ok(None);
        };
        Ok(Some(Self {
            program,
            kernels,
            shuffles: ShuffleTables::default(),
            embeds: Vec::new(),
            linears: Vec::new(),
            experts: ExpertsLoader::new(program, kernels, loader)?,
        }))
    }

    /// Whether the op at this position of the program is offloaded.
    pub(crate) fn takes(&self, index: usize) -> bool {
        self.program.offload().ops.contains(&index)
    }

    pub(crate) fn embed(&mut self, loader: &mut Loader, pass: Pass, op: &Embed) -> LoadedOp {
        let embed = OffloadedEmbed::load(loader, self.kernels, pass, op, &self.embeds)?;
        self.embeds.push(embed);
        Ok(Box::new(OffloadedOp::Embed(self.embeds.len() - 1)))
    }

    pub(crate) fn linear(
        &mut self,
        loader: &mut Loader,
        weights: &mut DeviceWeights,
        op: &Linear,
    ) -> LoadedOp {
        let linear = OffloadedLinear::load(loader, weights, self.kernels, &mut self.shuffles, op)?;
        self.linears.push(linear);
        Ok(Box::new(OffloadedOp::Linear(self.linears.len() - 1)))
    }

    pub(crate) fn experts(
        &mut self,
        loader: &mut Loader,
        weights: &mut DeviceWeights,
        op: &Experts,
    ) -> LoadedOp {
        let experts = self.experts.as_mut().expect("the program offloads this op");
        let layer = experts.add(loader, weights, self.kernels, &mut self.shuffles, op)?;
        Ok(Box::new(OffloadedOp::Experts(layer)))
    }

    /// An upper bound on the host memory that the ops so far take.
    fn host_bytes(&self) -> usize {
        let embeds = self.embeds.iter().map(OffloadedEmbed::host_bytes);
        let linears = self.linears.iter().map(OffloadedLinear::host_bytes);
        let experts = self.experts.iter().map(ExpertsLoader::host_bytes);
        WORKING_BYTES + embeds.chain(linears).chain(experts).sum::<usize>()
    }

    /// Pins what it can and measures the rates, unless they were given. A dry load gives `None`.
    pub(crate) fn finish(self, loader: &mut Loader) -> Result<Option<Offloaded>, CudaError> {
        loader.count_host_bytes(self.host_bytes());
        let given = loader.card.offload_rates;
        let Self { kernels, embeds, linears, experts, .. } = self;
        let staging_bytes = linears.iter().map(OffloadedLinear::host_bytes).max();
        let staging = loader.alloc(staging_bytes.unwrap_or(0));
        let Some(stream) = loader.stream() else { return Ok(None) };

        let of_linears = linears.iter().map(OffloadedLinear::row_sizes);
        let sizes = of_linears.chain(experts.iter().map(ExpertsLoader::row_sizes));
        let rows = RowLink::new(loader, stream, sizes.fold(RowSizes::default(), RowSizes::max))?;
        let mut processor = Processor { workers: kernels.start()?, rows };
        // Experts are pinned first, since a decoding step uploads them and can do without the others.
        let experts =
            experts.map(|experts| experts.finish(stream, &mut processor, given)).transpose()?;
        let linears = staging_bytes
            .map(|bytes| {
                OffloadedLinears::new(linears, stream, staging, bytes, &mut processor, given)
            })
            .transpose()?;
        let ops = OffloadedOps { processor, embeds, linears, experts };
        Ok(Some(Offloaded(Arc::new(Mutex::new(ops)))))
    }
}

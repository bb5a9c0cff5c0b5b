//! A layer whose kernels are launched one by one, as in prefill. Its misses go through the staging
//! buffer, so it needs no pinned memory.

use bytemuck::Zeroable;
use ninfer_program::Rows;

use super::cache::{MissRule, Upload};
use super::layer::Exchange;
use super::signals::Routed;
use super::{OffloadedExperts, PROCESSOR_TOKENS, order};
use crate::CudaError;
use crate::driver::CudaStream;
use crate::offload::Processor;
use crate::offload::fetch::{Fetch, FetchOrder, Orders};
use crate::offload::records::Records;
use crate::offload::staging::Staging;
use crate::step::CardStep;

impl OffloadedExperts {
    pub(in crate::offload) fn begin_step(
        &mut self,
        tokens: usize,
        processor: &mut Processor,
    ) -> Result<(), CudaError> {
        self.cache.begin_step(tokens);
        self.stage_ahead(0, tokens, processor)
    }

    pub(super) fn fill_cache(
        &mut self,
        stream: &CudaStream,
        processor: &mut Processor,
    ) -> Result<(), CudaError> {
        for index in 0..self.layers.len() {
            let uploads = self.cache.fill(index);
            self.upload(index, &uploads, stream, processor, |fetch, it| {
                fetch.launch_on(stream, it)
            })?;
        }
        stream.wait()
    }

    pub(super) fn run(
        &mut self,
        index: usize,
        step: &CardStep,
        processor: &mut Processor,
    ) -> Result<(), CudaError> {
        let layer = &self.layers[index];
        let tokens = step.rows(Rows::Tokens) as usize;
        let parameters = layer.on_card.parameters_of(step);
        let exchange = &Exchange {
            layer: parameters,
            // The sort, which comes later, has room for as many choices.
            choices: parameters.choices,
            results: self.memory.results,
            ..Exchange::default()
        };
        layer.route(step, exchange)?;
        let sizes = layer.row_sizes(tokens);
        let rule = if tokens > PROCESSOR_TOKENS {
            MissRule::UploadAll
        } else {
            processor.workers.stay_awake();
            processor.rows.receive(step, sizes, parameters.normalised, None)?;
            let is_pinned = layer.records.is_pinned();
            MissRule::Share { costs: &self.costs, is_pinned, most_uploads: usize::MAX }
        };
        let mut choices = vec![Routed::zeroed(); tokens * layer.top_k()];
        step.stream.download(bytemuck::cast_slice_mut(&mut choices), exchange.choices)?;
        let plan = self.cache.plan(index, choices.iter().map(|choice| choice.expert), rule);

        // An event stands between a fetch and the kernels on either side of it.
        let alone = &step.without_overlap();
        self.upload(index, &plan.uploads, step.stream, processor, |fetch, it| {
            fetch.launch(alone, it)
        })?;
        let layer = &self.layers[index];
        layer.on_card.apply(step)?;
        let chosen = layer.left_to_processor(&choices, |it| self.cache.is_resident(index, it));
        if !chosen.is_empty() {
            layer.compute(processor, &chosen, tokens)?;
            processor.rows.send(step, sizes, exchange.results)?;
            layer.join(step, exchange)?;
        }
        self.stage_ahead(index + 1, tokens, processor)
    }

    /// In a long step, starts to upload what the layer lacks, as far as the staging buffer holds it.
    fn stage_ahead(
        &mut self,
        index: usize,
        tokens: usize,
        processor: &mut Processor,
    ) -> Result<(), CudaError> {
        self.staged.clear();
        if tokens <= PROCESSOR_TOKENS || index == self.layers.len() {
            return Ok(());
        }
        let experts = 0..self.layers[index].records.layout.count as u32;
        let lacking = experts.filter(|&expert| !self.cache.is_resident(index, expert));
        self.staged = lacking.take(self.staging_room(index)).collect();
        stage(&mut self.staging, &self.layers[index].records, &self.staged, processor)
    }

    /// The layer's experts that the staging buffer holds.
    fn staging_room(&self, index: usize) -> usize {
        self.staging.bytes / self.layers[index].records.layout.bytes
    }

    /// Enqueues the uploads: first those that were staged ahead, and then a buffer's worth at a time.
    fn upload(
        &mut self,
        index: usize,
        uploads: &[Upload],
        stream: &CudaStream,
        processor: &mut Processor,
        launch: impl Fn(&Fetch, Orders) -> Result<(), CudaError>,
    ) -> Result<(), CudaError> {
        if uploads.is_empty() {
            return Ok(());
        }
        // What was staged ahead is all that the layer lacked, up to some expert.
        let is_early = |upload: &Upload| Some(&upload.expert) <= self.staged.last();
        let (early, late) = uploads.split_at(uploads.partition_point(is_early));
        let room = self.staging_room(index);
        let early_places = early.iter().map(|it| self.staged.partition_point(|&at| at < it.expert));
        let places = early_places.chain((0..room).cycle());
        let record_bytes = self.layers[index].records.layout.bytes;
        let locate =
            |(upload, place)| order(upload, self.staging.start.offset(place * record_bytes));
        let orders: Vec<FetchOrder> = uploads.iter().zip(places).map(locate).collect();
        stream.upload(self.memory.orders, bytemuck::cast_slice(&orders))?;

        let mut orders = self.memory.orders;
        let layer = &self.layers[index];
        let slots = self.memory.slots;
        let mut fetch_next = |staging: &Staging, count: usize| {
            let listed = Orders::Listed { orders, count, slots };
            orders = orders.offset(count * size_of::<FetchOrder>());
            staging.hand_over(stream, || launch(&layer.fetch, listed))
        };
        if !early.is_empty() {
            fetch_next(&self.staging, early.len())?;
        }
        for round in late.chunks(room) {
            let experts: Vec<_> = round.iter().map(|upload| upload.expert).collect();
            stage(&mut self.staging, &layer.records, &experts, processor)?;
            fetch_next(&self.staging, round.len())?;
        }
        Ok(())
    }
}

/// Starts to copy the experts, which are in rising order, one after another to the staging buffer.
fn stage(
    staging: &mut Staging,
    records: &Records,
    experts: &[u32],
    processor: &mut Processor,
) -> Result<(), CudaError> {
    let runs = experts.chunk_by(|&a, &b| a + 1 == b);
    let parts = runs.map(|run| records.span(run[0] as usize..run[0] as usize + run.len()));
    staging.upload(records, parts, &mut *processor.workers)
}

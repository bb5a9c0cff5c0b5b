//! A layer in a graph: the kernels that are recorded, and how the host answers them.

use std::hint::spin_loop;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Acquire;
use std::thread;

use super::cache::{MissRule, Upload};
use super::layer::{Exchange, ExpertLayer};
use super::signals::{Routed, Signals};
use super::{BOUNCED_EXPERTS, OffloadedExperts, order};
use crate::CudaError;
use crate::driver::HostRegion;
use crate::offload::Processor;
use crate::offload::fetch::{FetchOrder, Orders};
use crate::step::CardStep;

/// Polls before the waiting thread offers its core to others: longer than any layer takes.
const SPINS: u32 = 1 << 16;

/// Releases the card however the host's side of a step ends, even in a panic.
struct ReleaseCard<'a>(&'a Signals);

impl Drop for ReleaseCard<'_> {
    fn drop(&mut self) {
        self.0.release_card();
    }
}

impl OffloadedExperts {
    /// Whether all the memory that a graph talks through is pinned.
    pub(in crate::offload) fn can_signal(&self, processor: &Processor) -> bool {
        self.signals.addresses(0).is_some()
            && self.staging.bounce.card_address().is_some()
            && processor.rows.card_addresses().is_some()
    }

    pub(super) fn record(
        &self,
        index: usize,
        step: &CardStep,
        processor: &Processor,
    ) -> Result<(), CudaError> {
        const PINNED: &str = "a graph is recorded only if it can signal";
        let layer = &self.layers[index];
        let signals = self.signals.addresses(index).expect(PINNED);
        let [inputs, results] = processor.rows.card_addresses().expect(PINNED);
        let super::CardMemory { slots, orders, answer, .. } = self.memory;
        let exchange = &Exchange {
            layer: layer.on_card.parameters_of(step),
            flags: signals.flags,
            choices: signals.choices,
            inputs,
            sent_orders: signals.orders,
            results,
            answer,
            orders,
        };
        layer.route(step, exchange)?;
        layer.fetch.launch(step, Orders::Answered { orders, count: answer, slots })?;
        layer.on_card.apply(step)?;
        layer.join(step, exchange)
    }

    pub(super) fn clear_signals(&self) {
        self.signals.clear();
    }

    /// Answers each layer of a graph that is being replayed, until `is_stopped` says that the card
    /// will not reach the next.
    pub(super) fn serve(
        &mut self,
        tokens: usize,
        processor: &mut Processor,
        is_stopped: &AtomicBool,
    ) -> Result<(), CudaError> {
        let Self { layers, cache, costs, signals, staging, .. } = self;
        let _release = ReleaseCard(signals);
        cache.begin_step(tokens);
        for (index, layer) in layers.iter().enumerate() {
            processor.workers.stay_awake();
            let choices = await_choices(signals, index, tokens * layer.top_k(), is_stopped)?;
            let is_pinned = layer.records.is_pinned();
            let most_uploads = if is_pinned { usize::MAX } else { BOUNCED_EXPERTS };
            let rule = MissRule::Share { costs, is_pinned, most_uploads };
            let plan = cache.plan(index, choices.iter().map(|choice| choice.expert), rule);
            if !plan.has_missed {
                continue;
            }
            let chosen =
                layer.left_to_processor(choices, |expert| cache.is_resident(index, expert));
            let orders = direct_orders(layer, &plan.uploads, &mut staging.bounce, processor);
            signals.answer(index, &orders, !chosen.is_empty());
            if !chosen.is_empty() {
                layer.compute(processor, &chosen, tokens)?;
                signals.announce_results(index);
            }
        }
        Ok(())
    }
}

fn await_choices<'a>(
    signals: &'a Signals,
    layer: usize,
    count: usize,
    is_stopped: &AtomicBool,
) -> Result<&'a [Routed], CudaError> {
    for polls in 0u64.. {
        // It is read first, since the card may post and end between the two reads.
        let has_stopped = is_stopped.load(Acquire);
        if let Some(choices) = signals.choices(layer, count) {
            return Ok(choices);
        }
        if has_stopped {
            break;
        }
        if polls < SPINS.into() { spin_loop() } else { thread::yield_now() }
    }
    let reason = format!("the card stopped before it routed its offloaded layer {layer}");
    Err(ninfer_program::Error::Device(reason.into()).into())
}

/// Orders that have the card read the records from host memory itself.
fn direct_orders(
    layer: &ExpertLayer,
    uploads: &[Upload],
    bounce: &mut HostRegion,
    processor: &mut Processor,
) -> Vec<FetchOrder> {
    let records = &layer.records;
    let locate = |(index, upload): (usize, &Upload)| {
        let record = records.span(upload.expert as usize..upload.expert as usize + 1);
        if let Some(start) = records.region.card_address() {
            return order(upload, start.offset(record.start));
        }
        let place = records.span(index..index + 1);
        processor
            .workers
            .copy(&mut bounce.bytes_mut()[place.clone()], &records.region.bytes()[record]);
        order(upload, bounce.card_address().expect("a graph can signal").offset(place.start))
    };
    uploads.iter().enumerate().map(locate).collect()
}

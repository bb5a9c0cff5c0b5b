//! Times the steps, for the choices that follow this machine's speed: prompts' shares and drafts.

use std::time::{Duration, Instant};

use ninfer_program::Program;

use super::Engine;
use crate::drafting::{DraftShape, StepLoad};
use crate::pacing::{Pacer, PacingConfig, StepSize};
use crate::scheduler::{ScheduledSpan, Scheduler};

pub(super) struct Timing {
    clock: Box<dyn Fn() -> Duration + Send>,
    pacer: Option<Pacer>,
    /// The step that the device is running.
    running: Option<TimedStep>,
}

struct TimedStep {
    began: Duration,
    size: StepSize,
    load: StepLoad,
    shape: DraftShape,
}

impl Default for Timing {
    fn default() -> Self {
        let origin = Instant::now();
        Self { clock: Box::new(move || origin.elapsed()), pacer: None, running: None }
    }
}

impl Timing {
    pub(super) fn now(&self) -> Duration {
        (self.clock)()
    }

    pub(super) fn seconds_since(&self, then: Duration) -> f64 {
        self.now().saturating_sub(then).as_secs_f64()
    }
}

impl Engine {
    /// Replaces the clock by which steps are timed, as a simulation does.
    pub fn set_clock(&mut self, clock: impl Fn() -> Duration + Send + 'static) {
        self.timing.clock = Box::new(clock);
    }

    /// Keeps steps short while any sequence decodes, by giving prompts less of them. `program` is the
    /// one that the engine runs.
    pub fn pace_prompts(&mut self, program: &Program, config: PacingConfig) {
        self.timing.pacer = Some(Pacer::new(config, program, self.capacity().tokens));
    }

    /// What the running sequences have for the coming step.
    pub(super) fn coming_load(&self) -> StepLoad {
        let context = self.capacity().context;
        let running = self.scheduler.running.iter().enumerate();
        let busy = running.filter(|(_, sequence)| sequence.has_work(context));
        load_of(&self.scheduler, busy.map(|(index, _)| index))
    }

    /// The most rows for the coming step, whose drafts have been proposed.
    pub(super) fn step_rows(&mut self) -> usize {
        let load = self.coming_load();
        let scheduler = &self.scheduler;
        match &mut self.timing.pacer {
            Some(pacer) if load.has_prompt && load.decoding.sequences > 0 => {
                let drafts = scheduler.running.iter().map(|it| it.speculation.proposed.len());
                pacer.step_rows(load.decoding, drafts.sum(), |rows| {
                    size_of(scheduler, &scheduler.share_step(rows))
                })
            }
            _ => scheduler.capacity.tokens,
        }
    }

    /// Call it just before a batch goes to the device.
    pub(super) fn start_timing(&mut self, batch: &[ScheduledSpan]) {
        let scheduler = &self.scheduler;
        let drafts =
            |span: &ScheduledSpan| scheduler.running[span.index].speculation.proposed.len();
        self.timing.running = batch.first().map(|first| TimedStep {
            size: size_of(scheduler, batch),
            load: load_of(scheduler, batch.iter().map(|span| span.index)),
            shape: DraftShape {
                drafts: batch.iter().map(drafts).sum(),
                is_uniform: batch.iter().all(|span| drafts(span) == drafts(first)),
            },
            began: self.timing.now(),
        });
    }

    /// Call it once a step's tokens have been drawn.
    pub(super) fn stop_timing(&mut self) {
        let Some(TimedStep { began, size, load, shape }) = self.timing.running.take() else {
            return;
        };
        let seconds = self.timing.seconds_since(began);
        match &mut self.timing.pacer {
            Some(pacer) if load.has_prompt => pacer.record(size, seconds),
            Some(pacer) => pacer.record_decoding(load.decoding, seconds),
            None => {}
        }
        if let Some(speculation) = &mut self.speculation {
            speculation.governor.record_step(load, shape, size.rows, seconds);
        }
    }
}

fn size_of(scheduler: &Scheduler, batch: &[ScheduledSpan]) -> StepSize {
    let mut size = StepSize::default();
    for span in batch {
        let sequence = &scheduler.running[span.index];
        size.add(sequence.computed, span.tokens + sequence.speculation.proposed.len());
    }
    size
}

/// Of a step that has the running sequences at these places.
fn load_of(scheduler: &Scheduler, places: impl Iterator<Item = usize>) -> StepLoad {
    let mut load = StepLoad::default();
    for sequence in places.map(|index| &scheduler.running[index]) {
        if sequence.is_decoding() {
            load.decoding.sequences += 1;
            load.decoding.positions += sequence.computed;
        } else {
            load.has_prompt = true;
        }
    }
    load
}

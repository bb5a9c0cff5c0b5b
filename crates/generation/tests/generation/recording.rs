//! The reference back end, with a journal of its calls and with padded pages.

use std::sync::{Arc, Mutex};

use ninfer_placement::{Device, Machine};
use ninfer_program::{
    Backend, Capacity, Error, Executor, LogitsOutput, Pass, Program, Span, Support, SwapBytes,
    SwapSpace,
};
use ninfer_reference::Reference;

/// What the back end and the front end were asked to do, in order.
#[derive(Clone, Default)]
pub(crate) struct Journal(Arc<Mutex<Vec<String>>>);

impl Journal {
    pub(crate) fn note(&self, entry: impl Into<String>) {
        self.0.lock().unwrap().push(entry.into());
    }

    pub(crate) fn text(&self) -> String {
        self.0.lock().unwrap().join(", ")
    }
}

pub(crate) struct Recording {
    pub(crate) journal: Journal,
    pub(crate) support: Support,
    pub(crate) free_bytes: u64,
    /// What its executors say of themselves.
    pub(crate) is_asynchronous: bool,
}

impl Default for Recording {
    fn default() -> Self {
        let support = Support::everything("recording");
        Self { journal: Journal::default(), support, free_bytes: 1 << 40, is_asynchronous: false }
    }
}

impl Recording {
    pub(crate) fn machine(self) -> Machine {
        Machine::new(vec![Device::new(Arc::new(self)).unwrap()], 0)
    }
}

struct RecordingExecutor {
    inner: Box<dyn Executor>,
    journal: Journal,
    is_asynchronous: bool,
}

/// What a page takes here, as with heads of 80 values that are stored as 128.
pub(crate) fn padded(page_bytes: u64) -> u64 {
    page_bytes * 128 / 80
}

impl Backend for Recording {
    fn description(&self) -> String {
        "the recording device".into()
    }

    fn support(&self) -> Support {
        self.support
    }

    fn free_memory(&self) -> Result<u64, Error> {
        Ok(self.free_bytes)
    }

    fn footprint(&self, program: &Program, capacity: &Capacity) -> u64 {
        assert!(self.support.check(program, &[]).is_ok(), "it cannot run the program");
        Reference::default().footprint(program, capacity)
    }

    fn preferred_step_tokens(&self) -> usize {
        128
    }

    fn load(
        &self,
        program: &Program,
        capacity: &Capacity,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Box<dyn Executor>, Error> {
        let inner = Reference::default().load(program, capacity, progress)?;
        let journal = self.journal.clone();
        Ok(Box::new(RecordingExecutor { inner, journal, is_asynchronous: self.is_asynchronous }))
    }
}

impl Executor for RecordingExecutor {
    fn submit(&mut self, pass: Pass, spans: &[Span<'_>]) -> Result<(), Error> {
        self.journal.note("submit");
        self.inner.submit(pass, spans)
    }

    fn collect(&mut self) -> Result<Vec<LogitsOutput>, Error> {
        self.journal.note("collect");
        self.inner.collect()
    }

    fn is_asynchronous(&self) -> bool {
        self.is_asynchronous
    }

    fn copy_state(&mut self, from: u32, to: u32) -> Result<(), Error> {
        self.inner.copy_state(from, to)
    }

    fn swap_bytes(&self) -> Option<SwapBytes> {
        self.inner.swap_bytes().map(|bytes| SwapBytes { page: padded(bytes.page), ..bytes })
    }

    fn reserve_swap(&mut self, wanted: SwapSpace) -> Option<SwapSpace> {
        self.inner.reserve_swap(wanted)
    }
}

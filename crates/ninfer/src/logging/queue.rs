//! Lines on their way to a destination that may stop taking them, as a full pipe or a paused terminal
//! does. Only the queue's own thread ever waits for it.
//!
//! `tracing-appender` bounds its queue by lines and not by bytes, and does not put the number that it
//! has dropped into the log.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::mem::take;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use tracing::warn;

/// Some twenty thousand lines. Any more are dropped.
const MOST_BYTES: usize = 4 << 20;
/// At exit, a destination that takes no line for this long is given up on.
const STALL: Duration = Duration::from_secs(1);
/// At exit, any destination is given up on after this long.
const LONGEST_WAIT: Duration = Duration::from_secs(5);

pub(super) struct LogQueue {
    /// What messages call the destination.
    name: &'static str,
    state: Mutex<QueuedLines>,
    changed: Condvar,
}

#[derive(Default)]
struct QueuedLines {
    lines: VecDeque<Vec<u8>>,
    /// The size of `lines`, and of the one that is being written.
    bytes: usize,
    /// Lines whose loss is yet to be reported.
    dropped: usize,
}

impl LogQueue {
    pub(super) fn start(
        name: &'static str,
        destination: impl Write + Send + 'static,
    ) -> io::Result<Arc<Self>> {
        let queue = Arc::new(Self { name, state: Mutex::default(), changed: Condvar::new() });
        let drained = Arc::clone(&queue);
        thread::Builder::new().name("log".into()).spawn(move || drained.drain(destination))?;
        Ok(queue)
    }

    /// Waits for as long as the destination keeps up, and says whether the queue has emptied.
    pub(super) fn wait(&self) -> bool {
        let started = Instant::now();
        let mut state = self.state();
        while state.bytes > 0 && started.elapsed() < LONGEST_WAIT {
            let before = state.bytes;
            let waited = self.changed.wait_timeout_while(state, STALL, |it| it.bytes == before);
            state = waited.unwrap_or_else(PoisonError::into_inner).0;
            if state.bytes == before {
                break;
            }
        }
        state.bytes == 0
    }

    /// Reports the lines that were dropped, and if the queue is `abandoned`, those that it holds.
    pub(super) fn report_at_exit(&self, abandoned: bool) {
        let mut state = self.state();
        // One more is being written.
        let unwritten = if abandoned { state.lines.len() + 1 } else { 0 };
        let lost = take(&mut state.dropped) + unwritten;
        drop(state);
        self.report(lost);
    }

    fn drain(&self, mut destination: impl Write) {
        loop {
            let line = self.next_line();
            let written = destination.write_all(&line).is_ok();
            let mut state = self.state();
            if !written {
                state.dropped += 1;
            } else if state.dropped > 0 && state.bytes < MOST_BYTES / 2 {
                // The report is a line too, and only now is it likely to get through.
                let dropped = take(&mut state.dropped);
                drop(state);
                self.report(dropped);
                state = self.state();
            }
            state.bytes -= line.len();
            self.changed.notify_all();
        }
    }

    fn next_line(&self) -> Vec<u8> {
        let mut state = self.state();
        loop {
            if let Some(line) = state.lines.pop_front() {
                return line;
            }
            state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
    }

    fn report(&self, dropped: usize) {
        if dropped > 0 {
            warn!("{dropped} lines of the log were dropped, which {} did not take", self.name);
        }
    }

    fn state(&self) -> MutexGuard<'_, QueuedLines> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Each write is one line, which is kept or dropped whole.
impl Write for &LogQueue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut state = self.state();
        if state.bytes + line.len() > MOST_BYTES {
            state.dropped += 1;
        } else {
            state.bytes += line.len();
            state.lines.push_back(line.into());
            self.changed.notify_all();
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};

    use super::*;

    #[test]
    fn what_an_unread_pipe_loses_is_counted_once_it_is_read() {
        const LINES: usize = 6000;
        let (reader, writer) = io::pipe().unwrap();
        let queue = LogQueue::start("the pipe", writer).unwrap();
        // The queue's thread reports to the global subscriber.
        tracing_subscriber::fmt().with_writer(Arc::clone(&queue)).init();
        for number in 0..LINES {
            tracing::info!("{number:1000}");
        }

        let mut lines = BufReader::new(reader).lines().map(Result::unwrap);
        let mut kept = 0;
        let report = loop {
            let line = lines.next().unwrap();
            if line.contains("dropped") {
                break line;
            }
            assert!(line.ends_with(&format!(" {kept}")), "{line}");
            kept += 1;
        };
        assert!(report.contains(&format!(" {} lines of the log", LINES - kept)), "{report}");
    }
}

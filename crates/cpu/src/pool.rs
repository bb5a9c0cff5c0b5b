//! Threads that stay awake through a step and sleep between steps.
//!
//! A job is a number of tasks. Each thread has a run of them that it takes in order, so that it
//! streams through memory, and then helps with the others' runs. The job ends when its tasks are
//! done, not when every thread has turned up, so a thread that has lost its core delays nobody
//! unless it is in the middle of a task.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use ninfer_program::Error;

use crate::memory::{Region, Scratch};

/// Each thread's working memory. No task needs more, whatever the model.
pub(crate) const SCRATCH_BYTES: usize = 512 << 10;
/// How long a worker looks for another job before it sleeps: enough to span the sampling of a token.
const PATIENCE: Duration = Duration::from_millis(2);
/// Polls before a waiting thread starts to offer its core to others: about 0.2 ms, which outlasts a
/// decode step's usual waits. An offer that is taken costs a whole time slice.
const SPINS: u32 = 8192;
/// A thread claims a quarter of what is left of a run at a time.
const CLAIM_FRACTION: u64 = 4;
/// The low bits of a job or a claim count tasks. The high bits number the job, and take
/// centuries to wrap around.
const COUNT_BITS: u32 = 16;
const COUNT_MASK: u64 = (1 << COUNT_BITS) - 1;

type PoolTask<'a> = &'a (dyn Fn(usize, Scratch<'_>) + Sync);

/// Keeps a value out of its neighbours' cache lines, which are fetched in pairs.
#[derive(Default)]
#[repr(align(128))]
struct CachePadded<T>(T);

#[derive(Default)]
struct PostedJob {
    /// The newest job's number and size.
    job: AtomicU64,
    /// Its [`PoolTask`], on the leader's stack.
    task: AtomicPtr<()>,
    closing: AtomicBool,
}

#[derive(Default)]
struct PoolState {
    posted: CachePadded<PostedJob>,
    /// For each thread's run, the last job that it was taken from and how many tasks were taken.
    claims: Vec<CachePadded<AtomicU64>>,
    /// Tasks finished by workers, in all jobs so far.
    finished: CachePadded<AtomicUsize>,
    sleepers: CachePadded<AtomicUsize>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

/// The calling thread, which leads, and its workers.
pub(crate) struct ThreadPool {
    state: Arc<PoolState>,
    workers: Vec<JoinHandle<()>>,
    scratch: Region,
    jobs: u64,
    /// What `finished` reads when no task is under way.
    handed_out: usize,
}

impl ThreadPool {
    pub(crate) fn new(threads: usize) -> Result<Self, Error> {
        let claims = (0..threads).map(|_| CachePadded::default()).collect();
        let state = Arc::new(PoolState { claims, ..PoolState::default() });
        let scratch = Region::new(SCRATCH_BYTES as u64)?;
        let mut pool = Self { state, workers: Vec::new(), scratch, jobs: 0, handed_out: 0 };
        for me in 1..threads {
            let state = pool.state.clone();
            let mut scratch = Region::new(SCRATCH_BYTES as u64)?;
            let worker = thread::Builder::new()
                .name(format!("ninfer-cpu-{me}"))
                .spawn(move || state.serve(me, &mut scratch));
            pool.workers.push(worker.map_err(|error| {
                Error::Device(format!("cannot start {threads} threads: {error}").into())
            })?);
        }
        Ok(pool)
    }

    pub(crate) fn threads(&self) -> usize {
        self.state.claims.len()
    }

    /// Calls `task` once with each number below `count`, and returns when all calls have.
    pub(crate) fn run(&mut self, count: usize, task: PoolTask<'_>) {
        if count <= 1 || self.workers.is_empty() {
            for index in 0..count {
                task(index, Scratch(&mut self.scratch));
            }
            return;
        }
        if count > COUNT_MASK as usize {
            let half = count / 2;
            self.run(half, task);
            return self.run(count - half, &|index, scratch| task(half + index, scratch));
        }

        let state = &*self.state;
        self.jobs += 1;
        let job = self.jobs << COUNT_BITS | count as u64;
        state.posted.0.task.store((&raw const task).cast_mut().cast(), Relaxed);
        state.posted.0.job.store(job, SeqCst);
        if state.sleepers.0.load(SeqCst) > 0 {
            for worker in &self.workers {
                worker.thread().unpark();
            }
        }

        self.handed_out = self.handed_out.wrapping_add(count);
        for owner in 0..state.claims.len() {
            let done = state.drain(job, owner, &mut self.scratch);
            self.handed_out = self.handed_out.wrapping_sub(done);
            if state.finished.0.load(Relaxed) == self.handed_out {
                break;
            }
        }
        let mut polls = 0;
        while state.finished.0.load(Acquire) != self.handed_out {
            relax(&mut polls);
        }
        let panicked = state.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(payload) = panicked {
            panic::resume_unwind(payload);
        }
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.state.posted.0.closing.store(true, SeqCst);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // Workers catch their tasks' panics, so there is nothing to report.
            let _ = worker.join();
        }
    }
}

impl PoolState {
    fn serve(&self, me: usize, scratch: &mut [u8]) {
        let mut seen = 0;
        while let Some(job) = self.next_job(seen) {
            seen = job;
            for owner in (me..self.claims.len()).chain(0..me) {
                let done = self.drain(job, owner, scratch);
                if done > 0 {
                    self.finished.0.fetch_add(done, Release);
                }
                if self.posted.0.job.load(Relaxed) != job {
                    break;
                }
            }
        }
    }

    /// Waits for a job after `seen`, or for the pool to close.
    fn next_job(&self, seen: u64) -> Option<u64> {
        let posted = &self.posted.0;
        let mut polls = 0;
        let mut since = None;
        while !posted.closing.load(Relaxed) {
            let job = posted.job.load(Acquire);
            if job != seen {
                return Some(job);
            }
            relax(&mut polls);
            if polls == SPINS && since.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
                // Either the leader sees this count, or this thread sees the leader's job.
                self.sleepers.0.fetch_add(1, SeqCst);
                if posted.job.load(SeqCst) == seen {
                    thread::park();
                }
                self.sleepers.0.fetch_sub(1, SeqCst);
            }
        }
        None
    }

    /// Does what is left of `owner`'s run, and returns how many tasks that was.
    fn drain(&self, job: u64, owner: usize, scratch: &mut [u8]) -> usize {
        let count = (job & COUNT_MASK) as usize;
        // The run's claim before any task of this job is taken, and once all are.
        let untouched = job & !COUNT_MASK;
        let [start, end] = [owner, owner + 1].map(|n| (n * count).div_ceil(self.claims.len()));
        let exhausted = untouched + (end - start) as u64;
        // A claim from an earlier job counts as untouched, and one from a later job as exhausted.
        // Each claim stalls the thread, so they start large and shrink towards the end of the run.
        let take = |claim: u64| {
            let taken = claim.max(untouched);
            (taken < exhausted).then(|| taken + (exhausted - taken).div_ceil(CLAIM_FRACTION))
        };
        let mut done = 0;
        while let Ok(claim) = self.claims[owner].0.fetch_update(AcqRel, Acquire, take) {
            // SAFETY: this thread holds an unfinished task of the job, so the leader is still in
            // `run`, where the task lives, and has posted no other.
            let task = unsafe { *self.posted.0.task.load(Relaxed).cast::<PoolTask<'_>>() };
            let first = start + (claim.max(untouched) - untouched) as usize;
            for index in first..first + (end - first).div_ceil(CLAIM_FRACTION as usize) {
                let call = AssertUnwindSafe(|| task(index, Scratch(scratch)));
                if let Err(payload) = panic::catch_unwind(call) {
                    *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(payload);
                }
                done += 1;
            }
        }
        done
    }
}

fn relax(polls: &mut u32) {
    if *polls < SPINS {
        *polls += 1;
        std::hint::spin_loop();
    } else {
        thread::yield_now();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_whatever_the_counts() {
        for threads in [1, 2, 7] {
            let mut pool = ThreadPool::new(threads).unwrap();
            for count in (0..2000).map(|job| job % 23).chain([70_000]) {
                let runs: Vec<_> = (0..count).map(|_| AtomicUsize::new(0)).collect();
                pool.run(count, &|index, _| {
                    runs[index].fetch_add(1, Relaxed);
                });
                assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1), "{count} on {threads}");
            }
        }
    }

    #[test]
    fn idle_workers_sleep_and_wake_for_the_next_job() {
        let mut pool = ThreadPool::new(3).unwrap();
        while pool.state.sleepers.0.load(SeqCst) < 2 {
            thread::sleep(PATIENCE);
        }
        // No task ends until three threads hold one each.
        let together = std::sync::Barrier::new(3);
        let leaders = AtomicUsize::new(0);
        pool.run(3, &|_, _| {
            leaders.fetch_add(together.wait().is_leader().into(), Relaxed);
        });
        assert_eq!(leaders.into_inner(), 1);
    }

    #[test]
    fn a_panic_reaches_the_caller_after_the_other_tasks_end() {
        let mut pool = ThreadPool::new(3).unwrap();
        let ended = AtomicUsize::new(0);
        let task: PoolTask<'_> = &|index, _| {
            assert_ne!(index, 8);
            ended.fetch_add(1, Relaxed);
        };
        assert!(panic::catch_unwind(AssertUnwindSafe(|| pool.run(9, task))).is_err());
        pool.run(4, task);
        assert_eq!(ended.into_inner(), 12);
    }
}

//! Remembers each GPU's verdict, in a small file of its own. A file that cannot be read or written
//! costs only another trial.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, thread};

use ninfer_cpu::Cpu;
use ninfer_program::Backend;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;
use tracing::debug;

use super::helper::TRIAL_LIMIT;
use super::trial::Verdict;
use crate::backends::gpu::{Gpu, GpuApi};
use crate::digest::sha256;

const LOCK_POLL: Duration = Duration::from_millis(50);

pub(super) struct Records {
    folder: Option<PathBuf>,
}

#[derive(Serialize, Deserialize)]
struct Record {
    /// All that the verdict depends on.
    subject: Vec<String>,
    verdict: Verdict,
}

impl Records {
    pub(super) fn new(folder: Option<PathBuf>) -> Self {
        Self { folder }
    }

    /// The verdict that is remembered, or else `trial`'s.
    pub(super) fn verdict(
        &self,
        api: GpuApi,
        gpu: &Gpu,
        trial: impl FnOnce() -> Verdict,
    ) -> Verdict {
        let Some(folder) = &self.folder else { return trial() };
        let device =
            [api.name().into(), gpu.number.to_string(), gpu.name.clone(), gpu.driver.clone()];
        let subject = [&device[..], &[build(), processor()], &kernel_settings()].concat();
        let hash = sha256(subject.join("\n").as_bytes());
        let path = folder.join(format!("{}-{}.json", api.name(), &hash[..16]));
        let read = || {
            let record: Record = serde_json::from_slice(&fs::read(&path).ok()?).ok()?;
            (record.subject == subject).then_some(record.verdict)
        };
        if let Some(verdict) = read() {
            return verdict;
        }

        // Trials that ran at once would spoil each other's timings. The other may also be this one.
        let _lock = lock(folder);
        if let Some(verdict) = read() {
            return verdict;
        }
        let record = Record { subject, verdict: trial() };
        if !matches!(record.verdict, Verdict::Untried(_))
            && let Err(error) = write(folder, &path, &record)
        {
            debug!("the verdict could not be kept in {}: {error}", folder.display());
        }
        record.verdict
    }
}

/// Waits for any other trial, but not for a process that has been stopped in one.
fn lock(folder: &Path) -> io::Result<File> {
    fs::create_dir_all(folder)?;
    let file = File::create(folder.join("lock"))?;
    let began = Instant::now();
    while matches!(file.try_lock(), Err(TryLockError::WouldBlock)) && began.elapsed() < TRIAL_LIMIT
    {
        thread::sleep(LOCK_POLL);
    }
    Ok(file)
}

/// Readers see all of it or nothing.
fn write(folder: &Path, path: &Path, record: &Record) -> io::Result<()> {
    let file = NamedTempFile::new_in(folder)?;
    fs::write(file.path(), serde_json::to_vec_pretty(record)?)?;
    file.persist(path)?;
    Ok(())
}

/// Tells this program from other builds without reading it. Under Nix the path does that.
fn build() -> String {
    let path = env::current_exe().unwrap_or_default();
    let stamp = fs::metadata(&path).and_then(|it| Ok((it.len(), it.modified()?))).ok();
    format!("{} {} {stamp:?}", env!("CARGO_PKG_VERSION"), path.display())
}

/// Its model where the system says that, and what the cpu back end has of it.
fn processor() -> String {
    let lines = File::open("/proc/cpuinfo").map(|file| BufReader::new(file).lines());
    let model =
        lines.into_iter().flatten().map_while(Result::ok).find(|it| it.starts_with("model name"));
    let model = model.or_else(|| env::var("PROCESSOR_IDENTIFIER").ok()).unwrap_or_default();
    let backend = Cpu::new(None, None).map(|cpu| cpu.description()).unwrap_or_default();
    format!("{backend} {model}")
}

/// The variables that choose other kernels, which a user sets after a failure.
fn kernel_settings() -> Vec<String> {
    let all = env::vars_os().map(|(name, value)| format!("{}={}", name.display(), value.display()));
    let mut settings: Vec<_> =
        all.filter(|it| it.starts_with("NINFER_") && it.contains("_EXTENSIONS=")).collect();
    settings.sort();
    settings
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use super::*;
    use crate::backends::gpu::GpuKind;

    fn gpu(driver: &str) -> Gpu {
        let (name, driver) = ("card".into(), driver.into());
        Gpu { number: 0, name, driver, kind: GpuKind::Discrete, memory: None }
    }

    fn failed(cause: &str) -> Verdict {
        Verdict::Failed(cause.into())
    }

    /// The verdict on a driver whose trial would now give `fresh`.
    fn verdict(folder: &Path, driver: &str, fresh: Verdict) -> Verdict {
        Records::new(Some(folder.into())).verdict(GpuApi::OpenCl, &gpu(driver), || fresh)
    }

    #[test]
    fn a_verdict_holds_for_its_own_driver_and_being_untried_is_not_one() {
        let folder = tempfile::tempdir().unwrap();
        let folder = &folder.path().join("new");
        verdict(folder, "1", Verdict::Untried("busy".into()));
        assert_eq!(verdict(folder, "1", failed("first")), failed("first"));
        assert_eq!(verdict(folder, "2", failed("second")), failed("second"));
        assert_eq!(verdict(folder, "1", failed("third")), failed("first"));
    }

    #[test]
    fn each_of_two_like_cards_has_its_own_verdict() {
        let folder = tempfile::tempdir().unwrap();
        let records = Records::new(Some(folder.path().into()));
        for number in 0..2 {
            let own = || failed(&number.to_string());
            assert_eq!(records.verdict(GpuApi::OpenCl, &Gpu { number, ..gpu("1") }, own), own());
        }
    }

    #[test]
    fn a_damaged_file_or_an_unusable_folder_costs_only_the_trial() {
        let folder = tempfile::tempdir().unwrap();
        let folder = folder.path();
        verdict(folder, "1", failed("first"));
        for entry in fs::read_dir(folder).unwrap() {
            fs::write(entry.unwrap().path(), b"{\"subject\": [\xff").unwrap();
        }
        assert_eq!(verdict(folder, "1", failed("second")), failed("second"));
        assert_eq!(verdict(folder, "1", failed("third")), failed("second"));
        assert_eq!(
            verdict(&folder.join("lock/in a file"), "1", failed("fourth")),
            failed("fourth")
        );
    }

    #[test]
    fn starts_at_the_same_time_share_one_trial() {
        let folder = tempfile::tempdir().unwrap();
        let (records, trials) = (Records::new(Some(folder.path().into())), AtomicUsize::new(0));
        let trial = || failed(&trials.fetch_add(1, Relaxed).to_string());
        thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    assert_eq!(records.verdict(GpuApi::OpenCl, &gpu("1"), trial), failed("0"))
                });
            }
        });
    }
}

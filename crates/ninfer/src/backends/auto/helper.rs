//! A second process of this program, which loads drivers on the first one's behalf. So a driver that
//! crashes, hangs or prints does no harm, and one that is not chosen is never in the program's memory.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{self, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{env, fmt, thread};

use ninfer_cpu::Cpu;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::trial::{self, Verdict};
use crate::backends::gpu::{Gpu, GpuApi};
use crate::logging::explain;

/// A helper's first argument. The API's name follows, and for a trial the device's number.
const HELPER_FLAG: &str = "--internal-gpu-helper";
/// The parts that a time limit is waited for in.
const WAITS: u32 = 100;
/// Begins the line with the answer, since drivers print to stdout too.
const ANSWER_MARK: &str = "ninfer-answer ";
/// A sleeping card takes a few seconds to wake.
const LIST_LIMIT: Duration = Duration::from_secs(20);
/// A trial takes seconds, but a slow processor may need a minute to compile the kernels.
pub(super) const TRIAL_LIMIT: Duration = Duration::from_secs(120);

/// Why a helper has not answered.
#[derive(Debug)]
pub(super) enum Silence {
    NotStarted(io::Error),
    /// Somebody has ended it.
    Interrupted,
    Crashed(ExitStatus),
    Hung(Duration),
}

/// Empty if the API has no driver or no device.
pub(super) fn list(api: GpuApi) -> Result<Vec<Gpu>, Silence> {
    ask(&mut helper(api)?, LIST_LIMIT)
}

pub(super) fn trial(api: GpuApi, number: usize) -> Result<Verdict, Silence> {
    ask(helper(api)?.arg(number.to_string()), TRIAL_LIMIT)
}

/// If this process is a helper, answers and exits.
pub(crate) fn serve_if_asked() {
    let mut arguments = env::args_os().skip(1).map(|it| it.into_string().unwrap_or_default());
    if arguments.next().as_deref() != Some(HELPER_FLAG) {
        return;
    }
    let name = arguments.next().unwrap_or_default();
    let Some(api) = GpuApi::built().into_iter().find(|api| api.name() == name) else { return };
    // The asker holds the other end, so this ends a helper that has lost its asker.
    thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        process::exit(1)
    });
    match arguments.next().and_then(|number| number.parse().ok()) {
        None => answer(&api.devices().unwrap_or_default()),
        Some(number) => answer(&open_and_try(api, number)),
    }
}

fn open_and_try(api: GpuApi, number: usize) -> Verdict {
    let tried = || anyhow::Ok(trial::run(&*api.open(Some(number), None)?, &Cpu::new(None, None)?));
    tried().unwrap_or_else(|error| Verdict::Untried(explain(&error)))
}

fn answer(value: &impl Serialize) -> ! {
    let json = serde_json::to_string(value).expect("it is plain data");
    // A driver may have left a line unfinished.
    let written = writeln!(io::stdout(), "\n{ANSWER_MARK}{json}");
    process::exit(written.is_err().into())
}

fn helper(api: GpuApi) -> Result<Command, Silence> {
    let mut command = Command::new(env::current_exe().map_err(Silence::NotStarted)?);
    command.args([HELPER_FLAG, api.name()]);
    Ok(command)
}

fn ask<T: DeserializeOwned + Send + 'static>(
    command: &mut Command,
    limit: Duration,
) -> Result<T, Silence> {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = command.spawn().map_err(Silence::NotStarted)?;
    let lines = BufReader::new(child.stdout.take().expect("it is piped")).split(b'\n');
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        let parse =
            |line: Vec<u8>| serde_json::from_slice(line.strip_prefix(ANSWER_MARK.as_bytes())?).ok();
        lines.map_while(Result::ok).find_map(parse).map(|answer| sender.send(answer))
    });
    // In many short waits, so that the time for which the user stops both processes counts as one.
    let waits = (0..WAITS).map(|_| receiver.recv_timeout(limit / WAITS));
    let mut endings = waits.filter(|it| !matches!(it, Err(RecvTimeoutError::Timeout)));
    let outcome = match endings.next().unwrap_or(Err(RecvTimeoutError::Timeout)) {
        Ok(answer) => Ok(answer),
        Err(RecvTimeoutError::Timeout) => Err(Silence::Hung(limit)),
        Err(RecvTimeoutError::Disconnected) => {
            return Err(child.wait().map_or_else(Silence::NotStarted, Silence::of_exit));
        }
    };
    let _ = child.kill();
    if outcome.is_ok() {
        // Its memory is free again before any is counted.
        let _ = child.wait();
    } else {
        // A process that is stuck in the kernel's driver may never end.
        thread::spawn(move || child.wait());
    }
    outcome
}

impl Silence {
    fn of_exit(status: ExitStatus) -> Self {
        #[cfg(unix)]
        let is_interrupted = {
            let signal = std::os::unix::process::ExitStatusExt::signal(&status);
            [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT, libc::SIGKILL]
                .map(Some)
                .contains(&signal)
        };
        // This is `STATUS_CONTROL_C_EXIT`.
        #[cfg(not(unix))]
        let is_interrupted = status.code() == Some(0xC000_013A_u32.cast_signed());
        if is_interrupted { Self::Interrupted } else { Self::Crashed(status) }
    }
}

impl fmt::Display for Silence {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotStarted(error) => write!(formatter, "no process could be started: {error}"),
            Self::Interrupted => write!(formatter, "the process was ended from outside"),
            Self::Crashed(status) => write!(formatter, "the driver crashed ({status})"),
            Self::Hung(limit) => {
                write!(formatter, "the driver gave no answer in {} s", limit.as_secs())
            }
        }
    }
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    fn ask_shell(script: &str, limit: Duration) -> Result<Vec<u8>, Silence> {
        ask(Command::new("sh").args(["-c", script]), limit)
    }

    #[test]
    fn the_answer_is_found_among_a_drivers_words_even_if_it_hangs_afterwards() {
        let script = format!(r"printf 'noise \377\n[1]\n{ANSWER_MARK}[2]\n'; read never");
        assert_eq!(ask_shell(&script, TRIAL_LIMIT).unwrap(), [2]);
    }

    #[test]
    fn a_crash_and_a_hang_are_the_drivers_fault_and_an_interrupt_is_not() {
        let silence = |script, limit| ask_shell(script, limit).unwrap_err();
        assert!(matches!(silence("ulimit -c 0; kill -SEGV $$", TRIAL_LIMIT), Silence::Crashed(_)));
        assert!(matches!(silence("exit 101", TRIAL_LIMIT), Silence::Crashed(_)));
        assert!(matches!(silence("read never", Duration::ZERO), Silence::Hung(_)));
        assert!(matches!(silence("kill -KILL $$", TRIAL_LIMIT), Silence::Interrupted));
    }
}

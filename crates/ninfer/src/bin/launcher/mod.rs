//! Starts the `ninfer` that lies beside this program, so that the engine is stored only once.

#[cfg(windows)]
mod windows;

use std::process::{Command, ExitCode};
use std::{env, io};

/// Runs `ninfer SUBCOMMAND` with this program's arguments.
pub(crate) fn launch(subcommand: &str) -> ExitCode {
    let error = match env::current_exe() {
        Ok(launcher) => {
            let ninfer = launcher.with_file_name(format!("ninfer{}", env::consts::EXE_SUFFIX));
            let error =
                hand_over(Command::new(&ninfer).arg(subcommand).args(env::args_os().skip(1)));
            format!("cannot run {}: {error}; keep both programs in one folder", ninfer.display())
        }
        Err(error) => format!("cannot find this program's folder: {error}"),
    };
    eprintln!("error: {error}");
    ExitCode::FAILURE
}

/// Becomes `command`, so that signals and the exit status are the engine's own.
#[cfg(unix)]
fn hand_over(command: &mut Command) -> io::Error {
    std::os::unix::process::CommandExt::exec(command)
}

/// Waits for `command`, and exits as it did.
#[cfg(windows)]
fn hand_over(command: &mut Command) -> io::Error {
    match windows::share_fate().and_then(|()| command.status()) {
        Ok(status) => std::process::exit(status.code().unwrap_or(1)),
        Err(error) => error,
    }
}

//! The `ninfer` program.

mod backends;
mod cli;
mod commands;
mod files;
mod load;
mod logging;
mod meter;
mod options;
mod pictures;
mod reply;
mod speed;
mod stdin;

use std::io::{self, Write};
use std::process::ExitCode;

fn main() -> ExitCode {
    let (command, log) = match cli::parse() {
        Ok(parsed) => parsed,
        Err(usage) => {
            let _ = usage.print();
            // Every failure has status 1, where clap's own is 2.
            return if usage.use_stderr() { ExitCode::FAILURE } else { ExitCode::SUCCESS };
        }
    };
    let started = logging::start(&log, command.journal());
    let Err(error) = started.and_then(|()| command.run()) else { return ExitCode::SUCCESS };
    // A reader that has had enough, as `head` does, needs no message.
    if error.downcast_ref::<io::Error>().is_none_or(|it| it.kind() != io::ErrorKind::BrokenPipe) {
        let _ = writeln!(io::stderr(), "error: {}", logging::explain(&error));
    }
    ExitCode::FAILURE
}

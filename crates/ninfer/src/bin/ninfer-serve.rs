//! `ninfer serve`, as a program of its own.

mod launcher;

fn main() -> std::process::ExitCode {
    launcher::launch("serve")
}

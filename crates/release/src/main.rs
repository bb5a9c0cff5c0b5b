//! `ninfer-release`: makes the downloads, and lets those who fetch them choose and check one.

mod archive;
mod compare;
mod folder;
mod identity;
mod manifest;
mod matrix;
mod pack;
mod pick;
mod qualify;
mod signature;
mod sums;
mod targets;
mod verify;

use std::process::ExitCode;

use clap::Parser;

/// Packs, lists, signs, verifies, picks and compares ninfer's downloads
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Name the archive for this machine's system, card and driver
    Pick(pick::Pick),
    /// Name each file of a release that is changed, missing or unlisted, and a bad signature
    Verify(verify::Verify),
    /// Check that two builds are identical, and explain a difference
    Compare(compare::Compare),
    /// Audit a target's programs, and write its archive and bill of materials
    Pack(pack::Pack),
    /// Write manifest.json and SHA256SUMS for a folder of archives
    Manifest(manifest::List),
    /// Sign manifest.json and SHA256SUMS with a minisign key
    Sign(signature::Sign),
    /// Print the workflow's jobs, from the table of targets
    Matrix(matrix::Matrix),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Pick(command) => command.run(),
        Command::Verify(command) => command.run(),
        Command::Compare(command) => command.run(),
        Command::Pack(command) => command.run(),
        Command::Manifest(command) => command.run(),
        Command::Sign(command) => command.run(),
        Command::Matrix(command) => command.run(),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

//! `compare`: where two builds differ, down to the member, the section and the byte.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::Args;
use ninfer_plan::ArchiveFormat;
use object::{Object, ObjectSection};

use crate::archive::{self, ArchiveFile};
use crate::{folder, signature};

/// Of a text's differing lines, this many are shown.
const MOST_LINES: usize = 8;
/// Bytes shown on each side of a first difference: enough to recognise a path or a date.
const CONTEXT: usize = 24;

#[derive(Args)]
pub(crate) struct Compare {
    /// A release folder, an archive, a program or a cubin
    first: PathBuf,
    /// The same, from another build
    second: PathBuf,
}

/// The lines of an explanation; there are none for equal things.
type Lines = Vec<String>;

impl Compare {
    pub(crate) fn run(self) -> Result<()> {
        let Self { first, second } = &self;
        let lines = if first.is_dir() {
            folders(first, second)?
        } else {
            files(&first.to_string_lossy(), &folder::read(first)?, &folder::read(second)?)
        };
        ensure!(lines.is_empty(), "the builds differ:\n  {}", lines.join("\n  "));
        println!("{} and {} are identical", first.display(), second.display());
        Ok(())
    }
}

fn folders(first: &Path, second: &Path) -> Result<Lines> {
    let mut a = folder::tree(first)?;
    let mut b = folder::tree(second)?;
    // Signatures are salted, and only the key's holder can make them.
    for files in [&mut a, &mut b] {
        files.retain(|name, _| !signature::is_signature(name));
    }
    ensure!(!a.is_empty() || !b.is_empty(), "both folders are empty");
    paired(&a, &b, |name, a, b| Ok(files(name, &folder::read(a)?, &folder::read(b)?)))
}

/// Compares the entries of `a` and `b` that share a name, and puts each explanation under it.
fn paired<T>(
    a: &BTreeMap<String, T>,
    b: &BTreeMap<String, T>,
    explain: impl Fn(&str, &T, &T) -> Result<Lines>,
) -> Result<Lines> {
    let mut lines = Lines::new();
    for name in a.keys().chain(b.keys()).collect::<BTreeSet<_>>() {
        let found = match (a.get(name), b.get(name)) {
            (Some(a), Some(b)) => explain(name, a, b)?,
            (Some(_), None) => vec!["only in the first".into()],
            (None, _) => vec!["only in the second".into()],
        };
        if !found.is_empty() {
            lines.push(name.escape_debug().to_string());
        }
        lines.extend(found.iter().map(|line| format!("  {line}")));
    }
    Ok(lines)
}

fn files(name: &str, a: &[u8], b: &[u8]) -> Lines {
    let Some(format) = ArchiveFormat::of(name).filter(|_| a != b) else { return contents(a, b) };
    let why = match archives(format, a, b) {
        Ok(lines) if !lines.is_empty() => return lines,
        Ok(_) => "the members are equal; their order, times, owners or compression are not".into(),
        Err(error) => format!("one cannot be unpacked: {error:#}"),
    };
    [vec![why], bytes(a, b)].concat()
}

fn archives(format: ArchiveFormat, a: &[u8], b: &[u8]) -> Result<Lines> {
    paired(&archive::read(format, a)?, &archive::read(format, b)?, |_, a: &ArchiveFile, b| {
        let mut lines = Lines::new();
        if a.executable != b.executable {
            lines.push("only one is executable".into());
        }
        lines.extend(contents(&a.bytes, &b.bytes));
        Ok(lines)
    })
}

/// Compares two files as programs if both are, else as texts if both are, else as bytes.
fn contents(a: &[u8], b: &[u8]) -> Lines {
    if a == b {
        return Lines::new();
    }
    if let Ok(lines) = programs(a, b) {
        if lines.is_empty() {
            let why = "the sections are equal; the headers are not".into();
            return [vec![why], bytes(a, b)].concat();
        }
        return lines;
    }
    match (str::from_utf8(a), str::from_utf8(b)) {
        (Ok(a), Ok(b)) => texts(a, b),
        _ => bytes(a, b),
    }
}

/// Compares two ELF or PE files by section.
fn programs(a: &[u8], b: &[u8]) -> Result<Lines> {
    let sections = |program| {
        let mut sections = BTreeMap::<_, Vec<u8>>::new();
        for section in object::File::parse(program)?.sections() {
            let name = format!("section {}", section.name()?);
            sections.entry(name).or_default().extend_from_slice(section.data()?);
        }
        anyhow::Ok(sections)
    };
    paired(&sections(a)?, &sections(b)?, |_, a, b| Ok(bytes(a, b)))
}

fn texts(a: &str, b: &str) -> Lines {
    let pairs = (1..).zip(a.lines().zip(b.lines())).filter(|(_, (a, b))| a != b).take(MOST_LINES);
    let shown = |line: &str| -> String {
        line.trim().chars().take(160).map(|c| if c.is_control() { ' ' } else { c }).collect()
    };
    let mut lines = Lines::new();
    for (number, (a, b)) in pairs {
        lines.push(format!("line {number} < {}", shown(a)));
        lines.push(format!("line {number} > {}", shown(b)));
    }
    if lines.is_empty() { bytes(a.as_bytes(), b.as_bytes()) } else { lines }
}

fn bytes(a: &[u8], b: &[u8]) -> Lines {
    if a == b {
        return Lines::new();
    }
    let mut differing = a.iter().zip(b).enumerate().filter(|(_, (a, b))| a != b);
    let first = differing.next().map_or(a.len().min(b.len()), |(offset, _)| offset);
    let summary = if a.len() == b.len() {
        format!("{} of {} bytes differ", 1 + differing.count(), a.len())
    } else {
        format!("{} bytes against {}", a.len(), b.len())
    };
    let around = |bytes: &[u8]| {
        let range = first.saturating_sub(CONTEXT)..bytes.len().min(first + CONTEXT);
        bytes[range].escape_ascii().to_string()
    };
    vec![
        format!("{summary}, first at {first:#x}"),
        format!("< {}", around(a)),
        format!("> {}", around(b)),
    ]
}

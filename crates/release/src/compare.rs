//! `compare`: where two builds differ, down to the member, the section and the byte.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use object::{Object, ObjectSection};

use crate::archive::{Format, Member};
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
        let (first, second) = (&self.first, &self.second);
        let lines = if first.is_dir() {
            let [mut a, mut b] = [folder::tree(first)?, folder::tree(second)?];
            // Signatures are salted, and only the key's holder can make them.
            for files in [&mut a, &mut b] {
                files.retain(|name, _| !signature::is_signature(name));
            }
            ensure!(!a.is_empty() || !b.is_empty(), "both folders are empty");
            paired(&a, &b, |name, a, b| Ok(files(name, &folder::read(a)?, &folder::read(b)?)))?
        } else {
            files(&first.to_string_lossy(), &folder::read(first)?, &folder::read(second)?)
        };
        ensure!(lines.is_empty(), "the builds differ:\n  {}", lines.join("\n  "));
        println!("{} and {} are identical", first.display(), second.display());
        Ok(())
    }
}

/// Compares the things of one name, and puts each explanation under that name.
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
        lines.extend(found.first().map(|_| name.escape_debug().to_string()));
        lines.extend(found.iter().map(|line| format!("  {line}")));
    }
    Ok(lines)
}

fn files(name: &str, a: &[u8], b: &[u8]) -> Lines {
    let Some(format) = Format::of(name).filter(|_| a != b) else { return contents(a, b) };
    let members = || paired(&format.read(a)?, &format.read(b)?, |_, a, b| Ok(members(a, b)));
    let why = match members() {
        Ok(lines) if !lines.is_empty() => return lines,
        Ok(_) => "the members are equal; their order, times, owners or compression are not".into(),
        Err(error) => format!("one cannot be unpacked: {error:#}"),
    };
    [vec![why], bytes(a, b)].concat()
}

fn members(a: &Member, b: &Member) -> Lines {
    let mode = (a.executable != b.executable).then(|| "only one is executable".into());
    mode.into_iter().chain(contents(&a.bytes, &b.bytes)).collect()
}

fn contents(a: &[u8], b: &[u8]) -> Lines {
    if a == b {
        return Lines::new();
    }
    match (str::from_utf8(a), str::from_utf8(b), programs(a, b)) {
        (_, _, Ok(lines)) if !lines.is_empty() => lines,
        (_, _, Ok(_)) => {
            [vec!["the sections are equal; the headers are not".into()], bytes(a, b)].concat()
        }
        (Ok(a), Ok(b), _) => texts(a, b),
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
    let lines = pairs.flat_map(|(number, (a, b))| {
        [format!("line {number} < {}", shown(a)), format!("line {number} > {}", shown(b))]
    });
    let lines: Lines = lines.collect();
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

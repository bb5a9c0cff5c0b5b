//! What would keep a program from running on a user's machine.

use anyhow::{Result, bail, ensure};
use memchr::memmem;
use object::elf::{DT_RPATH, DT_RUNPATH};
use object::read::elf::{ElfFile64, ProgramHeader};
use object::read::pe::PeFile64;
use object::{Architecture, Endianness, Object};

/// That of RHEL 8 and Debian 10.
const NEWEST_GLIBC: [u32; 2] = [2, 28];

const GLIBC_LIBRARIES: [&str; 6] =
    ["libc.so.6", "libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1", "libutil.so.1"];

/// DLLs that every Windows 10 has. The driver's are not among them: they are opened at run time.
const SYSTEM_DLLS: &str = "advapi32 bcrypt bcryptprimitives combase crypt32 dbghelp gdi32 \
    iphlpapi kernel32 msvcrt ncrypt netapi32 normaliz ntdll ole32 oleaut32 opengl32 pdh \
    powrprof propsys psapi rpcrt4 secur32 shell32 shlwapi ucrtbase user32 userenv version winmm \
    wldap32 ws2_32";

/// Each fault as the rest of a sentence about the program.
pub(super) fn faults(program: &[u8], platform: &str) -> Result<Vec<String>> {
    let mut faults = match platform {
        "linux-x86_64" => linux(program, Architecture::X86_64, "/lib64/ld-linux-x86-64.so.2")?,
        "linux-aarch64" => linux(program, Architecture::Aarch64, "/lib/ld-linux-aarch64.so.1")?,
        "windows-x86_64" => windows(program, Architecture::X86_64)?,
        _ => bail!("there is no audit for that platform"),
    };
    faults.extend(store_path(program).map(|path| format!("names {path}")));
    Ok(faults)
}

fn linux(program: &[u8], machine: Architecture, loader: &str) -> Result<Vec<String>> {
    let file = ElfFile64::<Endianness>::parse(program)?;
    ensure!(file.architecture() == machine, "it is for {:?}", file.architecture());
    let endian = file.endian();
    let mut faults = Vec::new();
    for segment in file.elf_program_headers() {
        if let Some(found) = segment.interpreter(endian, program)?
            && found != loader.as_bytes()
        {
            faults.push(format!("is loaded by {}, not {loader}", found.escape_ascii()));
        }
    }
    for library in libraries(&file)? {
        if !GLIBC_LIBRARIES.contains(&&*library) && !loader.ends_with(&format!("/{library}")) {
            faults.push(format!("needs {library}, which is not part of glibc"));
        }
    }
    let dynamic = file.elf_dynamic_table()?;
    for entry in dynamic.iter().filter(|entry| [DT_RPATH, DT_RUNPATH].contains(&entry.tag)) {
        faults.push(format!("looks for libraries in {}", dynamic.string(entry)?.escape_ascii()));
    }
    let sections = file.elf_section_table();
    if let Some((mut needs, link)) = sections.gnu_verneed(endian, program)? {
        let strings = sections.strings(endian, program, link)?;
        while let Some((_, mut versions)) = needs.next()? {
            while let Some(version) = versions.next()? {
                let name = String::from_utf8_lossy(version.name(endian, strings)?);
                if is_too_new(&name) {
                    faults.push(format!("needs {name}, which glibc 2.28 lacks"));
                }
            }
        }
    }
    Ok(faults)
}

/// A version without a number, such as `GLIBC_ABI_DT_RELR`, is either newer than 2.28 or private.
fn is_too_new(version: &str) -> bool {
    version.strip_prefix("GLIBC_").is_some_and(|number| {
        let parts: Result<Vec<u32>, _> = number.split('.').map(str::parse).collect();
        !parts.is_ok_and(|parts| parts[..] <= NEWEST_GLIBC[..])
    })
}

fn windows(program: &[u8], machine: Architecture) -> Result<Vec<String>> {
    let file = PeFile64::parse(program)?;
    ensure!(file.architecture() == machine, "it is for {:?}", file.architecture());
    let is_system = |dll: &str| {
        let dll = dll.to_ascii_lowercase();
        let stem = dll.trim_end_matches(".dll");
        stem.starts_with("api-ms-win-") || SYSTEM_DLLS.split(' ').any(|known| known == stem)
    };
    let foreign = libraries(&file)?.into_iter().filter(|dll| !is_system(dll));
    Ok(foreign.map(|dll| format!("imports {dll}, which is not part of Windows")).collect())
}

fn libraries<'a>(file: &impl Object<'a>) -> Result<Vec<String>> {
    file.import_libraries()?.map(|it| Ok(it?.name().escape_ascii().to_string())).collect()
}

/// The first path in the Nix store. It must have a hash, because the bare name of the store
/// is in `ninfer-release` itself.
fn store_path(program: &[u8]) -> Option<String> {
    const HASH_LENGTH: usize = 32;
    let prefix = "/nix/store/";
    memmem::find_iter(program, prefix).find_map(|start| {
        let (hash, name) = program[start + prefix.len()..].split_at_checked(HASH_LENGTH)?;
        let is_path = hash.iter().all(u8::is_ascii_alphanumeric) && name.starts_with(b"-");
        let path = program[start..].iter().take(120).take_while(|byte| byte.is_ascii_graphic());
        is_path.then(|| path.map(|byte| char::from(*byte)).collect())
    })
}

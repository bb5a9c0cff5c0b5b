//! Minimal ELF and PE files, with only the parts that the audit reads.

/// Little-endian numbers, each with its width in bytes.
fn fields(numbers: &[(usize, usize)]) -> Vec<u8> {
    numbers.iter().flat_map(|&(number, width)| number.to_le_bytes()[..width].to_vec()).collect()
}

pub(crate) struct Elf<'a> {
    pub(crate) loader: &'a str,
    pub(crate) library: &'a str,
    pub(crate) version: &'a str,
    pub(crate) runpath: Option<&'a str>,
    pub(crate) data: &'a str,
}

impl Elf<'_> {
    pub(crate) const PORTABLE: Elf<'static> = Elf {
        loader: "/lib64/ld-linux-x86-64.so.2",
        library: "libc.so.6",
        version: "GLIBC_2.28",
        runpath: None,
        data: "",
    };

    pub(crate) fn bytes(&self) -> Vec<u8> {
        const DT_NEEDED: usize = 1;
        const DT_RUNPATH: usize = 29;
        const SHT_PROGBITS: usize = 1;
        const SHT_STRTAB: usize = 3;
        const SHT_DYNAMIC: usize = 6;
        const SHT_GNU_VERNEED: usize = 0x6fff_fffe;
        /// The file's header, and the one program header, which names the loader.
        const HEADERS: usize = 64 + 56;
        let mut strings = String::from("\0");
        let mut intern = |text: &str| {
            strings += &format!("{text}\0");
            strings.len() - text.len() - 1
        };
        let loader = intern(self.loader);
        let library = intern(self.library);
        let version = intern(self.version);
        let runpath = self.runpath.map_or([(0, 8); 2], |path| [(DT_RUNPATH, 8), (intern(path), 8)]);
        let names = [".dynstr", ".dynamic", ".gnu.version_r", ".rodata"].map(intern);

        let dynamic = fields(&[[(DT_NEEDED, 8), (library, 8)], runpath, [(0, 8); 2]].concat());
        let needed_library = fields(&[(1, 2), (1, 2), (library, 4), (16, 4), (0, 4)]);
        let needed_version = fields(&[(0, 4), (0, 2), (2, 2), (version, 4), (0, 4)]);
        let sections = [
            (SHT_STRTAB, strings.into_bytes()),
            (SHT_DYNAMIC, dynamic),
            (SHT_GNU_VERNEED, [needed_library, needed_version].concat()),
            (SHT_PROGBITS, self.data.into()),
        ];
        let mut body = Vec::new();
        // The table of sections starts with an empty entry.
        let mut table = vec![0; 64];
        for (name, (kind, bytes)) in names.into_iter().zip(sections) {
            table.extend(fields(&[
                (name, 4),
                (kind, 4),
                (0, 8),
                (0, 8),
                (HEADERS + body.len(), 8),
            ]));
            table.extend(fields(&[(bytes.len(), 8), (1, 4), (1, 4), (8, 8), (0, 8)]));
            body.extend(bytes);
            body.resize(body.len().next_multiple_of(8), 0);
        }
        let length = self.loader.len() + 1;
        [
            b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec(),
            fields(&[(3, 2), (62, 2), (1, 4), (0, 8), (64, 8), (HEADERS + body.len(), 8), (0, 4)]),
            fields(&[(64, 2), (56, 2), (1, 2), (64, 2), (5, 2), (1, 2)]),
            fields(&[(3, 4), (4, 4), (HEADERS + loader, 8), (0, 8), (0, 8)]),
            fields(&[(length, 8), (length, 8), (1, 8)]),
            body,
            table,
        ]
        .concat()
    }
}

/// One section, `.rdata`, with an import of `dll` and then `data`.
pub(crate) fn pe(dll: &str, data: &str) -> Vec<u8> {
    const SECTION: usize = 0x200;
    let mut section = fields(&[(SECTION + 40, 4), (0, 8), (SECTION + 48, 4), (SECTION + 40, 4)]);
    section.resize(48, 0);
    section.extend(format!("{dll}\0{data}").bytes());

    let mut file = vec![0; SECTION];
    let mut put = |at: usize, bytes: &[u8]| file[at..][..bytes.len()].copy_from_slice(bytes);
    put(0, b"MZ");
    put(0x3c, &[0x40]);
    put(0x40, b"PE\0\0\x64\x86\x01\0");
    put(0x54, &fields(&[(240, 2), (0x22, 2), (0x20b, 2)]));
    put(0x58 + 108, &fields(&[(16, 4), (0, 8), (SECTION, 4), (40, 4)]));
    put(0x58 + 240, b".rdata");
    put(0x58 + 248, &fields(&[(section.len(), 4), (SECTION, 4), (section.len(), 4), (SECTION, 4)]));
    [file, section].concat()
}

//! `compare`.

use std::fs;

use crate::programs::{Elf, pe};
use crate::{CPU, Checkout, SM86, WINDOWS, archive};

fn built_once(target: &str) -> Checkout {
    let checkout = Checkout::new();
    checkout.build(target).pack(target).succeeded();
    fs::rename(checkout.path("out"), checkout.path("first")).unwrap();
    checkout
}

#[test]
fn a_difference_is_traced_to_its_member_section_and_bytes() {
    let checkout = built_once(SM86);
    checkout.pack(SM86).succeeded();
    checkout.write("out/SHA256SUMS.minisig", "");
    checkout.run("compare first out").succeeded();

    checkout.write("bin/ninfer-serve", Elf { data: "ninfer-/tmp/", ..Elf::PORTABLE }.bytes());
    checkout.write("LICENSE", "Apache 2");
    checkout.write("manual/extra", "");
    checkout.pack(SM86).succeeded();
    let top = format!("    ninfer-1.2.3-{SM86}");
    checkout.run("compare first out").refused(&[&format!(
        "the builds differ:
  {}
{top}/LICENSE
      line 1 < Apache
      line 1 > Apache 2
{top}/bin/ninfer-serve
      section .rodata
        5 of 12 bytes differ, first at 0x7
        < ninfer-serve
        > ninfer-/tmp/
{top}/share/extra
      only in the second
",
        archive(SM86)
    )]);
}

#[test]
fn a_windows_programs_sections_and_time_stamp_are_told_apart() {
    let checkout = built_once(WINDOWS);
    checkout.write("bin/ninfer-serve.exe", pe("KERNEL32.dll", "longer than it was"));
    let mut stamped = checkout.read("bin/ninfer-release.exe");
    stamped[0x48] = 1;
    checkout.write("bin/ninfer-release.exe", stamped);
    checkout.pack(WINDOWS).succeeded();
    let causes = ["serve.exe\n      section .rdata", "the headers are not", "first at 0x48"];
    checkout.run("compare first out").refused(&causes);
}

#[test]
fn damage_and_absence_are_differences() {
    let checkout = built_once(CPU);
    let first = format!("first/{}", archive(CPU));
    checkout.write("cut.tar.xz", &checkout.read(&first)[..99]);
    checkout
        .run(&format!("compare {first} cut.tar.xz"))
        .refused(&["cannot be unpacked", "against 99"]);
    fs::create_dir(checkout.path("out")).unwrap();
    checkout.run("compare first out").refused(&["only in the first"]);
    checkout.run("compare out out").refused(&["both folders are empty"]);
}

//! A release in the first format must stay readable. Its files are kept as they were written and
//! signed: never make them again.

use std::fs;

use crate::Checkout;

const KEY: &str = "RWRbqDH8BaDXOnjpJf6kqFRV5SvO+MtccOOZ+/bOP0LCerVeE3e7cA3R";

/// Its `out` has the signed lists of three archives, and one of those archives.
fn with_kept_release() -> Checkout {
    let checkout = Checkout::new();
    for entry in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/format-1")).unwrap()
    {
        let entry = entry.unwrap();
        let name = format!("out/{}", entry.file_name().display());
        checkout.write(&name, fs::read(entry.path()).unwrap());
    }
    checkout
}

#[test]
fn it_verifies() {
    with_kept_release().run(&format!("verify out --key {KEY} --ignore-missing")).succeeded();
}

#[test]
fn its_archives_are_picked() {
    let checkout = with_kept_release();
    for (card, row, is_qualified) in
        [("8.9", "sm86", true), ("8.6 --driver 550", "sm86-cuda12", false), ("none", "cpu", false)]
    {
        let picked = checkout.run(&format!("pick out --platform linux-x86_64 --card {card}"));
        assert_eq!(picked.stdout, format!("ninfer-0.1.0-{row}-linux-x86_64.tar.xz\n"));
        assert_eq!(!picked.stderr.contains("no self-test"), is_qualified, "{picked:?}");
    }
}

#[test]
fn its_archive_is_listed_as_it_was() {
    let checkout = with_kept_release();
    let listed = || checkout.json("out/manifest.json")["assets"][0].take();
    let before = listed();
    checkout.write("out/ninfer-0.1.0-cpu-linux-x86_64.cdx.json", "{}");
    checkout.run("manifest out --commit abc").succeeded();
    assert_eq!(listed(), before);
}

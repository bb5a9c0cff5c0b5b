//! The plan for every target under every set of features.

use std::fmt::Write;

use insta::assert_snapshot;
use ninfer_plan::{Error, LinkMode, NativeLibrary, Plan, Platform, Request, Table};

const TARGETS: [&str; 18] = [
    "x86_64-unknown-linux-gnu",
    "aarch64-unknown-linux-gnu",
    "x86_64-unknown-linux-musl",
    "x86_64-pc-windows-msvc",
    "i686-pc-windows-msvc",
    "aarch64-pc-windows-msvc",
    "x86_64-pc-windows-gnu",
    "i686-pc-windows-gnu",
    "x86_64-apple-darwin",
    "aarch64-apple-darwin",
    "aarch64-apple-ios",
    "aarch64-apple-ios-sim",
    "x86_64-apple-ios",
    "aarch64-linux-android",
    "armv7-linux-androideabi",
    "aarch64-pc-windows-gnullvm",
    "riscv64gc-unknown-linux-gnu",
    "x86_64-unknown-freebsd",
];

/// A table of its own, so that a new row in the real one changes no snapshot.
fn table() -> Table {
    let row = |sm| format!("[sm{sm}]\nplatforms = []\nsm = '{sm}'\ncuda = '13.1'\n");
    Table::parse(&["120a", "86", "90a"].map(row).concat()).unwrap()
}

fn request<'a>(target: &'a str, features: &'a [&'a str]) -> Request<'a> {
    Request {
        version: "1.2.3",
        target,
        features,
        sm: Some("90a"),
        out_dir: "OUT",
        ..Request::default()
    }
}

fn show(request: &Request<'_>) -> String {
    match Plan::new(request, &table()) {
        Ok(plan) => {
            let libraries: Vec<_> = plan.libraries.iter().map(|it| it.pkg_config).collect();
            let mut line = format!("{}, {:?} {libraries:?}", plan.asset, plan.link_mode);
            plan.link_libs.iter().for_each(|library| write!(line, " -l{library}").unwrap());
            plan.link_args.iter().for_each(|flag| write!(line, " {flag}").unwrap());
            if let Some(kernels) = plan.kernels {
                write!(line, ", {:?} in {}", kernels.origin, kernels.folder).unwrap();
            }
            line
        }
        Err(error) => format!("error: {error}"),
    }
}

#[test]
fn targets_by_features() {
    let sets: [&[&str]; 12] = [
        &[],
        &["dynamic-link"],
        &["static-link"],
        &["static-link", "dynamic-link"],
        &["dynamic-link", "media"],
        &["static-link", "media"],
        &["cuda"],
        &["opencl"],
        &["vulkan"],
        &["opengl"],
        &["metal"],
        &["coreml"],
    ];
    let mut text = String::new();
    for target in TARGETS {
        writeln!(text, "[{target}]").unwrap();
        // A refused target is refused whatever the features, so one line says it all.
        let count = if Platform::parse(target).is_ok() { sets.len() } else { 1 };
        for features in &sets[..count] {
            writeln!(text, "  {features:?}: {}", show(&request(target, features))).unwrap();
        }
    }
    assert_snapshot!(text);
}

#[test]
fn where_kernels_come_from() {
    let sets: [&[&str]; 4] = [&[], &["prebuilt-kernels"], &["cuda"], &["cuda", "prebuilt-kernels"]];
    let mut text = String::new();
    for features in sets {
        for sm in [None, Some("86"), Some("sm_120a"), Some("90"), Some("75"), Some("native")] {
            for (nvcc, kernel_dir) in [(None, None), (Some("/cuda/bin/nvcc"), Some("DIR"))] {
                let request = Request { sm, nvcc, kernel_dir, ..request(TARGETS[0], features) };
                if features.contains(&"cuda") || sm == Some("86") {
                    writeln!(text, "{features:?} {sm:?} {kernel_dir:?}: {}", show(&request))
                        .unwrap();
                }
            }
        }
    }
    assert_snapshot!(text);
}

#[test]
fn a_static_cxx_library_brings_its_runtime_and_whole_archives() {
    let library = NativeLibrary { cxx: true, whole_archives: &["codecs"], ..NativeLibrary::FFMPEG };
    let mut text = String::new();
    for target in TARGETS {
        let Ok(platform) = Platform::parse(target) else { continue };
        assert!(library.link_libs(LinkMode::Dynamic, platform).is_empty());
        writeln!(text, "{target}: {:?}", library.link_libs(LinkMode::Static, platform)).unwrap();
    }
    assert_snapshot!(text);
}

#[test]
fn shared_libraries_must_be_there_and_new_enough() {
    let mut text = String::new();
    let curl = [None, Some("7.81.0"), Some("7.84.9"), Some("7.85.0"), Some("8.5.0-DEV"), Some("x")];
    let ffmpeg = [None, Some("58.134.100"), Some("59.37.100"), Some("62.11.100")];
    for (library, versions) in [(NativeLibrary::CURL, &curl[..]), (NativeLibrary::FFMPEG, &ffmpeg)]
    {
        for version in versions {
            let result = library.check_shared(*version).map_err(|error| error.to_string());
            writeln!(text, "{} {version:?}: {result:?}", library.pkg_config).unwrap();
        }
    }
    assert_snapshot!(text);
}

#[test]
fn every_row_of_the_real_table_has_a_plan_on_each_of_its_platforms() -> Result<(), Error> {
    let table = Table::parse(include_str!("../../../nix/targets.toml"))?;
    for (name, row) in table.rows() {
        let sm = row.sm.as_ref().map(ToString::to_string);
        let features: &[&str] = if sm.is_some() { &["cuda"] } else { &[] };
        let driver = if name.ends_with("-cuda12") { 550 } else { 580 };
        assert_eq!(row.oldest_driver(), sm.as_ref().map(|_| driver), "{name}");
        for platform in &row.platforms {
            let named =
                |target: &&str| Platform::parse(target).is_ok_and(|it| it.name() == platform);
            let target = TARGETS.into_iter().find(named).expect("a known platform");
            let request = Request { sm: sm.as_deref(), ..request(target, features) };
            let asset = Plan::new(&request, &table)?.asset;
            let card = name.trim_end_matches("-cuda12");
            assert!(asset.starts_with(&format!("ninfer-1.2.3-{card}-{platform}.")), "{asset}");
        }
    }
    Ok(())
}

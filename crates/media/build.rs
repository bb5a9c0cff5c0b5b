//! Tells the crate where its FFmpeg keeps a stream's side data, which moved in 6.1.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(coded_side_data)");
    if std::env::var("DEP_FFMPEG_FFMPEG_6_1").is_ok_and(|value| value == "true") {
        println!("cargo::rustc-cfg=coded_side_data");
    }
}

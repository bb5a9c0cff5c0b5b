//! The shape of what `doctor` prints.

use crate::Home;

#[test]
fn doctor_describes_the_build_and_the_chosen_path() {
    let report = Home::new().compute("doctor --json --cpu-isa portable").json();
    assert_eq!(report["build"]["version"], env!("CARGO_PKG_VERSION"));
    assert!(report["cpu"]["isas"].as_array().unwrap().contains(&"portable".into()));
    assert!(report["backend"]["description"].as_str().unwrap().contains("portable"), "{report}");
}

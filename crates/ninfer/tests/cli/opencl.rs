//! Choosing an OpenCL device, with whatever devices this machine has and with none.

use crate::{Home, words};

#[test]
#[cfg(target_os = "linux")]
fn without_a_platform_the_error_says_what_to_install() {
    let home = Home::new();
    home.write("vendors/none", "");
    let mut command = home.command(&words("TINY --prompt a --backend opencl"));
    command.env("OCL_ICD_VENDORS", "vendors/").env_remove("OCL_ICD_FILENAMES");
    crate::RunOutput::from(command.output().unwrap()).refused("intel-opencl-icd");
}

#[test]
fn device_numbers_are_those_of_doctor_and_auto_takes_no_processor() {
    let home = Home::new();
    let report = home.run("doctor --json").json();
    let Some(devices) = report["opencl"]["devices"].as_array() else {
        assert!(report["opencl"]["error"].as_str().unwrap().contains("install"), "{report}");
        return eprintln!("skipped: there is no OpenCL device");
    };
    if devices.iter().all(|device| device["gpu"] == false) {
        assert!(!report["backend"].to_string().contains("opencl"), "{report}");
    }
    let first = devices[0]["name"].as_str().unwrap();
    let chosen = home.run("doctor --json --backend opencl --device 0").succeeded().json();
    assert!(chosen["backend"]["description"].as_str().unwrap().contains(first), "{chosen}");
    let past = format!("TINY --prompt a --backend opencl --device {}", devices.len());
    home.run(&past).refused(&format!("choose from 0 ({first})"));
}

//! Vulkan, Metal and OpenGL, with whatever devices this machine has and with none.

use ninfer_wgpu::Api;
use serde_json::Value;

use crate::{Home, RunOutput, checkpoint, words};

/// The name of this system's best API, if it has a device.
fn api_with_a_device(home: &Home) -> Option<(&'static str, Vec<Value>)> {
    let api = Api::BUILT[0].name();
    let report = home.compute("doctor --json").json();
    let devices = report[api]["devices"].as_array().cloned();
    if devices.is_none() {
        eprintln!("skipped: {}", report[api]["error"]);
    }
    Some((api, devices?))
}

#[test]
fn doctor_lists_each_apis_devices_or_says_why_there_are_none() {
    let home = Home::new();
    let report = home.compute("doctor --json").json();
    let text = home.compute("doctor").stdout;
    for api in [Api::Vulkan, Api::Metal, Api::OpenGl] {
        let found = &report[api.name()];
        let words = found["devices"][0]["name"].as_str().or(found["error"].as_str()).unwrap();
        let line = text.lines().find(|line| line.starts_with(api.name())).unwrap();
        assert!(line.contains(words.lines().next().unwrap()), "{line}");
    }
    assert!(report["auto"].is_null(), "a back end was named: {report}");
}

#[test]
fn an_api_that_is_named_and_absent_is_never_replaced() {
    let home = Home::new();
    let foreign = if Api::BUILT.contains(&Api::Metal) { "vulkan" } else { "metal" };
    let cause = home.compute("doctor --json").json()[foreign]["error"].take();
    home.run(&format!("TINY --prompt a --backend {foreign}")).refused(cause.as_str().unwrap());
}

#[test]
#[cfg(not(feature = "cuda"))]
fn auto_takes_no_software_device_and_lets_no_driver_print() {
    let home = Home::new();
    assert_eq!(home.run("doctor --json --threads 1").json()["auto"]["backend"], "cpu");
    let report = home.run("doctor --json").succeeded().json();
    let devices = |api: &str| report[api]["devices"].as_array().cloned().unwrap_or_default();
    let all = ["vulkan", "metal", "opengl", "opencl"].map(devices).concat();
    if !all.iter().all(|device| device["kind"] == "software" || device["gpu"] == false) {
        return eprintln!("skipped: this machine has a GPU");
    }
    assert_eq!(report["auto"]["reason"], "cpu, since no GPU was found");
    assert!(report["backend"]["description"].as_str().unwrap().starts_with("cpu"), "{report}");
    let mut command = home.command(&words("inspect TINY"));
    let output = command.env("VK_LOADER_DEBUG", "all").output().unwrap();
    assert_eq!(RunOutput::from(output).succeeded().stderr, "");
}

#[test]
fn a_helper_lists_the_devices_that_doctor_does() {
    let home = Home::new();
    let Some((api, devices)) = api_with_a_device(&home) else { return };
    let mut helper = home.command(&["--internal-gpu-helper", api]).spawn().unwrap();
    // It works only for as long as its asker holds this.
    let _asker = helper.stdin.take();
    let stdout = RunOutput::from(helper.wait_with_output().unwrap()).succeeded().stdout;
    let answer: Value =
        serde_json::from_str(stdout.split_once("ninfer-answer ").unwrap().1).unwrap();
    assert_eq!(answer.as_array().unwrap().len(), devices.len());
    assert_eq!(answer[0]["name"], devices[0]["name"]);
}

#[test]
fn device_numbers_are_those_of_doctor() {
    let home = Home::new();
    let Some((api, devices)) = api_with_a_device(&home) else { return };
    let first = devices[0]["name"].as_str().unwrap();
    let chosen = home.run(&format!("doctor --json --backend {api} --device 0")).succeeded().json();
    assert!(chosen["backend"]["description"].as_str().unwrap().contains(first), "{chosen}");
    home.run(&format!("TINY --prompt a --backend {api} --device {}", devices.len())).refused(first);
}

#[test]
fn a_model_that_is_split_between_gpus_or_with_the_processor_says_what_the_whole_one_does() {
    let home = Home::new();
    let Some((api, _)) = api_with_a_device(&home) else { return };
    let model = checkpoint("llama");
    let run = |command: &[&str], flags: &str| {
        let flags =
            format!("--backend {api} --threads 1 --max-context 4096 --prefill-chunk 128{flags}");
        home.feed(&[command, &words(&flags)].concat(), "").succeeded()
    };
    let plan = |flags: &str| run(&["inspect", &model, "--json"], flags).json()["placement"].take();
    let reply = |flags: &str| {
        let request = words("--prompt Hello --greedy --max-new 12 --spec none --print-token-ids");
        run(&[&[model.as_str()], &request[..]].concat(), flags)
    };

    let too_little = plan("")["devices"][0]["bytes"].as_u64().unwrap() / 1024 - 64;
    let capped = format!(" --gpu-memory {too_little}KiB");
    let overflowed = plan(&capped);
    assert_eq!([&overflowed["host"]["layers"], &overflowed["devices"][0]["layers"]], [1, 1]);
    assert_eq!(plan(" --device 0,0")["devices"].as_array().unwrap().len(), 2);

    let [whole, on_two, with_processor] = ["", " --device 0,0", &capped].map(reply);
    assert!(with_processor.stderr.contains("1 of 2 layers, which the processor runs"));
    assert!(whole.replies()[0].len() > 1, "{whole:#?}");
    assert_eq!([on_two.replies(), with_processor.replies()], [whole.replies(), whole.replies()]);
}

use std::fs;

use ninfer_fetch::DownloadStage;

use crate::mock::{Fault, etag};
use crate::{CHECKPOINT, Scene, WEIGHT_BYTES, assert_fails, content, id, names_in};

fn with_faults(faults: &[Fault]) -> Scene {
    let scene = Scene::new(&["m.gguf"]);
    scene.mock.state().faults.extend(faults.iter().cloned());
    scene
}

#[track_caller]
fn assert_arrives(scene: &Scene, starts: &[usize]) {
    assert_eq!(fs::read(scene.open("").unwrap()).unwrap(), content("m.gguf"));
    assert_eq!(scene.mock.downloads(), starts);
}

#[test]
fn passing_faults_are_retried_from_where_they_struck() {
    let mut faults = vec![Fault::CutAfter(100); 6];
    faults.extend([Fault::Status(503), Fault::Status(429)]);
    assert_arrives(&with_faults(&faults), &[0, 100, 200, 300, 400, 500, 600, 600, 600]);
}

#[test]
fn a_server_that_cannot_resume_starts_again() {
    assert_arrives(&with_faults(&[Fault::CutAfter(100), Fault::IgnoreRange]), &[0, 100, 0]);
    assert_arrives(&with_faults(&[Fault::CutAfter(100), Fault::Status(416)]), &[0, 100, 0]);
}

#[test]
fn a_later_run_resumes_and_reports_its_progress() {
    let mut faults = vec![Fault::Status(500); 5];
    faults[0] = Fault::CutAfter(100);
    let scene = with_faults(&faults);
    assert_fails(scene.open(""), "HTTP 500");
    assert!(!scene.snapshot().exists() && scene.hub().cached(&id("")).is_none());

    let mut seen = Vec::new();
    let report =
        &mut |p: ninfer_fetch::Progress| seen.push((p.file.to_owned(), p.stage, p.done, p.total));
    scene.hub().open(&id(""), report).unwrap();
    let size = WEIGHT_BYTES as u64;
    assert_eq!(seen.first(), Some(&("m.gguf".into(), DownloadStage::Downloading, 100, Some(size))));
    assert_eq!(seen.last(), Some(&("m.gguf".into(), DownloadStage::Verifying, size, Some(size))));
}

#[test]
fn a_stalled_download_times_out() {
    let scene = with_faults(&[Fault::StallAfter(0)]);
    let hub =
        scene.hub_with(&[("HF_HUB_DOWNLOAD_TIMEOUT", "1"), ("HF_HUB_ETAG_TIMEOUT", "1500000000")]);
    hub.unwrap().open(&id(""), &mut |_| {}).unwrap();
    assert_arrives(&scene, &[0, 0]);
}

#[test]
fn wrong_bytes_are_discarded() {
    for (fault, words) in [(Fault::Corrupt, "SHA-256"), (Fault::TooLong, "in place of 100000")] {
        let scene = with_faults(&[fault]);
        assert_fails(scene.open(""), words);
        assert!(names_in(&scene.path("blobs")).is_empty() && !scene.snapshot().exists());
    }
}

#[test]
fn a_download_that_gets_no_byte_leaves_no_file() {
    let scene = with_faults(&[Fault::Status(404)]);
    assert_fails(scene.open(""), "404");
    assert_eq!(names_in(&scene.path("blobs")), [""; 0]);
}

#[test]
fn what_an_earlier_run_left_is_checked() {
    let whole = content("m.gguf");
    let leftovers: [(&[u8], &[usize]); 3] =
        [(b"junk", &[4, 0]), (&whole.repeat(2), &[0]), (&whole, &[])];
    for (leftover, starts) in leftovers {
        let scene = with_faults(&[]);
        fs::create_dir_all(scene.path("blobs")).unwrap();
        fs::write(scene.path("blobs").join(etag(&whole) + ".incomplete"), leftover).unwrap();
        assert_arrives(&scene, starts);
    }
}

#[test]
fn refusals_say_what_to_do_at_once() {
    for (status, words) in
        [(401, "set HF_TOKEN"), (403, "accept its terms"), (404, "check the name")]
    {
        let scene = with_faults(&[]);
        scene.mock.state().refusal = Some(status);
        assert_fails(scene.open(""), words);
        assert_eq!(scene.mock.state().requests.len(), 1);
    }
}

#[test]
fn the_token_goes_to_the_hub_alone() {
    for (variables, token) in [(&[][..], "saved"), (&[("HF_TOKEN", "given")], "given")] {
        let scene = Scene::new(&CHECKPOINT);
        fs::write(scene.home.path().join("token"), "saved\r\n").unwrap();
        scene.hub_with(variables).unwrap().open(&id(""), &mut |_| {}).unwrap();
        assert_eq!(scene.mock.downloads(), [0]);
        for request in &scene.mock.state().requests {
            assert_eq!(request.token.as_deref(), (!request.to_cdn).then_some(token), "{request:?}");
        }
    }
    assert_fails(with_faults(&[]).hub_with(&[("HF_TOKEN", "a\r\nX-Other: b")]), "one word");
}

#[test]
fn only_http_is_followed() {
    let scene = with_faults(&[]);
    let url = scene.mock.cdn.replace("http", "ftp");
    scene.mock.state().faults.push_back(Fault::RedirectTo(url.clone()));
    assert_fails(scene.open(""), "\"ftp\"");
    assert_fails(scene.hub_with(&[("HF_ENDPOINT", &url)]), "HF_ENDPOINT must start with");
}

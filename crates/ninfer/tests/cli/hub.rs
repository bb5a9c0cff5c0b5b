//! Models on the hub: choosing, judging before a download, `list` and `rm`.

#[path = "../../../fetch/tests/suite/mock.rs"]
#[expect(dead_code, reason = "its faults are for the tests of transfers")]
mod mock;

use std::fs;

use serde_json::Value;

use self::mock::MockHub;
use crate::{Home, RunOutput, checkpoint, words};

const ASK: &str = "--prompt hi --max-new 1 --backend cpu --threads 1";
/// Far more than any header of the test data.
const PADDING: usize = 1 << 20;

/// The repository `owner/model`, and a user who has nothing yet.
struct Scene {
    mock: MockHub,
    home: Home,
}

impl Scene {
    fn new<T: Into<String>>(files: impl IntoIterator<Item = (T, Vec<u8>)>) -> Self {
        let files = files.into_iter().map(|(name, bytes)| (name.into(), bytes)).collect();
        Self { mock: MockHub::start(files), home: Home::new() }
    }

    fn of_checkpoint(name: &str) -> Self {
        Self::new(fs::read_dir(checkpoint(name)).unwrap().map(|entry| {
            let entry = entry.unwrap();
            (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap())
        }))
    }

    fn run(&self, line: &str) -> RunOutput {
        self.mock.state().requests.clear();
        let mut command = self.home.command(&words(line));
        command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", &self.mock.endpoint);
        command.env("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1").env("no_proxy", "127.0.0.1");
        for variable in ["HOME", "USERPROFILE", "OLLAMA_MODELS", "TMPDIR"] {
            command.env(variable, self.home.0.path());
        }
        command.output().unwrap().into()
    }

    /// Whether the last run asked only for ranges that end near the start, and left nothing behind.
    fn fetched_only_headers(&self) -> bool {
        let requests = &self.mock.state().requests;
        let mut large = requests.iter().filter(|request| request.to_cdn);
        large.all(|it| it.until.is_some_and(|until| until - it.from <= 128 << 10))
            && fs::read_dir(self.home.0.path()).unwrap().next().is_none()
    }

    fn listed(&self) -> Vec<Value> {
        let all = self.run("list --json --backend cpu").succeeded().json();
        // This machine may have Ollama's service, whose store is in a fixed place.
        all.as_array().unwrap().iter().filter(|it| it["source"] != "ollama").cloned().collect()
    }
}

fn data(name: &str) -> Vec<u8> {
    fs::read(checkpoint(&format!("../{name}"))).unwrap()
}

/// A model's file, made larger by bytes that no tensor has.
fn padded(extra: usize) -> Vec<u8> {
    [data("gguf/qwen3.gguf"), vec![0; extra]].concat()
}

fn replaced(bytes: &[u8], old: &[u8], new: &[u8]) -> Vec<u8> {
    let at = bytes.windows(old.len()).position(|window| window == old).unwrap();
    [&bytes[..at], new, &bytes[at + old.len()..]].concat()
}

#[test]
fn inspect_tells_from_headers_what_it_tells_from_the_files() {
    let gguf = |name: &str| (format!("{name}.gguf"), data(&format!("gguf/{name}.gguf")));
    let container = |name: &str| Scene::new([("m.ninfer", data(&format!("ninfer/{name}.ninfer")))]);
    for scene in [
        Scene::new([gguf("llama")]),
        Scene::new([gguf("qwen3.5-moe")]),
        Scene::new([gguf("qwen3.5-vision"), gguf("mmproj-qwen3.5-vision")]),
        Scene::of_checkpoint("qwen3.5-vision"),
        Scene::of_checkpoint("qwen3.5-moe"),
        container("llama.gguf.nvfp4"),
        container("qwen3.5-vision.checkpoint.fp8"),
    ] {
        let from_headers =
            scene.run("inspect hf:owner/model --json --backend cpu").succeeded().json();
        assert!(scene.fetched_only_headers(), "{:#?}", scene.mock.state().requests);
        scene.run("pull hf:owner/model").succeeded();
        assert_eq!(
            scene.run("inspect hf:owner/model --json --backend cpu").succeeded().json(),
            from_headers
        );
        assert!(scene.mock.state().requests.is_empty());
    }
}

#[test]
fn the_hub_is_not_asked_on_behalf_of_a_wrong_device() {
    let scene = Scene::new([("m.gguf", padded(0))]);
    scene.run(&format!("hf:owner/model {ASK} --device 1")).refused("--device");
    assert!(scene.mock.state().requests.is_empty());
}

#[test]
fn what_cannot_run_is_refused_before_its_weights_are_fetched() {
    let foreign = Scene::of_checkpoint("qwen3");
    let config = replaced(&data("checkpoints/qwen3/config.json"), b"\"qwen3\"", b"\"t5\"");
    foreign.mock.state().files.insert("config.json".into(), config);
    let unknown = Scene::new([("m.gguf", replaced(&padded(PADDING), b"qwen3", b"rwkv9"))]);
    let cut = Scene::new([("m.gguf", padded(0)[..200_000].to_vec())]);
    for (scene, cause) in [
        (foreign, "hf:owner/model/config.json: "),
        (unknown, "rwkv9"),
        (cut, "hf:owner/model/m.gguf: the file is cut short"),
    ] {
        for line in [format!("hf:owner/model {ASK}"), "pull hf:owner/model".into()] {
            scene.run(&line).refused(cause);
            assert!(scene.fetched_only_headers());
        }
    }

    let scene = Scene::new([("m.gguf", padded(PADDING))]);
    scene.mock.state().claimed.insert("m.gguf".into(), 1 << 60);
    scene.run("pull hf:owner/model").refused("MiB more on the disk");
    assert!(scene.fetched_only_headers());
}

#[test]
fn the_best_quantisation_that_fits_is_taken_and_then_kept() {
    let too_new = replaced(&padded(96), b"GGUF\x03", b"GGUF\x09");
    let scene = Scene::new([
        ("m-Q2_K.gguf", padded(0)),
        ("m-UD-Q4_K_XL.gguf", padded(32)),
        ("m-Q5_K_M.gguf", too_new),
        ("Q8_0/m-Q8_0.gguf", padded(128)),
        ("m-BF16.gguf", padded(160)),
    ]);
    scene.mock.state().claimed.insert("Q8_0/m-Q8_0.gguf".into(), 1 << 50);
    let first = scene.run(&format!("hf.co/owner/model {ASK}")).succeeded();
    assert!(first.stderr.contains("passing over hf:owner/model:Q5_K_M"), "{first:#?}");
    let taken = first.said("taking hf:owner/model:UD-Q4_K_XL (");
    assert!(taken[0].contains("the best of 5 quantisations that fits in the "), "{first:#?}");

    // Now a better one would fit.
    scene.mock.state().claimed.clear();
    scene.run(&format!("hf:owner/model {ASK}")).succeeded();
    assert!(scene.mock.state().requests.is_empty());
    scene.mock.state().commit = "b".repeat(40);
    assert!(scene.run("pull hf:owner/model").succeeded().stdout.ends_with("XL.gguf\n"));

    scene.run("pull hf:owner/model:q2_k").succeeded();
    let of_two = scene.run(&format!("hf:owner/model {ASK}")).succeeded();
    assert!(
        of_two.said("taking hf:owner/model:UD-Q4_K_XL")[0].contains("2 quantisations in the cache")
    );
    assert!(scene.mock.state().requests.is_empty());
    scene.run("pull hf:owner/model:Q3_K_S").refused("name one of these:\n  hf:owner/model:Q8_0\n");
}

#[test]
fn a_damaged_copy_names_the_command_that_repairs_it() {
    let scene = Scene::new([("m.gguf", padded(0))]);
    let path = scene.run("pull hf:owner/model").succeeded().stdout;
    fs::write(path.trim_end(), &padded(0)[..200_000]).unwrap();
    scene.run(&format!("hf:owner/model {ASK}")).refused("`ninfer pull hf:owner/model` repairs");
    scene.run("pull hf:owner/model").succeeded();
    scene.run(&format!("hf:owner/model {ASK}")).succeeded();
}

#[test]
fn list_shows_each_store_and_rm_deletes_only_from_the_hub_cache() {
    let scene = Scene::new([("m-Q8_0.gguf", padded(0))]);
    assert!(scene.listed().is_empty());
    scene.run("pull hf:owner/model").succeeded();
    let theirs = "elsewhere/publisher/repository/m-Q4_0.gguf";
    scene.home.write(theirs, replaced(&padded(0), b"qwen3", b"rwkv9"));
    let settings = serde_json::json!({"downloadsFolder": scene.home.0.path().join("elsewhere")});
    scene.home.write(".lmstudio/settings.json", settings.to_string());

    let [ours, other] = &scene.listed()[..] else { panic!("{:#?}", scene.listed()) };
    let members =
        ["name", "bytes", "container", "format", "architecture", "fits"].map(|it| &ours[it]);
    let expected =
        serde_json::json!(["hf:owner/model:Q8_0", padded(0).len(), "gguf", "Q8_0", "qwen3", true]);
    assert_eq!(serde_json::json!(members), expected);
    assert!(other["source"] == "lm-studio" && other["reason"].as_str().unwrap().contains("rwkv9"));
    let table = scene.run("ls --backend cpu").succeeded().stdout;
    assert!(
        table.contains("gguf Q8_0  yes, with ") && table.contains("gguf Q4_0  cannot run: "),
        "{table}"
    );

    scene.run(&format!("rm hf:owner/model {theirs}")).refused("nothing else is deleted");
    scene.run("rm ollama:qwen3:8b").refused("`ollama rm`");
    assert_eq!(scene.run("rm hf:owner/model").succeeded().stdout, "hf:owner/model:Q8_0\n");
    assert!(scene.listed().len() == 1 && scene.home.has(theirs));
}

#[test]
fn a_mistyped_command_is_called_one() {
    let home = Home::new();
    for (line, command) in [
        ("lsit", "list"),
        ("pul hf:a/b", "pull"),
        ("server a --port 1", "serve"),
        ("run a", "chat"),
    ] {
        home.run(line).refused(&format!("did you mean `ninfer {command}`?"));
    }
    home.run("mistral --prompt a")
        .refused("is not a command, and there is no model at mistral; see");
    home.copy_checkpoint("qwen3");
    home.compute("model --prompt a --max-new 1");
}

//! Images and video, on the small trained model that says where a box is.

use std::fs;
use std::path::Path;

use serde_json::json;

use crate::{Home, RunOutput, words};

/// What `transformers` answers.
const WIDE: &str = "The green box is at the top right.\n";
const BOTH: &str = "The red box is at the top right.";
const CLIP: &str = "The white box went to the right.\n";

/// With the model in `qwen/` and as `gguf/model.gguf`, and its pictures.
fn home() -> Home {
    let home = Home::new();
    let data = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/data");
    let copy = |from: &str, to: &str| home.write(to, fs::read(data.join(from)).unwrap());
    for entry in fs::read_dir(data.join("checkpoints/qwen3.5-vision")).unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        copy(&format!("checkpoints/qwen3.5-vision/{name}"), &format!("qwen/{name}"));
    }
    copy("gguf/qwen3.5-vision.gguf", "gguf/model.gguf");
    copy("gguf/mmproj-qwen3.5-vision.gguf", "tower.gguf");
    for name in ["wide.png", "tall.png", "clip.mp4"] {
        copy(&format!("pictures/{name}"), name);
    }
    home
}

fn ask(home: &Home, line: &str) -> RunOutput {
    let line = format!("{line} --backend cpu --threads 1 --greedy --max-new 40 --prompt");
    home.feed(&[words(&line), vec!["What is there?"]].concat(), "")
}

fn chat(home: &Home, turns: &str) -> RunOutput {
    home.feed(&words("chat qwen --backend cpu --threads 1 --greedy --max-new 40"), turns)
}

#[test]
fn flags_messages_and_chat_all_show_the_model_their_files() {
    let home = home();
    assert_eq!(ask(&home, "qwen --image wide.png").succeeded().stdout, WIDE);
    assert_eq!(ask(&home, "qwen --vision --video clip.mp4").succeeded().stdout, CLIP);
    let both = ask(&home, "qwen --image wide.png --image tall.png").succeeded();
    assert!(both.stdout.starts_with(BOTH), "{both:?}");

    let parts = json!([{ "image": "wide.png" }, { "text": "What is there?" }]);
    home.write("turns.json", json!([{ "role": "user", "content": parts }]).to_string());
    assert_eq!(home.compute("qwen --messages turns.json --greedy").stdout, WIDE);

    let turns =
        "/image 'wide.png' \nWhat is there?\n/clear\n/video clip.mp4\nWhat is there?\nAnd?\n";
    let outcome = chat(&home, turns).succeeded();
    assert!(outcome.stdout.starts_with(&[WIDE, CLIP].concat()), "{outcome:?}");
    assert_eq!(outcome.stderr.matches("(0 cached)").count(), 2, "{outcome:?}");
}

#[cfg(unix)]
#[test]
fn chat_takes_a_path_as_terminals_paste_it() {
    let home = home();
    home.write("Screen Shot (1).png", home.read("wide.png"));
    let turns = "/image Screen\\ Shot\\ \\(1\\).png\nWhat is there?\n";
    assert_eq!(chat(&home, turns).succeeded().stdout, WIDE);
    chat(&home, "/image\n").refused("/image needs a path");
}

#[test]
fn a_gguf_takes_its_tower_from_another_file() {
    let home = home();
    ask(&home, "gguf/model.gguf --image wide.png").refused("no vision tower");
    let flags = "--image wide.png --mmproj tower.gguf --image-max-tokens 16";
    assert!(ask(&home, &format!("gguf/model.gguf {flags}")).succeeded().stdout.contains(" box "));
}

#[test]
fn a_refusal_names_the_file_and_the_cause() {
    let home = home();
    home.write("a.svg", "<svg/>");
    for (line, cause) in [
        ("qwen --image wide.png --image absent.png", "absent.png: the file cannot be read"),
        ("qwen --image a.svg", "a.svg: the file is an SVG drawing"),
        ("qwen --image clip.mp4", "give it as a video"),
        ("qwen --image data:;base64,", "image 1: the file is empty"),
        ("qwen --image wide.png --max-context 20", "--max-context is 20"),
        ("qwen --image wide.png --no-vision", "no vision tower"),
        ("TINY --image wide.png", "no vision tower"),
    ] {
        ask(&home, line).refused(cause);
    }
}

#[test]
fn a_tower_that_cannot_be_opened_does_not_keep_text_from_working() {
    let home = home();
    fs::remove_file(home.0.path().join("qwen/processor_config.json")).unwrap();
    assert!(!ask(&home, "qwen").succeeded().stderr.contains("images"));
    assert!(chat(&home, "Hello\n").succeeded().stderr.contains("images and video are off"));
    home.run("chat qwen --backend cpu --vision").refused("preprocessor_config.json is missing");
}

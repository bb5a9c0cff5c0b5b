//! Each failure has status 1, an empty stdout, and its cause on stderr.

use crate::{Home, RunOutput};

#[test]
fn bad_requests_name_their_cause() {
    let home = Home::new();
    home.write("robot.json", r#"[{"role": "robot", "content": "hi"}]"#);
    home.write("broken.jinja", "{% if %}");
    for (line, cause) in [
        ("TINY", "--prompt"),
        ("TINY --prompt a --messages b", "cannot be used with"),
        ("TINY --prompt a --colour", "--colour"),
        ("TINY --prompt a --temperature 2.5", "from 0 to 2"),
        ("TINY --prompt a --top-p NaN", "from 0 to 1"),
        ("TINY --prompt a --max-new 0", "from 1 to"),
        ("TINY --prompt a --prefill-chunk 100", "multiple of 128"),
        ("TINY --prompt a --quantize q3", "q4, q5"),
        ("TINY --prompt a --max-context 512 --kv-capacity 256", "less than --max-context"),
        ("TINY --prompt abcdefghijklmnopq --max-context 16", "--max-context is 16"),
        ("TINY --prompt a --spec dflash --draft-tokens 3", "--spec dflash is not supported"),
        ("TINY --prompt a --spec none --draft-tokens 3", "needs --spec"),
        ("TINY --prompt a --spec mtp --draft-tokens 16", "from 1 to 15"),
        ("TINY --prompt a --spec ngram --lm-head-draft", "needs --spec mtp"),
        ("TINY --messages a --image b", "cannot be used with"),
        ("TINY --prompt a --no-thinking --reasoning-effort high", "contradicts"),
        ("TINY --prompt a --no-thinking --thinking-budget 5", "--thinking-budget needs"),
        ("TINY --prompt a --stop-token-id 999999", "999999"),
        ("TINY --prompt a --device 1", "--device"),
        ("TINY --prompt a --device 0,0", "only GPUs share"),
        ("TINY --prompt a --gpu-memory 8GiB", "--gpu-memory caps a GPU"),
        ("inspect TINY --gpu-memory 8GiB", "--gpu-memory caps a GPU"),
        ("TINY --prompt a --gpu-memory 8", "such as 11GiB"),
        ("doctor --device 0,1", "one at a time"),
        ("TINY --prompt a --chat-template broken.jinja", "broken.jinja"),
        ("TINY --messages robot.json", "robot.json: messages[0].role"),
        ("TINY --messages absent.json", "cannot read absent.json"),
        ("absent.gguf --prompt a", "no model at absent.gguf; check the path"),
        ("robot.json --prompt a", "robot.json"),
        ("synthetic:huge --prompt a", "qwen3.6-27b"),
        ("bench TINY --prefill 0 --decode 0", "nothing to time"),
        ("bench synthetic:qwen3.6-27b --batch 1024 --depth 200000", "not enough memory"),
    ] {
        home.run(&format!("{line} --backend cpu")).refused(cause);
    }
}

#[test]
fn cuda_never_falls_back_to_the_processor() {
    let home = Home::new();
    let run = |arguments: &[&str]| {
        let mut command = home.command(arguments);
        RunOutput::from(command.env("NINFER_CUDA_DRIVER", "./absent.so").output().unwrap())
    };
    let has_kernels = cfg!(feature = "cuda");
    let backend = if has_kernels { "auto" } else { "cuda" };
    let cause = if has_kernels { "absent.so" } else { "no CUDA kernels" };
    run(&[crate::TINY, "--prompt", "a", "--backend", backend]).refused(cause);
    // On a machine with a GPU, `auto` says at a lower level what it takes.
    let inspect = ["inspect", crate::TINY, "--log-level", "warning"];
    for arguments in [&["--help"][..], &["--version"], &inspect] {
        assert_eq!(run(arguments).succeeded().stderr, "");
    }
}

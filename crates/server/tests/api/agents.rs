//! Real coding agents, with the model's side scripted. Each runs a command, and gets its result.

use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, fs};

use crate::common::{TestServer, serve_with};
use crate::xml_call;

/// The command's output is not in the prompt until it has been run.
const COMMAND: &str = "echo $((6000 + 7 * 6))";
const OUTPUT: &str = "6042";

fn roomy() -> TestServer {
    serve_with(|setup| {
        setup.capacity.context = 1 << 18;
        setup.capacity.pages = 1 << 13;
        setup.capacity.tokens = 8192;
    })
}

/// An agent with an empty home, and nothing from this environment but the path.
fn agent(program: &str) -> Command {
    let home = Path::new(env!("CARGO_TARGET_TMPDIR")).join(program);
    let _ = fs::remove_dir_all(&home);
    fs::create_dir_all(&home).unwrap();
    let mut command = Command::new(program);
    command.env_clear().env("PATH", env::var_os("PATH").unwrap()).env("HOME", &home);
    command.current_dir(home).stdin(Stdio::null());
    command
}

fn complete_a_turn(server: &TestServer, agent: &mut Command, call: &str) {
    let output = agent.arg(format!("«I will run it.\n</think>\n\n{call}»")).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let prompt = server.prompt();
    let (_, result) = prompt.split_once("⟦im_start⟧tool\n").expect("the result was sent");
    assert!(result.contains(OUTPUT), "{result}");
    assert_eq!(server.metric("replies_total{end=\"tool_calls\"}"), 1);

    let cached = server.metric("cached_tokens_total");
    let run = server.metric("prefilled_tokens_total");
    let later_requests = server.metric("replies_total{end=\"stop\"}");
    println!("{run} tokens were run, and {later_requests} later requests reused {cached}");
    // The prompts only grow, so none is much longer than all that was ever run.
    assert!(cached * 10 >= later_requests * run * 9);
}

#[test]
#[ignore = "needs `claude`, from npm's @anthropic-ai/claude-code, on the path"]
fn claude_code() {
    let server = roomy();
    let mut claude = agent("claude");
    claude.env("ANTHROPIC_BASE_URL", format!("http://{}", server.address));
    claude.envs([("ANTHROPIC_AUTH_TOKEN", "none"), ("ANTHROPIC_MODEL", "org/tiny")]);
    claude.envs([("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1"), ("DISABLE_TELEMETRY", "1")]);
    claude.args(["--allowedTools", "Bash", "--print"]);
    complete_a_turn(&server, &mut claude, &xml_call("Bash", &[("command", COMMAND)]));
}

#[test]
#[ignore = "needs `codex`, from npm's @openai/codex, on the path"]
fn codex() {
    let server = roomy();
    let mut codex = agent("codex");
    let url = format!("http://{}/v1", server.address);
    let provider = format!("{{name='ninfer', base_url='{url}', wire_api='responses'}}");
    codex.args(["exec", "--skip-git-repo-check", "--model", "org/tiny"]);
    for setting in [
        &format!("model_providers.ninfer={provider}"),
        "model_provider='ninfer'",
        "analytics.enabled=false",
        "feedback.enabled=false",
        "features.plugins=false",
        "check_for_update_on_startup=false",
    ] {
        codex.args(["--config", setting]);
    }
    complete_a_turn(&server, &mut codex, &xml_call("exec_command", &[("cmd", COMMAND)]));
}

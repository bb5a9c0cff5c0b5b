//! The server's flags, as they reach the engine. The API has its tests in the server's crate.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Child;

use serde_json::{Value, json};

use crate::drafting::{DRAFTERS, STORY, checkpoint};
use crate::{Home, TINY, words};

struct Server {
    child: Child,
    address: String,
    /// Up to the line that gives the address.
    log: String,
}

impl Server {
    fn start(home: &Home, model: &str, flags: &str) -> Self {
        let arguments = [&["serve", model, "--port", "0"][..], &words(flags)].concat();
        let (mut child, mut log) = (home.command(&arguments).spawn().unwrap(), String::new());
        let mut stderr = BufReader::new(child.stderr.as_mut().unwrap());
        while !log.contains(" at http://") && stderr.read_line(&mut log).unwrap() > 0 {}
        let address = log.split_once(" at http://").expect(&log).1.trim().into();
        Self { child, address, log }
    }

    fn post(&self, path: &str, body: &Value) -> Value {
        let (mut socket, body) = (TcpStream::connect(&self.address).unwrap(), body.to_string());
        write!(socket, "POST {path} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len())
            .unwrap();
        let mut response = String::new();
        socket.read_to_string(&mut response).unwrap();
        serde_json::from_str(response.split_once("\r\n\r\n").unwrap().1).unwrap()
    }

    fn complete(&self, prompt: Value, max_tokens: usize) -> Value {
        let request = json!({ "prompt": prompt, "max_tokens": max_tokens, "ignore_eos": true });
        self.post("/v1/completions", &request)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[test]
fn drafts_change_no_reply_batched_or_cached() {
    let (home, model) = (Home::new(), checkpoint("qwen3.5"));
    let flags = "--greedy --backend cpu --threads 1 --max-concurrency 4";
    let prompts = json!([STORY.repeat(4), STORY, "Mira found"]);
    let expected = Server::start(&home, &model, flags).complete(prompts.clone(), 60);
    for drafter in DRAFTERS {
        let server = Server::start(&home, &model, &format!("{flags} {drafter}"));
        for warm in [false, true] {
            let reply = server.complete(prompts.clone(), 60);
            assert_eq!(reply["choices"], expected["choices"], "{drafter}");
            assert!(reply["timings"]["draft_n_accepted"].as_u64() > Some(0), "{reply}");
            assert_eq!(reply["timings"]["cache_n"] != 0, warm);
        }
    }
}

/// Of the back ends that need no card, only the reference spills.
#[test]
fn host_memory_keeps_prompts_unless_it_is_turned_off() {
    let (home, flags) = (Home::new(), "--greedy --backend reference --kv-capacity 128");
    for (more, kept) in [("--max-concurrency 1", true), ("--host-kv-mib 0", false)] {
        let server = Server::start(&home, TINY, &format!("{flags} {more}"));
        let [first, _, again] = ["a", "b", "a"].map(|it| server.complete(it.repeat(70).into(), 3));
        assert_eq!(again["choices"], first["choices"]);
        assert_eq!(again["timings"]["cache_n"].as_u64() >= Some(64), kept, "{}", server.log);
    }
    let server = Server::start(&home, TINY, "--backend cpu --kv-capacity 128 --host-kv-mib 64");
    assert!(server.log.contains("in host memory already"), "{}", server.log);
}

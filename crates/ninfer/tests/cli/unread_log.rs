//! A server whose log is not read.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, ChildStderr, Command};

use crate::{Home, words};

/// Their lines are several times what a pipe holds.
const REQUESTS: usize = 1500;

/// A server whose log has been read up to its address.
struct UnreadServer {
    child: Child,
    stderr: BufReader<ChildStderr>,
    address: String,
}

impl UnreadServer {
    fn start(home: &Home, log_file: &str) -> Self {
        let line =
            format!("serve TINY --backend cpu --threads 1 --port 0 --request-log-jsonl {log_file}");
        let mut child = home.command(&words(&line)).spawn().unwrap();
        let mut stderr = BufReader::new(child.stderr.take().unwrap());
        let mut lines = stderr.by_ref().lines().map(Result::unwrap);
        let address = lines.find_map(|line| Some(line.split_once(" at http://")?.1.into()));
        Self { child, stderr, address: address.unwrap() }
    }

    fn status(&self, route: &str, body: &str) -> String {
        let mut socket = TcpStream::connect(&self.address).unwrap();
        let length = body.len();
        let request = format!(
            "{route} HTTP/1.0\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n{body}"
        );
        socket.write_all(request.as_bytes()).unwrap();
        let mut response = String::new();
        socket.read_to_string(&mut response).unwrap();
        response.split(' ').nth(1).unwrap().into()
    }

    /// Each refusal is one line of the log.
    fn fill_the_log_and_stop(&self) {
        for _ in 0..REQUESTS {
            assert_eq!(self.status("POST /v1/completions", "{"), "400");
        }
        let request = r#"{"prompt": "a", "max_tokens": 1}"#;
        assert_eq!(self.status("POST /v1/completions", request), "200");
        assert_eq!(self.status("GET /health", ""), "200");
        crate::send_signal(&self.child, libc::SIGTERM);
    }

    fn rest_of_log(&mut self) -> String {
        let mut log = String::new();
        self.stderr.read_to_string(&mut log).unwrap();
        assert!(self.child.wait().unwrap().success());
        log
    }
}

impl Drop for UnreadServer {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[test]
fn an_unread_stderr_stops_neither_replies_nor_the_exit_nor_the_file() {
    let home = Home::new();
    let mut server = UnreadServer::start(&home, "log.jsonl");
    server.fill_the_log_and_stop();
    assert!(server.child.wait().unwrap().success());
    let file = String::from_utf8(home.read("log.jsonl")).unwrap();
    assert!(file.lines().count() > REQUESTS && file.contains("stopping"), "{file}");
    assert!(file.contains("dropped, which stderr did not take"), "{file}");
}

#[test]
fn a_late_reader_loses_nothing_and_hears_what_a_blocked_file_lost() {
    let home = Home::new();
    assert!(Command::new("mkfifo").arg(home.0.path().join("fifo")).status().unwrap().success());
    let mut server = UnreadServer::start(&home, "fifo");
    server.fill_the_log_and_stop();
    let log = server.rest_of_log();
    assert!(log.lines().count() > REQUESTS && log.contains("stopping"), "{log}");
    assert!(log.ends_with("dropped, which --request-log-jsonl did not take\n"), "{log}");
    assert!(!log.contains("which stderr did not take"), "{log}");
}

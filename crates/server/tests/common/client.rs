//! Just enough of a client. HTTP/1.0 has no chunks, and ends each response by closing.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::time::Duration;

use serde_json::Value;

/// A request whose response may not have come yet. Dropping it disconnects.
pub(crate) struct PendingResponse {
    reader: BufReader<TcpStream>,
    received: String,
}

#[derive(Debug)]
pub(crate) struct HttpResponse {
    pub(crate) status: u16,
    pub(crate) head: String,
    pub(crate) body: String,
}

impl PendingResponse {
    pub(crate) fn raw(address: SocketAddr, bytes: &[u8]) -> Self {
        let mut socket = TcpStream::connect(address).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        socket.write_all(bytes).unwrap();
        Self { reader: BufReader::new(socket), received: String::new() }
    }

    /// `line` is a method and a path, and each of `headers` ends in a line break.
    pub(crate) fn send(address: SocketAddr, line: &str, headers: &str, body: &str) -> Self {
        let head = format!("{line} HTTP/1.0\r\nContent-Length: {}\r\n{headers}\r\n", body.len());
        Self::raw(address, (head + body).as_bytes())
    }

    /// Reads on to the first line that holds `text`. False if there is none.
    pub(crate) fn read_until(&mut self, text: &str) -> bool {
        loop {
            let start = self.received.len();
            if self.reader.read_line(&mut self.received).unwrap() == 0 {
                return false;
            }
            if self.received[start..].contains(text) {
                return true;
            }
        }
    }

    /// Hangs up, and waits until the server has too.
    pub(crate) fn leave(mut self) {
        self.reader.get_ref().shutdown(Shutdown::Write).unwrap();
        let _ = self.reader.read_to_end(&mut Vec::new());
    }

    pub(crate) fn finish(mut self) -> HttpResponse {
        self.reader.read_to_string(&mut self.received).unwrap();
        let (head, body) = self.received.split_once("\r\n\r\n").expect("a response has a head");
        HttpResponse { status: head[9..12].parse().unwrap(), head: head.into(), body: body.into() }
    }
}

impl HttpResponse {
    #[track_caller]
    pub(crate) fn json(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.body);
        serde_json::from_str(&self.body).unwrap()
    }

    /// Each event's JSON. An event that has a name must have it as its type.
    #[track_caller]
    pub(crate) fn events(&self) -> Vec<Value> {
        assert!(self.head.contains("text/event-stream"), "{self:?}");
        let events = self.body.split_terminator("\n\n").filter(|event| !event.starts_with(':'));
        let parsed = events.filter(|&event| event != "data: [DONE]").map(|event| {
            let (name, data) = event.split_once("data: ").unwrap();
            let data: Value = serde_json::from_str(data).unwrap();
            let named = name.strip_prefix("event: ").map(str::trim_end);
            assert!(name.is_empty() || named == data["type"].as_str(), "{event}");
            data
        });
        parsed.collect()
    }
}

/// The strings at `pointer` in these events, joined.
pub(crate) fn joined(events: &[Value], pointer: &str) -> String {
    events.iter().filter_map(|event| event.pointer(pointer)?.as_str()).collect()
}

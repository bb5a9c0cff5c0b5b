//! A hub on loopback. Large files are redirected to a second port, as to the real one's CDN.

use std::collections::{BTreeMap, VecDeque};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use serde_json::json;
use sha2::{Digest, Sha256};

const LARGE: usize = 1000;

/// What goes wrong with one download of a large file.
#[derive(Clone, Debug)]
pub(crate) enum Fault {
    Status(u32),
    CutAfter(usize),
    /// Sends nothing more, until the client leaves.
    StallAfter(usize),
    IgnoreRange,
    Corrupt,
    TooLong,
    RedirectTo(String),
}

#[derive(Clone, Debug)]
pub(crate) struct Request {
    pub(crate) to_cdn: bool,
    pub(crate) line: String,
    pub(crate) token: Option<String>,
    pub(crate) from: usize,
}

#[derive(Default)]
pub(crate) struct State {
    pub(crate) commit: String,
    pub(crate) files: BTreeMap<String, Vec<u8>>,
    pub(crate) faults: VecDeque<Fault>,
    /// The status of every answer.
    pub(crate) refusal: Option<u32>,
    /// The ETag of every file.
    pub(crate) etag: Option<String>,
    pub(crate) requests: Vec<Request>,
}

#[derive(Clone)]
pub(crate) struct Mock {
    pub(crate) endpoint: String,
    pub(crate) cdn: String,
    state: Arc<Mutex<State>>,
}

pub(crate) fn etag(bytes: &[u8]) -> String {
    let digest: String = Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect();
    digest[..if bytes.len() < LARGE { 40 } else { 64 }].into()
}

impl Mock {
    pub(crate) fn start(files: BTreeMap<String, Vec<u8>>) -> Self {
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [endpoint, cdn] =
            listeners.each_ref().map(|l| format!("http://{}", l.local_addr().unwrap()));
        let state = State { commit: "a".repeat(40), files, ..State::default() };
        let mock = Self { endpoint, cdn, state: Arc::new(Mutex::new(state)) };
        for (listener, to_cdn) in listeners.into_iter().zip([false, true]) {
            let mock = mock.clone();
            thread::spawn(move || {
                listener.incoming().flatten().for_each(|stream| mock.serve(stream, to_cdn))
            });
        }
        mock
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Where each download of a large file began.
    pub(crate) fn downloads(&self) -> Vec<usize> {
        self.state()
            .requests
            .iter()
            .filter(|request| request.to_cdn)
            .map(|request| request.from)
            .collect()
    }

    fn serve(&self, mut stream: TcpStream, to_cdn: bool) {
        let mut lines = BufReader::new(stream.try_clone().unwrap()).lines().map_while(Result::ok);
        let head: Vec<_> = lines.by_ref().take_while(|line| !line.is_empty()).collect();
        let header = |start| head.iter().find_map(|line| line.strip_prefix(start));
        let request = Request {
            to_cdn,
            line: head[0].clone(),
            token: header("Authorization: Bearer ").map(String::from),
            from: header("Range: bytes=")
                .map_or(0, |range| range.trim_end_matches('-').parse().unwrap()),
        };
        let fault = if to_cdn { self.state().faults.pop_front() } else { None };
        let (status, headers, body) = self.answer(&request, fault.clone());
        let sent = match fault {
            _ if request.line.starts_with("HEAD") => 0,
            Some(Fault::CutAfter(bytes) | Fault::StallAfter(bytes)) => bytes,
            _ => body.len(),
        };
        let length = body.len();
        let head = format!(
            "HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {length}\r\n{headers}\r\n"
        );
        stream.write_all(&[head.as_bytes(), &body[..sent]].concat()).ok();
        if let Some(Fault::StallAfter(_)) = fault {
            lines.next();
        }
    }

    fn answer(&self, request: &Request, fault: Option<Fault>) -> (u32, String, Vec<u8>) {
        let mut state = self.state();
        state.requests.push(request.clone());
        let bare = |status, headers| (status, headers, b"An explanation".to_vec());
        let path = request.line.split(' ').nth(1).unwrap();
        if let Some(status) = state.refusal {
            return bare(status, String::new());
        }
        if path.starts_with("/api/models/owner/model/revision/") {
            let siblings: Vec<_> =
                state.files.keys().map(|name| json!({"rfilename": name})).collect();
            return (
                200,
                String::new(),
                json!({"sha": state.commit, "siblings": siblings}).to_string().into(),
            );
        }
        let name =
            path.splitn(6, '/').nth(5).unwrap_or_default().replace("%20", " ").replace("%23", "#");
        let Some(mut body) = state.files.get(&name).cloned() else {
            return bare(404, String::new());
        };
        let (etag, size) = (state.etag.clone().unwrap_or(etag(&body)), body.len());
        if !request.to_cdn {
            return match size < LARGE {
                true if path.contains("/resolve/") => bare(
                    307,
                    format!(
                        "X-Linked-Etag: \"{etag}\"\r\nLocation: {}\r\n",
                        path.replace("resolve", "near")
                    ),
                ),
                true => (200, format!("ETag: W/\"{etag}\"\r\n"), body),
                false => {
                    let location = format!("Location: {}{path}\r\n", self.cdn);
                    bare(
                        302,
                        format!("X-Linked-Etag: \"{etag}\"\r\nX-Linked-Size: {size}\r\n{location}"),
                    )
                }
            };
        }
        match fault {
            Some(Fault::Status(status)) => return bare(status, "Retry-After: 0\r\n".into()),
            Some(Fault::RedirectTo(url)) => return bare(302, format!("Location: {url}\r\n")),
            Some(Fault::IgnoreRange) => return (200, String::new(), body),
            Some(Fault::Corrupt) => body[size - 1] ^= 1,
            Some(Fault::TooLong) => body.push(0),
            _ => {}
        }
        match request.from {
            0 => (200, String::new(), body),
            from => (
                206,
                format!("Content-Range: bytes {from}-{}/{size}\r\n", size - 1),
                body.split_off(from),
            ),
        }
    }
}

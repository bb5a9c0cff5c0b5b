//! Media sources. Every URL leads to a listener that the test has started.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;
use std::{fs, thread};

use ninfer_fetch::{MediaSources, SourceError};

const LIMIT: usize = 100;

/// Answers `/hop/URL` with a redirect, and a few other paths as their names say.
struct MockSite {
    base: String,
    visits: Arc<AtomicUsize>,
}

impl MockSite {
    fn start(address: &str) -> Self {
        let listener = TcpListener::bind((address, 0)).unwrap();
        let base = format!("http://{}", listener.local_addr().unwrap());
        let visits = Arc::new(AtomicUsize::new(0));
        let counter = visits.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                counter.fetch_add(1, SeqCst);
                thread::spawn(|| answer(stream));
            }
        });
        Self { base, visits }
    }
}

fn answer(mut stream: TcpStream) -> std::io::Result<()> {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let path = head[0].split(' ').nth(1).unwrap();
    let redirect = |to: &str| format!("302 Found\r\nLocation: {to}\r\n\r\n");
    let reply = match path {
        "/a%20b/%C3%A9" => "200 OK\r\n\r\nfile".into(),
        "/promised" => format!("200 OK\r\nContent-Length: {}\r\n\r\n", LIMIT + 1),
        "/unannounced" => format!("200 OK\r\n\r\n{}", "x".repeat(LIMIT + 1)),
        "/cut" => "200 OK\r\nContent-Length: 9\r\n\r\nfile".into(),
        "/stall" => return stream.read_to_end(&mut Vec::new()).map(drop),
        "/loop" => redirect("/loop"),
        _ => path.strip_prefix("/hop/").map_or("403 Forbidden\r\n\r\n".into(), redirect),
    };
    write!(stream, "HTTP/1.0 {reply}")
}

fn read(sources: &MediaSources, source: &str) -> Result<Vec<u8>, SourceError> {
    sources.read(source, LIMIT, &|| false)
}

fn allowing_one() -> MediaSources {
    MediaSources::for_server(vec!["127.0.0.1".parse().unwrap()])
}

#[test]
fn a_download_ends_within_its_bounds_and_says_why() {
    let site = MockSite::start("127.0.0.1");
    let sources = allowing_one();
    let url = |path: &str| format!("{}{path}", site.base);
    assert_eq!(read(&sources, &url("/hop//hop//hop//a b/é")).unwrap(), b"file");
    let folder = tempfile::tempdir().unwrap();
    for (source, cause) in [
        (url("/private"), "HTTP 403"),
        (url("/promised"), "over the limit of 100 bytes"),
        (url("/unannounced"), "over the limit of 100 bytes"),
        (url("/cut"), "the download failed"),
        (url("/loop"), "redirects more than 3 times"),
        (url(&format!("/hop/file://{}", folder.path().display())), "not http(s)"),
        (url("/a b/é").replace("//", "//user:secret@"), "a user name or a password"),
    ] {
        crate::assert_fails(read(&sources, &source), cause);
    }
    let hasty = allowing_one().with_timeout(Duration::from_millis(50));
    crate::assert_fails(read(&hasty, &url("/stall")), "timed out");
    crate::assert_fails(sources.read(&url("/stall"), LIMIT, &|| true), "cancelled");
}

#[test]
fn a_server_never_connects_to_an_address_that_is_not_allowed() {
    let site = MockSite::start("127.0.0.1");
    for host in ["127.0.0.1", "localhost", "2130706433", "[::ffff:127.0.0.1]"] {
        let url = site.base.replace("127.0.0.1", host);
        crate::assert_fails(read(&MediaSources::for_server(Vec::new()), &url), "not public");
    }
    assert_eq!(site.visits.load(SeqCst), 0);
}

/// Only Linux has the whole of 127/8 on its loopback.
#[cfg(target_os = "linux")]
#[test]
fn a_redirect_is_judged_as_the_first_hop_is() {
    let [open, closed] = ["127.0.0.1", "127.0.0.2"].map(MockSite::start);
    let url = format!("{}/hop/{}/a b/é", open.base, closed.base);
    crate::assert_fails(read(&allowing_one(), &url), "not public");
    assert_eq!([open, closed].map(|site| site.visits.load(SeqCst)), [1, 0]);
}

#[test]
fn only_the_command_line_opens_paths() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a b: é.png").display().to_string();
    fs::write(&path, "file").unwrap();
    for source in
        [&path, &format!("file://{path}"), &format!("FILE://{}", path.replace(' ', "%20"))]
    {
        assert_eq!(read(&MediaSources::for_command_line(), source).unwrap(), b"file");
        crate::assert_fails(read(&allowing_one(), source), "the server opens no paths");
    }
    crate::assert_fails(
        MediaSources::for_command_line().read(&path, 3, &|| false),
        "limit of 3 bytes",
    );
}

#[test]
fn a_data_uri_is_read_as_tools_write_it() {
    let sources = allowing_one();
    for rest in [";base64,+/+/AQ==", "image/png;BASE64,-_-_AQ", "x;base64,%2B/+/\r\nAQ%3D%3D\n"] {
        assert_eq!(read(&sources, &format!(" Data:{rest}")).unwrap(), [251, 255, 191, 1]);
    }
    crate::assert_fails(read(&sources, "data:image/svg+xml,<svg/>"), "data:TYPE;base64,DATA");
    crate::assert_fails(read(&sources, "data:;base64,a*b"), "not valid base64");
    assert_eq!(read(&sources, &format!("data:;base64,{}", "A".repeat(134))).unwrap().len(), LIMIT);
    crate::assert_fails(read(&sources, &format!("data:;base64,{}", "A".repeat(135))), "limit");
}

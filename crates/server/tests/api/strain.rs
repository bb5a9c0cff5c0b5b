//! Full queues, lost and slow clients, faults and shutdown. Steps are held, so nothing is timed.

use std::net::TcpStream;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use serde_json::json;

use crate::common::client::{PendingResponse, joined};
use crate::common::{
    CHAT, MESSAGES, RESPONSES, ServerSetup, TestServer, eventually, says, serve, serve_with,
};

/// Each route, and where the last event of a failed stream names the error.
const ENDS: [(&str, &str); 3] =
    [(CHAT, "/error/code"), (MESSAGES, "/error/type"), (RESPONSES, "/response/error/code")];

fn one_at_a_time(setup: &mut ServerSetup) {
    setup.capacity.spans = 1;
    setup.settings.keep_alive = Duration::from_millis(20);
}

/// A stream whose step `free + 1` waits.
fn held(server: &TestServer, text: &str, free: usize) -> PendingResponse {
    server.hold_after(free);
    let pending = server.stream(CHAT, &says(text));
    server.await_hold();
    pending
}

/// A stream that has reached the queue.
fn queued(server: &TestServer, path: &str) -> PendingResponse {
    let mut pending = server.stream(path, &says("queued"));
    assert!(pending.read_until(": keep-alive"));
    pending
}

fn content(pending: PendingResponse) -> String {
    joined(&pending.finish().events(), "/choices/0/delta/content")
}

#[test]
fn a_full_queue_refuses_at_once() {
    let server = serve_with(|setup| {
        one_at_a_time(setup);
        setup.settings.max_pending = 1;
    });
    let running = held(&server, "running", 0);
    let waiting = queued(&server, CHAT);
    let refused = server.post(CHAT, &says("x"));
    assert_eq!(refused.json(429)["error"]["code"], "server_overloaded");
    assert!(refused.head.contains("retry-after: 1"));
    assert_eq!(server.post(MESSAGES, &says("x")).json(529)["error"]["type"], "overloaded_error");
    server.ask("GET /health").json(200);
    server.release();
    assert_eq!([content(running), content(waiting)], ["running", "queued"]);
}

#[test]
fn a_wait_that_times_out_gets_a_status_or_an_event() {
    let server = serve_with(|setup| {
        one_at_a_time(setup);
        setup.settings.pending_timeout = Duration::ZERO;
    });
    let running = held(&server, "running", 0);
    let streams = ENDS.map(|(path, _)| queued(&server, path));
    server.release();
    let codes = ["request_queue_timeout", "timeout_error", "request_queue_timeout"];
    for ((stream, (_, pointer)), code) in streams.into_iter().zip(ENDS).zip(codes) {
        assert_eq!(stream.finish().events().last().unwrap().pointer(pointer).unwrap(), code);
    }
    assert_eq!(content(running), "running");

    let server = serve_with(|setup| {
        setup.capacity.spans = 1;
        setup.settings.pending_timeout = Duration::ZERO;
        setup.settings.keep_alive = Duration::from_secs(600);
    });
    let _running = held(&server, &"x".repeat(1500), 0);
    let stream = server.stream(MESSAGES, &says("x"));
    eventually(|| {
        server.hold_after(0);
        server.metric("replies_total{end=\"queue_timeout\"}") == 1
    });
    assert_eq!(stream.finish().json(504)["error"]["type"], "timeout_error");
}

#[test]
fn a_client_that_leaves_frees_its_slot_within_a_step() {
    for (free, generated) in [(1, 0), (9, 5)] {
        let server = serve_with(one_at_a_time);
        let running = held(&server, &"x".repeat(1100), free);
        let waiting = queued(&server, CHAT);
        // The server closes its side only once it has dropped the request.
        running.leave();
        waiting.leave();
        server.release();
        eventually(|| server.metric("running") == 0);
        assert_eq!(server.controls.steps.load(SeqCst), free + 1);
        assert!(server.metric("generated_tokens_total") <= generated);
        assert_eq!(
            ["waiting", "kv_pages_used", "state_slots_used"].map(|it| server.metric(it)),
            [0; 3]
        );
    }
}

#[test]
fn a_client_that_leaves_a_whole_reply_cancels_it_too() {
    let server = serve();
    server.hold_after(3);
    let pending = server.send(MESSAGES, &says("a long answer"));
    server.await_hold();
    pending.leave();
    server.release();
    eventually(|| server.metric("replies_total{end=\"cancelled\"}") == 1);
    assert_eq!(server.controls.steps.load(SeqCst), 4);
}

#[test]
fn keep_alives_fill_a_long_prefill() {
    let server = serve_with(one_at_a_time);
    let signs = [
        (CHAT, ": keep-alive"),
        (MESSAGES, "event: ping"),
        (RESPONSES, "event: response.in_progress"),
    ];
    for (path, sign) in signs {
        server.hold_after(0);
        let mut stream = server.stream(path, &says("slow"));
        for _ in 0..3 {
            assert!(stream.read_until(sign));
        }
        server.release();
        assert!(!stream.finish().body.contains("\"error\":{"));
    }
}

#[test]
fn slow_and_malformed_clients_harm_no_one() {
    let server = serve_with(|setup| {
        setup.capacity.spans = 1;
        setup.settings.max_pending = 0;
        setup.settings.client_timeout = Duration::from_secs(2);
    });
    let mut headless = PendingResponse::raw(server.address, b"POST /v1/mess");
    let bodiless = PendingResponse::raw(
        server.address,
        b"POST /v1/messages HTTP/1.0\r\nContent-Length: 9\r\n\r\n{",
    );
    assert_eq!(
        PendingResponse::raw(server.address, b"\x00\xff nonsense\r\n\r\n").finish().status,
        400
    );
    let mut talkative = says(&"x".repeat(1000));
    talkative["logprobs"] = json!(true);
    talkative["top_logprobs"] = json!(20);
    let _deaf = server.stream(CHAT, &talkative);
    eventually(|| {
        server.metric("replies_total{end=\"stop\"}") == 1 && server.metric("running") == 0
    });
    assert_eq!(content(server.stream(CHAT, &says("fine"))), "fine");
    bodiless.finish().json(408);
    assert!(!headless.read_until("HTTP/1.1 200"));
}

#[test]
fn a_device_fault_fails_every_request_and_the_health_check() {
    let server = serve_with(one_at_a_time);
    let running = held(&server, "running", 3);
    let streams = ENDS.map(|(path, _)| queued(&server, path));
    server.controls.broken.store(true, SeqCst);
    server.release();
    assert_eq!(running.finish().events().last().unwrap()["error"]["code"], "service_unavailable");
    for (stream, (_, pointer)) in streams.into_iter().zip(ENDS) {
        assert!(stream.finish().events().last().unwrap().pointer(pointer).is_some());
    }
    assert_eq!(server.ask("GET /health").json(503)["status"], "unavailable");
    assert_eq!(server.post(CHAT, &says("x")).json(503)["error"]["code"], "service_unavailable");
}

#[test]
fn stopping_lets_requests_finish() {
    let mut server = serve_with(one_at_a_time);
    let running = held(&server, "running", 3);
    let waiting = queued(&server, CHAT);
    server.stopper.stop();
    eventually(|| TcpStream::connect(server.address).is_err());
    server.release();
    assert_eq!([content(running), content(waiting)], ["running", "queued"]);
    server.join();
}

#[test]
fn stopping_twice_fails_them_with_an_error() {
    let mut server = serve_with(one_at_a_time);
    let mut running = held(&server, "running", 3);
    server.stopper.stop();
    server.stopper.stop();
    eventually(|| TcpStream::connect(server.address).is_err());
    for _ in 0..3 {
        assert!(running.read_until(": keep-alive"));
    }
    server.release();
    assert_eq!(running.finish().events().last().unwrap()["error"]["code"], "service_unavailable");
    server.join();
}

#[test]
fn a_refusal_reaches_a_client_that_sends_its_whole_body_first() {
    let server = serve_with(|setup| setup.settings.max_request_bytes = 1000);
    // More than the sockets' buffers hold.
    let body = " ".repeat(32 << 20);
    for (line, status) in [("POST /v1/messages", 413), ("POST /v1/nowhere", 404)] {
        PendingResponse::send(server.address, line, "", &body).finish().json(status);
    }
}

#[test]
fn a_body_of_too_many_values_is_refused_unparsed() {
    let server = serve_with(|setup| setup.settings.max_request_bytes = 1 << 20);
    let ones = "1,".repeat(40_000);
    let escaped = ones.replace(',', "\\u002C");
    // None is whole JSON, which parsing would have found.
    for body in [format!("[{ones}"), format!("\"[{escaped}"), "{\"a\":".repeat(10_000)] {
        let response =
            PendingResponse::send(server.address, "POST /v1/completions", "", &body).finish();
        assert_eq!(response.json(400)["error"]["code"], "context_length_exceeded");
    }
}

#[test]
fn a_stream_that_falls_far_behind_is_ended() {
    let server = serve_with(|setup| setup.settings.max_backlog = 1000);
    // The settings come back in the first event, which fills the sockets' buffers.
    let mut request = says(&"x".repeat(1500));
    request["metadata"] = json!({ "padding": " ".repeat(16 << 20) });
    let unread = server.stream(RESPONSES, &request);
    eventually(|| server.metric("replies_total{end=\"stop\"}") == 1);
    let last = unread.finish().events().pop().unwrap();
    assert_eq!(last["response"]["error"]["code"], "request_timeout");
}

#[test]
fn more_values_than_tokens_never_reach_the_template() {
    let mut request = says("x");
    request["chat_template_kwargs"] = json!({ "unused": vec![1; 200_000] });
    assert_eq!(serve().post(CHAT, &request).json(400)["error"]["code"], "context_length_exceeded");
}

//! Many clients on a small pool. It is a program of its own, since it counts every allocation.

#[expect(dead_code, reason = "the suite uses the rest")]
mod common;

use std::alloc::{GlobalAlloc, Layout, System};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{fs, thread};

use fastrand::Rng;
use ninfer_program::{Capacity, SwapSpace};
use serde_json::{Value, json};

use common::client::{Pending, joined};
use common::{CHAT, MESSAGES, RESPONSES, Served, Setup, eventually, says, serve_with, with};

const CLIENTS: u64 = 64;
const REQUESTS_PER_ROUND: usize = 8;
const ROUNDS: u64 = 4;

static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: the system's allocator does all of the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LIVE_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The tests run one at a time, since the count of allocations is the program's.
fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Makes one request of a random kind, and says whether it stayed and got its answer.
fn visit(server: &Served, rng: &mut Rng) -> bool {
    // The tokenizer remembers texts up to a bound, which would look like a leak, so they repeat.
    let mut letters = Rng::with_seed(rng.u64(..24));
    let length = if rng.u8(..12) == 0 { 260 } else { letters.usize(1..20) };
    let text: String = (0..length).map(|_| letters.alphabetic()).collect();
    let system = rng.char('a'..='d').to_string().repeat(rng.usize(..3) * 150);
    let turns =
        json!([{ "role": "system", "content": system }, { "role": "user", "content": text }]);
    let (path, whole, streamed, end) = [
        (CHAT, "/choices/0/message/content", "/choices/0/delta/content", "[DONE]"),
        (MESSAGES, "/content/0/text", "/delta/text", "message_stop"),
        (RESPONSES, "/output/0/content/0/text", "/delta", "response.completed"),
    ][rng.usize(..3)];
    let (streams, invalid) = (rng.bool(), rng.u8(..30) == 0);
    let asks = json!({ "messages": turns, "input": turns, "stream": streams, "top_p": if invalid { 2 } else { 1 } });
    let choices =
        if path == CHAT && !streams { json!({ "n": rng.usize(1..5) }) } else { json!({}) };
    let mut pending = server.send(path, &with(with(says(""), asks), choices));
    if rng.u8(..5) == 0 {
        (0..rng.usize(..4)).filter(|_| streams).for_each(|_| _ = pending.read_until("data:"));
        return false;
    }
    let response = pending.finish();
    match response.status {
        400 if invalid => return false,
        429 | 529 => return false,
        _ if streams => {
            assert_eq!(joined(&response.events(), streamed), text);
            assert!(response.body.contains(end));
        }
        _ => assert_eq!(response.json(200).pointer(whole).unwrap(), &text),
    }
    true
}

#[test]
fn everyone_who_stays_is_answered_and_everything_comes_back() {
    let _alone = alone();
    crowd(|_| {});
    let server = crowd(|setup| {
        setup.draft();
        setup.swap = SwapSpace { pages: 24, slots: 6 };
    });
    let counts = ["drafted_tokens_total", "accepted_tokens_total", "kv_pages_spilled"];
    let counts = counts.map(|name| server.metric(name));
    println!("drafted, accepted, spilled {counts:?}");
    assert!(counts.iter().all(|&count| count > 0), "the run tested too little");
}

fn crowd(change: fn(&mut Setup)) -> Served {
    let server = serve_with(|setup| {
        let (spans, slots) = (CLIENTS as usize, CLIENTS as usize + 8);
        setup.capacity = Capacity {
            spans,
            logit_rows: spans,
            slots,
            context: 1024,
            pages: 40,
            ..setup.capacity
        };
        (setup.settings.max_pending, setup.settings.store_records) = (1, 16);
        change(setup);
    });
    let (answered, mut live_bytes) = (AtomicUsize::new(0), Vec::new());
    for round in 0..ROUNDS {
        thread::scope(|scope| {
            for client in 0..CLIENTS {
                let (server, answered) = (&server, &answered);
                let mut rng = Rng::with_seed(round * CLIENTS + client);
                scope.spawn(move || {
                    let visits = (0..REQUESTS_PER_ROUND).filter(|_| visit(server, &mut rng));
                    answered.fetch_add(visits.count(), Relaxed);
                });
            }
        });
        let held = ["running", "waiting", "kv_pages_used", "state_slots_used"];
        eventually(|| held.iter().all(|name| server.metric(name) == 0));
        live_bytes.push(LIVE_BYTES.load(Relaxed));
    }
    let counts = ["preemptions_total", "cached_tokens_total", "replies_total{end=\"cancelled\"}"];
    let (answered, counts) = (answered.into_inner(), counts.map(|name| server.metric(name)));
    println!("{answered} answered; pre-empted, cached, cancelled {counts:?}; bytes {live_bytes:?}");
    assert!(answered > 1000 && counts.iter().all(|&count| count > 0), "the run tested too little");
    // A leak of 200 bytes in each request would exceed this.
    assert!(live_bytes[ROUNDS as usize - 1] < live_bytes[0] + 300_000);
    server
}

/// Streams a request, and holds the engine this many steps after all of its choices are queued.
fn queue_and_run(server: &Served, request: &Value, steps: usize) -> Pending {
    let mut pending = server.stream(CHAT, request);
    assert!(pending.read_until(": keep-alive"));
    server.await_hold();
    server.hold_after(steps);
    pending
}

fn content(pending: Pending) -> String {
    joined(&pending.finish().events(), "/choices/0/delta/content")
}

#[test]
fn a_short_request_passes_one_whose_choices_hold_every_place_or_every_page() {
    let _alone = alone();
    let long = "abcdefghij".repeat(30);
    // With one place, it waits for the choice that is running and for no other.
    for (spans, pages, steps_before, steps_allowed) in
        [(4, 256, 9, 9), (8, 16, 250, 20), (1, 256, 9, 310)]
    {
        let server = serve_with(|setup| {
            let picks = spans;
            setup.capacity =
                Capacity { spans, logit_rows: picks, pages, context: 1024, ..setup.capacity };
            setup.settings.keep_alive = Duration::from_millis(20);
        });
        server.hold_after(0);
        let large = queue_and_run(&server, &with(says(&long), json!({ "n": 10 })), steps_before);
        server.await_hold();
        assert_eq!(server.metric("preemptions_total") > 0, pages == 16);
        assert_eq!(content(queue_and_run(&server, &says("hi"), steps_allowed)), "hi");

        server.release();
        let mut contents = vec![String::new(); 10];
        for event in large.finish().events() {
            let choice = &event["choices"][0];
            let more = choice["delta"]["content"].as_str().unwrap_or_default();
            contents[choice["index"].as_u64().unwrap() as usize] += more;
        }
        assert_eq!(contents, [long.as_str(); 10]);
    }
}

#[test]
fn a_client_that_leaves_frees_its_preempted_replies_too() {
    let _alone = alone();
    let server = serve_with(|setup| setup.settings.keep_alive = Duration::from_millis(20));
    let four = with(says(&"x".repeat(1000)), json!({ "n": 4 }));
    server.hold_after(0);
    let first = queue_and_run(&server, &four, 20);
    server.await_hold();
    let second = queue_and_run(&server, &four, 20);
    server.await_hold();
    assert_eq!(["running", "waiting", "preemptions_total"].map(|it| server.metric(it)), [4, 4, 2]);

    first.leave();
    eventually(|| {
        server.hold_after(0);
        server.metric("replies_total{end=\"cancelled\"}") == 4
    });
    server.release();
    assert_eq!(content(second).len(), 4000);
    eventually(|| ["running", "waiting", "kv_pages_used"].map(|it| server.metric(it)) == [0; 3]);
}

/// A copy of a test checkpoint, with a NaN in the embedding of `token`.
fn damaged_model(token: usize) -> PathBuf {
    let sound =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/data/checkpoints/qwen3.5-vision");
    let damaged = Path::new(env!("CARGO_TARGET_TMPDIR")).join("damaged-model");
    fs::create_dir_all(&damaged).unwrap();
    for entry in fs::read_dir(sound).unwrap() {
        let entry = entry.unwrap();
        let mut bytes = fs::read(entry.path()).unwrap();
        if entry.file_name() == "model.safetensors" {
            let data = 8 + u64::from_le_bytes(*bytes.first_chunk().unwrap()) as usize;
            let header: Value = serde_json::from_slice(&bytes[8..data]).unwrap();
            let mut tensors = header.as_object().unwrap().iter();
            let (_, table) = tensors.find(|(name, _)| name.contains("embed_tokens")).unwrap();
            let [offset, width] = [&table["data_offsets"][0], &table["shape"][1]]
                .map(|it| it.as_u64().unwrap() as usize);
            bytes[data + offset + 2 * token * width..][..2].fill(0xff);
        }
        fs::write(damaged.join(entry.file_name()), bytes).unwrap();
    }
    damaged
}

#[test]
fn a_reply_that_is_not_finite_fails_alone() {
    let _alone = alone();
    let server = serve_with(|setup| (setup.model, setup.real) = (damaged_model(90), true));
    let count = |end: &str| server.metric(&format!("replies_total{{end=\"{end}\"}}"));
    let endless = |prompt| json!({ "prompt": prompt, "max_tokens": 4000, "ignore_eos": true });
    let mut sound = server.stream("/v1/completions", &endless([70, 71]));
    assert!(sound.read_until("data:"));
    server.post("/v1/completions", &endless([70, 90])).json(500);
    sound.leave();
    eventually(|| count("error") + count("cancelled") + count("length") == 2);
    assert_eq!(count("error"), 1);
}
